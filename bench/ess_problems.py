"""Six posteriors, each a stack of linear layers with a Laplace prior or slab and a known noise."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

from bench import uci

Array = NDArray[Any]
_WATCHED = 20  # held-out rows


@dataclass(frozen=True)
class Problem:
    name: str
    likelihood: str
    x: Array
    y: Array
    widths: tuple[int, ...]
    scale: float  # of the prior on every weight and bias
    noise: float | None = None
    activation: str = "tanh"
    inclusion: float = 1.0
    held_out: tuple[Array, Array] | None = None

    @property
    def is_network(self) -> bool:
        return len(self.widths) > 2

    @property
    def chains(self) -> int:
        return 2 if self.is_network else 4

    @property
    def draws(self) -> int:
        return 500 if self.is_network else 1000

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """In the order of ``nn.Module.parameters()``."""
        return [shape for a, b in pairwise(self.widths) for shape in ((b, a), (b,))]

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes)

    def forward(self, flat: Any, x: Any, activate: Any) -> Any:
        """For one flat vector of weights, in NumPy, PyTensor or JAX."""
        start = 0
        for layer, (inputs, outputs) in enumerate(pairwise(self.widths)):
            middle = start + inputs * outputs
            weight, bias = (
                flat[start:middle].reshape((outputs, inputs)),
                flat[middle : middle + outputs],
            )
            x, start = (activate(x) if layer else x) @ weight.T + bias, middle + outputs
        return x

    def quantities(self, draws: Array) -> Array:
        """The weights. A network's are not identified, and a sparse model's are mostly zero, so
        there it is held-out predictions, and the number of weights included."""
        if self.held_out is None:
            return draws
        x, y = self.held_out
        activate = np.tanh if self.activation == "tanh" else lambda z: np.maximum(z, 0)

        def score(flat: Array) -> Array:
            output = self.forward(flat, x, activate)
            if self.likelihood == "categorical":
                return log_softmax(output, axis=1)[np.arange(len(y)), y]
            return np.append(output, [np.count_nonzero(flat)] * (self.inclusion < 1))

        return np.apply_along_axis(score, -1, draws.astype(np.float64))


def _standardised(values: Array) -> Array:
    return ((values - values.mean(0)) / values.std(0)).astype(np.float32)


def _simulated(rows: int, covariance: Array, weights: Array) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, len(weights))) @ np.linalg.cholesky(covariance).T
    return x.astype(np.float32), (x @ weights + rng.normal(size=rows)).astype(np.float32)


def problems(uci_folder: Path | None = None) -> list[Problem]:
    x, y = map(_standardised, load_diabetes(return_X_y=True))
    found = [Problem("lasso", "gaussian", x, y, (10, 1), 0.05, noise=0.5**0.5)]

    x, y = load_breast_cancer(return_X_y=True)
    found.append(
        Problem("logistic", "bernoulli", _standardised(x), y.astype(np.float32), (30, 1), 0.5)
    )

    x, y = _simulated(500, 0.95 + 0.05 * np.eye(25), np.linspace(-1, 1, 25))
    found.append(Problem("correlated", "gaussian", x, y, (25, 1), 1.0, noise=1.0))

    places, weights = np.arange(500), np.zeros(500)
    weights[::50] = np.linspace(0.1, 1, 10)
    x, y = _simulated(200 + _WATCHED, 0.7 ** abs(places[:, None] - places), weights)
    options = {"noise": 1.0, "inclusion": 0.02, "held_out": (x[200:], y[200:])}
    found.append(Problem("sparse", "gaussian", x[:200], y[:200], (500, 1), 0.5, **options))

    x, y = load_digits(return_X_y=True)
    x, held = (x / 16).astype(np.float32), slice(1000, 1000 + _WATCHED)
    train = x[:500], y[:500]
    found.append(
        Problem("digits", "categorical", *train, (64, 16, 10), 0.5, held_out=(x[held], y[held]))
    )

    if uci_folder is not None:
        (x, y), test = uci.load(uci_folder, "Boston", 0)
        options = {
            "noise": 0.25,
            "activation": "relu",
            "held_out": tuple(t[:_WATCHED] for t in test),
        }
        train = x.astype(np.float32), _standardised(y)
        found.append(Problem("boston", "gaussian", *train, (13, 50, 1), 0.15, **options))
    return found
