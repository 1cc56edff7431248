"""Priors on the weights. A hyperparameter left as ``None`` is inferred from the data."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Prior:
    """An independent prior on each element of a parameter."""

    def __post_init__(self) -> None:
        for name, given in asdict(self).items():
            if given is None and not isinstance(self, DoublePareto):
                continue
            highest, wanted = (1.0, "in (0, 1]") if name == "inclusion" else (math.inf, "positive")
            value = math.nan if given is None else float(given)
            if not (math.isfinite(value) and 0.0 < value <= highest):
                raise ValueError(f"{type(self).__name__}: {name} must be {wanted}, not {given!r}")
            object.__setattr__(self, name, value)

    def to_plain(self) -> dict[str, Any]:
        """The prior as plain values, which every kind of checkpoint can hold."""
        return {"kind": type(self).__name__, **asdict(self)}


@dataclass(frozen=True)
class Flat(Prior):
    """No prior: a constant density."""


@dataclass(frozen=True)
class Normal(Prior):
    """Gaussian with standard deviation ``scale``: energy ``w**2 / (2 * scale**2)``."""

    scale: float | None = None


@dataclass(frozen=True)
class Laplace(Prior):
    """Energy ``|w| / scale``. It shrinks weights, but no draw is exactly zero."""

    scale: float | None = None


@dataclass(frozen=True)
class SpikeSlab(Prior):
    """Exactly zero with probability ``1 - inclusion``, and otherwise ``Laplace(scale)``."""

    scale: float | None = None
    inclusion: float | None = None


@dataclass(frozen=True)
class DoublePareto(Prior):
    """Heavy-tailed and non-convex: energy ``(shape + 1) * log(1 + |w| / (shape * scale))``."""

    scale: float
    shape: float


_KINDS = {kind.__name__: kind for kind in (Flat, Normal, Laplace, SpikeSlab, DoublePareto)}


def as_prior(value: object) -> Prior:
    """A prior from itself or from its ``to_plain()`` form."""
    if isinstance(value, Prior) and type(value) in _KINDS.values():
        return value
    if isinstance(value, dict) and value.get("kind") in _KINDS:
        return _KINDS[value["kind"]](**{k: v for k, v in value.items() if k != "kind"})
    raise TypeError(f"prior must be an instance of {', '.join(_KINDS)}, not {value!r}")
