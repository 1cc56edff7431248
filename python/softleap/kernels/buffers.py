"""Checks on what users hand to the public kernels, made before anything is written."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from softleap import _native
from softleap.kernels.launcher import check_backend, launch
from softleap.kernels.rows import sharing_memory
from softleap.kernels.rules import Rule

Buffer: TypeAlias = Tensor | NDArray[np.floating[Any]]
_MOST_KEY = 2**63


def check_range(low: float, high: float = math.inf, /, **values: float) -> None:
    """Each value must lie in [low, high)."""
    for name, value in values.items():
        if not low <= value < high:
            raise ValueError(f"{name} must be in [{low}, {high}), not {value}")


def _as_tensor(name: str, buffer: object, written: bool) -> Tensor:
    if isinstance(buffer, np.ndarray):
        if buffer.dtype not in (np.float32, np.float64):
            raise TypeError(f"{name} must be float32 or float64, not {buffer.dtype}")
        if not (buffer.flags.c_contiguous and buffer.flags.aligned):
            raise ValueError(f"{name} must be contiguous and aligned")
        if buffer.flags.writeable:
            return torch.from_numpy(buffer)
        if written:
            raise ValueError(f"{name} is read-only")
        return torch.from_dlpack(buffer)  # type: ignore[attr-defined]  # from_numpy would warn
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(buffer).__name__}")
    if buffer.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} must be float32 or float64, not {buffer.dtype}")
    if buffer.layout != torch.strided or not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    if buffer.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values")
    return buffer


def checked(written: Sequence[int], /, **buffers: Buffer | None) -> list[Tensor | None]:
    """The buffers as tensors of one type, shape and device, none written overlapping another."""
    names = list(buffers)
    tensors = {
        k: _as_tensor(names[k], buffer, k in written)
        for k, buffer in enumerate(buffers.values())
        if buffer is not None or k == 0
    }
    first = tensors[0]
    for k, tensor in islice(tensors.items(), 1, None):
        if tensor.dtype != first.dtype:
            raise TypeError(f"{names[k]} is {tensor.dtype}, but {names[0]} is {first.dtype}")
        if tensor.shape != first.shape:
            raise ValueError(
                f"{names[k]} has shape {tuple(tensor.shape)}, "
                f"but {names[0]} has {tuple(first.shape)}"
            )
        if tensor.device != first.device:
            raise ValueError(f"{names[k]} is on {tensor.device}, {names[0]} on {first.device}")
    for a, b in sharing_memory(tensors, written) if len(tensors) > 1 else ():
        raise ValueError(f"{names[a]} and {names[b]} overlap in memory")
    return [tensors.get(k) for k in range(len(names))]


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
