"""Check the arguments of ``fit``, before any work is done."""

from __future__ import annotations

import math
import numbers
import os
import tempfile
from pathlib import Path
from typing import Any

from softleap.fitting.run import Options
from softleap.model.likelihoods.choice import NAMED

METHODS = ("auto", "exact", "minibatch")
_MINIBATCH_ONLY = ("sparsity", "epochs", "batch_size", "lr", "keep_zeros")
_EXACT_ONLY = ("warmup", "target_accept")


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
    tempfile.TemporaryFile(dir=path.parent).close()  # later failures only warn
    return path


def check_validation(validation: Any, patience: int | None) -> None:
    is_share = isinstance(validation, numbers.Real)
    if is_share and not 0 <= validation < 1:
        raise ValueError(
            f"validation must be data, a share of the examples below 1, or False, not {validation}"
        )
    if patience is not None and is_share and not validation:
        raise ValueError("patience= watches the held-out NLL, so it needs validation=")


def pretrained(value: Any) -> bool | list[str] | None:
    if value is None or isinstance(value, bool):
        return value
    names = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"pretrained must be True, False, or names of parameters, not {value!r}")
    return sorted(names)


def check_budget(budget: object, sparsity: object) -> None:
    if budget not in ("weights", "multiply-adds"):
        raise ValueError(f'budget must be "weights" or "multiply-adds", not {budget!r}')
    if budget != "weights" and sparsity is None:
        raise ValueError("budget= says what sparsity= is a share of, so it needs that")


def check_selection(select: object, groups: object, sparsity: object) -> None:
    if select not in (None, "inputs"):
        raise ValueError(f'select must be "inputs" or None, not {select!r}')
    if select is None and groups is not None:
        raise ValueError('groups= says which columns share a gate, so it needs select="inputs"')
    if select is not None and sparsity is not None:
        raise ValueError(
            "select= infers which inputs to drop, and sparsity= fixes a share: give one"
        )


def target_accept(value: Any) -> float | None:
    if (share := real("target_accept", value, below=1)) == 0:
        raise ValueError("target_accept must be above 0")
    return share


def check_likelihood(likelihood: object, noise: object) -> None:
    if not callable(likelihood) and not (isinstance(likelihood, str) and likelihood in NAMED):
        raise ValueError(
            f"likelihood must be one of {tuple(NAMED)} or a function of (output, target), "
            f"not {likelihood!r}"
        )
    if noise is not None and likelihood != "gaussian":
        raise ValueError('noise= is the sigma of likelihood="gaussian", and applies to no other')


def required_method(method: str, options: Options) -> str:
    """``method``, unless it is "auto" and an argument leaves no choice."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    given = [f"{name}=" for name in _MINIBATCH_ONLY if getattr(options, name) is not None]
    given += ["temperature=0"] * (options.temperature == 0)
    if given and method == "exact":
        raise ValueError(
            f'{" and ".join(given)} cannot be used with method="exact"'
            + (": for exact zeros there, use prior=SpikeSlab()" if "sparsity=" in given else "")
        )
    exact = [f"{name}=" for name in _EXACT_ONLY if getattr(options, name) is not None]
    if exact and (given or method == "minibatch"):
        other = " and ".join(given) or 'method="minibatch"'
        raise ValueError(f"{' and '.join(exact)} is for the exact sampler, and {other} is not")
    return "minibatch" if given else "exact" if exact else method
