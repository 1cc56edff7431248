"""The classifier and the regressor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

import softleap as sl
from softleap._support.seeding import seeded
from softleap.data.columns import by_name
from softleap.sklearn.encoding import Encoder, as_frame

Array = NDArray[Any]


def _network(widths: Sequence[int]) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.SiLU())][:-1]
    return nn.Sequential(*layers) if len(layers) > 1 else layers[0]


def _weights(given: Any, count: int) -> Array:
    if given is None or isinstance(given, int | float):
        return np.full(count, 1.0 if given is None else given, dtype=np.float64)
    weights: Array = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,) or (weights < 0).any():
        raise ValueError(f"sample_weight must be {count} numbers of at least 0")
    if not weights.any():
        raise ValueError("every sample_weight is zero")
    return weights


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        hidden: Sequence[int] = (32,),
        *,
        select: bool = True,
        method: str = "auto",
        draws: int | None = None,
        chains: int | None = None,
        warmup: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden, self.select, self.method = hidden, select, method
        self.draws, self.chains, self.warmup = draws, chains, warmup
        self.random_state, self.verbose = random_state, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, x: Any, reset: bool) -> Any:
        """A frame with the fit's columns in the fit's order, or an array of numbers."""
        if as_frame(x) is None:
            return validate_data(self, x, reset=reset, ensure_all_finite="allow-nan")
        if not reset:
            x = by_name(x, self._names)
        return validate_data(self, x, reset=reset, skip_check_array=True)

    def _prepare(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Array, Array]:
        table = self._table(x, reset=True)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(table, y)
        frame = as_frame(table)
        unnamed = [f"x{place}" for place in range(self.n_features_in_)]
        self._names = unnamed if frame is None else [str(name) for name in frame.columns]
        return table, y, _weights(sample_weight, len(y))

    def _sample(self, table: Any, y: Array, weights: Array, likelihood: str, outputs: int) -> None:
        widths = [self.hidden] if isinstance(self.hidden, int) else list(self.hidden)
        if not all(isinstance(width, int | np.integer) and width > 0 for width in widths):
            raise ValueError(f"hidden must list the layers' widths, not {self.hidden!r}")
        self._encoder = encoder = Encoder(table, self._names, contrasts=not widths)
        # Sorted, with equal rows as one: neither their order nor how weights are given matters.
        counted = np.column_stack([encoder(table), y])[weights > 0]
        rows, places = np.unique(counted, axis=0, return_inverse=True)
        weights = np.bincount(places.ravel(), weights[weights > 0])
        seed = int(check_random_state(self.random_state).randint(2**31))
        with seeded(seed, torch.device("cpu")):
            model = _network([len(encoder.columns), *widths, outputs])
        is_constant = likelihood == "gaussian" and np.ptp(rows[:, -1]) == 0
        self.posterior_ = sl.fit(
            model,
            (self._frame(rows[:, :-1]), rows[:, -1]),
            likelihood,
            noise=1e-6 * (abs(rows[0, -1]) or 1) if is_constant else None,
            method=self.method,
            draws=self.draws,
            chains=self.chains,
            warmup=self.warmup,
            seed=seed,
            progress=self.verbose,
            sample_weight=None if (weights == 1).all() else weights,
            select="inputs" if self.select else None,
            groups=encoder.features if self.select else None,
        )

    def _frame(self, values: Array) -> pd.DataFrame:
        return pd.DataFrame(values, columns=self._encoder.columns)

    def encode(self, X: Any) -> pd.DataFrame:
        """The numbers that the network reads, for the methods of ``posterior_``."""
        check_is_fitted(self)
        return self._frame(self._encoder(self._table(X, reset=False)))

    def _predict(self, x: Any) -> sl.Prediction:
        encoded = self.encode(x)
        # In float32 a row's last bit depends on its place, and scikit-learn allows less than that.
        return self.posterior_._widened().predict(encoded)

    def features(self, level: float = 0.9) -> pd.DataFrame:
        """Each feature's inclusion, and for a linear model its coefficients with intervals."""
        check_is_fitted(self)
        return self.posterior_.features(level)

    @property
    def feature_importances_(self) -> Array:
        """The probability that each feature of ``X`` is included."""
        check_is_fitted(self)
        if not self.select:
            raise AttributeError("feature_importances_ needs select=True")
        shares = self.features()["inclusion"].groupby(level="feature").max()
        pairs = zip(self._encoder.features, self._encoder.columns, strict=True)
        found = {name: shares[name if name in shares else column] for name, column in pairs}
        return np.array([found[name] for name in self._names])


class SoftleapRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A Bayesian network for a table, with a gate on each feature.

    Args:
        hidden: The widths of the hidden layers. ``()`` is a linear model.
        select: Whether each feature has a spike-and-slab gate.
        method, draws, chains, warmup: As in ``softleap.fit``.
        random_state: As everywhere in scikit-learn.
        verbose: Show a progress bar.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        table, y, weights = self._prepare(X, y, sample_weight)
        self._sample(table, y.astype(np.float64), weights, "gaussian", 1)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean, and with ``return_std`` the deviation of a new observation too."""
        prediction = self._predict(X)
        mean = prediction.mean[:, 0].numpy()
        return (mean, prediction.std[:, 0].numpy()) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """``(rows, 2)``: the ends of the central interval of a new observation."""
        return torch.cat(self._predict(X).interval(level), 1).numpy()


class SoftleapClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """The same for classes. It takes ``SoftleapRegressor``'s arguments, and ``class_weight``."""

    def __init__(
        self,
        hidden: Sequence[int] = (32,),
        *,
        select: bool = True,
        class_weight: Any = None,
        method: str = "auto",
        draws: int | None = None,
        chains: int | None = None,
        warmup: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            hidden,
            select=select,
            method=method,
            draws=draws,
            chains=chains,
            warmup=warmup,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        table, y, weights = self._prepare(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError("y has only one class, and a classifier needs at least two")
        by_class = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=weights
        )
        kind, outputs = ("bernoulli", 1) if count == 2 else ("categorical", count)
        self._sample(table, numbers, weights * by_class[numbers], kind, outputs)
        return self

    def predict_proba(self, X: Any) -> Array:
        mean: Array = self._predict(X).mean.numpy()
        return np.hstack([1 - mean, mean]) if mean.shape[1] == 1 else mean

    def predict(self, X: Any) -> Any:
        places = self.predict_proba(X).argmax(1)
        return self.classes_[places]

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """``(rows, classes, 2)``: the ends of the central interval of each probability."""
        ends = torch.stack(self._predict(X).interval(level), 2)
        return (torch.cat([1 - ends.flip(2), ends], 1) if ends.shape[1] == 1 else ends).numpy()
