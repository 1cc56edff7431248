"""Three posteriors, each a stack of linear layers with tanh between them and a Laplace prior."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

Array = NDArray[Any]
NOISE = 0.5**0.5


@dataclass(frozen=True)
class Problem:
    name: str
    likelihood: str
    x: Array
    y: Array
    widths: tuple[int, ...]
    scale: float  # of the prior on every weight and bias
    draws: int
    warmup: int  # the peers'; it is what softleap chooses for this many draws
    held_out: tuple[Array, Array] | None = None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """In the order of ``nn.Module.parameters()``."""
        return [shape for a, b in pairwise(self.widths) for shape in ((b, a), (b,))]

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes)

    def forward(self, flat: Any, x: Any, tanh: Any) -> Any:
        """For one flat vector of weights, in NumPy, PyTorch or JAX."""
        start = 0
        for layer, (inputs, outputs) in enumerate(pairwise(self.widths)):
            middle = start + inputs * outputs
            weight, bias = flat[start:middle].reshape(outputs, inputs), flat[middle:][:outputs]
            x, start = (tanh(x) if layer else x) @ weight.T + bias, middle + outputs
        return x

    def quantities(self, draws: Array) -> Array:
        """The weights; or, since a network's are not identified, held-out log likelihoods."""
        if self.held_out is None:
            return draws
        x, y = self.held_out

        def score(flat: Array) -> Array:
            return log_softmax(self.forward(flat, x, np.tanh), axis=1)[np.arange(len(y)), y]

        return np.apply_along_axis(score, -1, draws.astype(np.float64))


def _standardised(values: Array) -> Array:
    return ((values - values.mean(0)) / values.std(0)).astype(np.float32)


def problems() -> list[Problem]:
    x, y = map(_standardised, load_diabetes(return_X_y=True))
    lasso = Problem("lasso", "gaussian", x, y, (10, 1), 0.05, 1000, 500)
    x, y = load_breast_cancer(return_X_y=True)
    x, y = _standardised(x), y.astype(np.float32)
    logistic = Problem("logistic", "bernoulli", x, y, (30, 1), 0.5, 1000, 500)
    x, y = load_digits(return_X_y=True)
    x, held = (x / 16).astype(np.float32), slice(1000, 1100)
    train = x[:500], y[:500]
    digits = Problem(
        "digits", "categorical", *train, (64, 16, 10), 0.5, 300, 300, (x[held], y[held])
    )
    return [lasso, logistic, digits]
