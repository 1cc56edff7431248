"""Runs the public kernels on one row of a user's buffers."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from softleap import _native
from softleap.kernels.launcher import check_backend, launch
from softleap.kernels.rows import Buffer as Buffer
from softleap.kernels.rows import checked
from softleap.kernels.rules import Rule

_MOST_KEY = 2**63


def check_range(low: float, high: float = math.inf, /, **values: float) -> None:
    """Each value must lie in [low, high)."""
    for name, value in values.items():
        if not low <= value < high:
            raise ValueError(f"{name} must be in [{low}, {high}), not {value}")


def run_flat(
    rule: Rule,
    buffers: tuple[Buffer | None, ...],
    settings: Sequence[float],
    backend: str,
    *,
    seed: int = 0,
    step: int = 0,
    key: int = 0,
) -> list[float]:
    """Runs a rule on one row of buffers, and returns its sums."""
    if not (0 <= seed < _MOST_KEY and 0 <= step < _MOST_KEY and 0 <= key < _MOST_KEY):
        check_range(0, _MOST_KEY, seed=seed, step=step, key=key)
    keys = operator.index(seed), operator.index(step), operator.index(key)
    sums = None
    if backend in ("auto", "native"):
        sums = _native.run_flat(rule.index, buffers, settings, *keys, torch.get_num_threads())
    if sums is None:
        sums = _check_and_launch(rule, buffers, settings, backend, *keys)
    for k in rule.written:
        if type(written := buffers[k]) is not np.ndarray and isinstance(written, Tensor):
            increment_version(written)
    return sums


def _check_and_launch(
    rule: Rule,
    buffers: Sequence[Buffer | None],
    settings: Sequence[float],
    backend: str,
    seed: int,
    step: int,
    key: int,
) -> list[float]:
    tensors = checked(rule.written, **dict(zip(rule.operands, buffers, strict=True)))
    assert tensors[0] is not None
    sums = tensors[0].new_empty(len(rule.sums), dtype=torch.float64) if rule.sums else None
    launch(
        rule,
        [[tensor] for tensor in tensors],
        array("d", settings),
        seed=seed,
        step=step,
        keys=[key],
        sums=sums,
        backend=check_backend(backend),
        describe=lambda _: rule.operands[0],
    )
    return [] if sums is None else sums.tolist()
