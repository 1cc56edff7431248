"""Rows that a kernel cannot take as they are: names the fault, or makes them fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from softleap._support.torch_private import has_no_memory, local_shard, without_subclasses
from softleap.kernels.rules import Rule

Buffer: TypeAlias = Tensor | NDArray[np.floating[Any]]

_REAL_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@dataclass
class Row:
    """One plain tensor (or None) per operand."""

    tensors: Sequence[Tensor | None]
    device: torch.device
    to_stage: Sequence[int] = ()  # operands that must be copied to a gapless layout first


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the cost of importing that class."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return tensor.permute(tensor.dim_order()).is_contiguous()


def laid_out_alike(a: Tensor, b: Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or all(size <= 1 or i == j for size, i, j in strides)


def _extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _local(tensor: Tensor, first: Tensor, label: str) -> Tensor:
    """The plain tensor that holds this process's elements."""
    if is_sharded(tensor) != is_sharded(first):
        raise TypeError(f"{label} and its parameter must both be DTensors, or neither")
    if is_sharded(tensor):
        mesh, placements = first.device_mesh, first.placements  # type: ignore[attr-defined]
        if any(placement.is_partial() for placement in placements):
            raise ValueError(f"{label} has a Partial placement, which cannot be updated in place")
        if tensor.placements != placements:  # type: ignore[attr-defined]
            tensor = tensor.redistribute(mesh, placements)  # type: ignore[attr-defined]
        tensor = local_shard(tensor)
        if hasattr(tensor, "trigger_wait"):  # the result of a collective still under way
            tensor = tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{label} is a {type(tensor).__name__}, which has no memory of its own")
    with without_subclasses():
        return tensor.detach()


def _shards_of(row: Sequence[Any]) -> Sequence[Tensor | None]:
    placements = getattr(row[0], "placements", None)
    if placements is None or any(placement.is_partial() for placement in placements):
        return row
    shards = []
    for tensor in row:
        if tensor is not None:
            if getattr(tensor, "placements", None) != placements:
                return row
            tensor = local_shard(tensor)
            if type(tensor) is not Tensor:
                return row
        shards.append(tensor)
    return shards


def local_columns(columns: Sequence[Sequence[Tensor | None]]) -> Sequence[Sequence[Tensor | None]]:
    """Swaps DTensors that are placed alike for their shards, at a small part of ``admit``'s cost.
    Every other row is left for ``admit``."""
    rows = map(_shards_of, zip(*columns, strict=True))
    return [list(column) for column in zip(*rows, strict=True)] or columns


def _check(tensor: Tensor, written: bool, label: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise RuntimeError(f"{label} is sparse or nested; softleap takes only dense tensors")
    if tensor.is_meta:
        raise RuntimeError(f"{label} is on the meta device and has no values")
    if tensor.dtype.to_real() not in _REAL_TYPES:
        raise TypeError(f"{label} is {tensor.dtype}, not a floating-point type of 16 bits or more")
    if tensor.numel() == 0:
        return
    needed = tensor.storage_offset() * tensor.element_size() + _extent(tensor)
    if has_no_memory(tensor) or tensor.untyped_storage().nbytes() < needed:
        raise RuntimeError(f"{label} has had its storage freed or shrunk")
    if written and any(
        n > 1 and s == 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise RuntimeError(f"{label} is expanded: several of its elements share one address")


def require_readable(tensor: Tensor, param: Tensor, label: str) -> None:
    """For a tensor that torch's own operations will read first: they crash on freed storage."""
    _check(_local(tensor, param, label), False, label)
    if tensor.shape != param.shape:
        raise RuntimeError(f"{label} has shape {tuple(tensor.shape)}, not {tuple(param.shape)}")


def sharing_memory(tensors: dict[int, Tensor], written: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Pairs of operands, one at least written, whose address ranges meet."""
    spans = {k: (t.data_ptr(), t.data_ptr() + _extent(t)) for k, t in tensors.items()}
    for a, b in combinations(spans, 2):
        meet = max(spans[a][0], spans[b][0]) < min(spans[a][1], spans[b][1])
        if meet and (a in written or b in written):
            yield a, b


def admit(rule: Rule, given: Sequence[Tensor | None], chains: int, name: str) -> Row:
    """Checks a row, and raises with ``name`` if no back end can take it. Writes nothing."""
    first = given[0]
    assert first is not None
    plain: dict[int, Tensor] = {}
    for k, tensor in enumerate(given):
        if tensor is None and k in rule.optional:
            continue
        label = name if k == 0 else f"the {rule.operands[k]} of {name}"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} must be a tensor, not {type(tensor).__name__}")
        plain[k] = tensor = _local(tensor, first, label)
        _check(tensor, k in rule.written, label)
        if tensor.shape != plain[0].shape or tensor.is_complex() != plain[0].is_complex():
            raise RuntimeError(
                f"{label} is {tensor.dtype} of shape {tuple(tensor.shape)}, which does not fit "
                f"{plain[0].dtype} of shape {tuple(plain[0].shape)}"
            )
        if tensor.device != plain[0].device:
            raise RuntimeError(f"{label} is on {tensor.device}, not {plain[0].device}")
    if chains > 1 and plain[0].shape[:1] != (chains,):
        raise ValueError(f"{name} does not have a first dimension of {chains} chains")

    # With chains, only each chain's slice has to be gapless.
    slices = plain if chains == 1 else {k: t[0] for k, t in plain.items()}
    like = slices[0] if _is_dense(slices[0]) else torch.empty_like(slices[0], device="meta")
    to_stage = {
        k
        for k, t in slices.items()
        if t.is_neg()
        or t.is_conj()
        or t.data_ptr() % t.element_size()
        or not laid_out_alike(t, like)
    }
    for a, b in sharing_memory(slices, rule.written):
        if a in rule.written and b in rule.written and not to_stage & {a, b}:
            raise RuntimeError(f"{rule.operands[a]} and {rule.operands[b]} of {name} share memory")
        to_stage |= {a, b} - set(rule.written)
    return Row([plain.get(k) for k in range(len(given))], plain[0].device, sorted(to_stage))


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


def as_real(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A complex number is updated as two real ones, as in torch.optim.Adam."""
    return [torch.view_as_real(t) if t is not None and t.is_complex() else t for t in tensors]


@contextmanager
def staged(rule: Rule, row: Row, chains: int) -> Iterator[list[Tensor | None]]:
    """The row as real, gapless tensors laid out alike. Copies are written back at the end."""
    tensors = list(row.tensors)
    copies: list[tuple[Tensor, Tensor]] = []
    for k in row.to_stage:
        source, first = tensors[k], row.tensors[0]
        assert source is not None and first is not None
        like = torch.empty_like(first[0] if chains > 1 else first, device="meta")
        strides = (like.numel(), *like.stride()) if chains > 1 else like.stride()
        tensors[k] = copy = source.new_empty_strided(source.shape, strides).copy_(source)
        if k in rule.written:
            copies.append((source, copy))
    yield as_real(tensors)
    for source, copy in copies:
        source.copy_(copy)
