"""Check the arguments of ``fit``, before any work is done."""

from __future__ import annotations

import math
import numbers
import os
from pathlib import Path
from typing import Any

from softleap.fitting.run import Options
from softleap.model import likelihoods

METHODS = ("auto", "exact", "minibatch")
_MINIBATCH_ONLY = ("sparsity", "epochs", "batch_size", "lr", "checkpoint")


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        upper = "" if most == math.inf else f" and at most {most}"
        raise ValueError(f"{name} must be at least {least}{upper}, not {value}")
    return int(value)


def real(name: str, value: Any, below: float = math.inf) -> float | None:
    if value is None:
        return None
    if isinstance(value, (bool, str)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {upper}, not {value}")
    return float(value)


def checkpoint_path(value: str | os.PathLike[str] | None) -> Path | None:
    if value is None:
        return None
    path = Path(value)
    if path.is_dir():
        raise IsADirectoryError(f"checkpoint must name a file, but {path} is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the checkpoint's folder {path.parent} does not exist")
    return path


def check_likelihood(likelihood: object, noise: object) -> None:
    if likelihood not in likelihoods.NAMES and not callable(likelihood):
        raise ValueError(
            f"likelihood must be one of {likelihoods.NAMES} or a function of (output, target), "
            f"not {likelihood!r}"
        )
    if noise is not None and likelihood != "gaussian":
        raise ValueError('noise= is the sigma of likelihood="gaussian", and applies to no other')


def required_method(method: str, options: Options) -> str:
    """``method``, or "minibatch" if it is "auto" and an argument leaves no choice."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    given = [f"{name}=" for name in _MINIBATCH_ONLY if getattr(options, name) is not None]
    given += ["temperature=0"] * (options.temperature == 0)
    if given and method == "exact":
        raise ValueError(
            f'{" and ".join(given)} cannot be used with method="exact"'
            + (": for exact zeros there, use prior=SpikeSlab()" if "sparsity=" in given else "")
        )
    return "minibatch" if given else method
