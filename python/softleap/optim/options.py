"""Checks on the options that several optimizers share."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from torch import Tensor


def is_one_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, Real)


def _checked(value: Any, below: float) -> Any:
    """The value if it is one number in [0, below), or else None."""
    if not (is_one_number(value) and 0 <= value < below):
        return None
    # A tensor stays the caller's, who may change it. NumPy's numbers would spoil a checkpoint.
    return value if isinstance(value, Tensor) or type(value) is int else float(value)


def check_rates(group: dict[str, Any], *names: str) -> None:
    for name in names:
        if (value := _checked(group[name], math.inf)) is None:
            raise ValueError(f"{name} must be one finite number, at least 0, not {group[name]!r}")
        group[name] = value


def check_betas(group: dict[str, Any]) -> None:
    given = group["betas"]
    betas = () if is_one_number(given) or given is None else tuple(_checked(b, 1) for b in given)
    if len(betas) != 2 or any(beta is None for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), not {given!r}")
    group["betas"] = betas
