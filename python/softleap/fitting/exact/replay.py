"""Record a computation once, then repeat it in place: what a CUDA graph does, on any device.

The gradient of a small model is nearly all overhead: modules, autograd, vmap, views, allocation.
A recording keeps every tensor at its address, so views and whatever depends only on the data are
computed once, and a replay is a flat list of ``out=`` calls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softleap._support.torch_private import (
    TorchDispatchMode,
    raw_call,
    schema_of,
    storage_id,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten

_READ_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
# torch's Python functions take a microsecond less per call than the operators behind them.
_BINDINGS: dict[Any, Callable[..., Tensor]] = {
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.mul.Scalar: torch.mul,
    aten.neg.default: torch.neg,
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.sum.dim_IntList: torch.sum,
}


class NotReplayableError(RuntimeError):
    """The computation would not run the same operations on other inputs."""


@dataclass(frozen=True)
class _Call:
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor | None]
    reads: set[int]
    writes: set[int]


def _storages(tree: Any) -> set[int]:
    return {storage_id(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


class Recording(TorchDispatchMode):
    """Records the operations run inside ``with``. Only ``inputs`` may change afterwards."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs = _storages(list(inputs))
        self._calls: list[_Call] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise NotReplayableError(f"{func} moves a tensor")
        if torch.Tag.inplace_view in func.tags:
            return result
        reads = set() if func.overloadpacket in _READ_SHAPE_ONLY else _storages((args, kwargs))
        given = dict(zip((a.name for a in schema_of(func).arguments), args, strict=False), **kwargs)
        writes = _storages([given.get(a.name) for a in schema_of(func).arguments if a.is_write])
        writes |= _storages(result) - reads
        if writes or not _storages(result):  # anything else is a view
            # Aliases, since the caller may yet change these tensors' shapes in place.
            seen = args, kwargs, tree_leaves(result)
            args, options, results = tree_map_only(Tensor, Tensor.detach, seen)
            self._calls.append(_Call(func, args, options, results, reads, writes))
        return result

    def program(self, outputs: Sequence[Tensor]) -> list[Callable[[], object]]:
        """The calls that bring ``outputs``, made while recording, up to date with the inputs."""
        needed, steps = _storages(list(outputs)), []
        for call in reversed(self._varying_calls()):
            if call.writes & needed:
                needed |= call.reads
                steps.append(_in_place(call))
        return steps[::-1]

    def _varying_calls(self) -> list[_Call]:
        created = {s for call in self._calls for s in call.writes - call.reads}
        write_counts = Counter(s for call in self._calls for s in call.writes)
        if write_counts.keys() - created:
            raise NotReplayableError("it changes a tensor that it did not make")
        # What is overwritten must be made anew in each replay.
        varying = self._inputs | {s for s, count in write_counts.items() if count > 1}
        from_inputs, calls = set(self._inputs), []
        for call in self._calls:
            tags = call.operator.tags
            if torch.Tag.nondeterministic_seeded in tags and "attention" not in str(call.operator):
                raise NotReplayableError(f"{call.operator} is random")
            if call.reads & from_inputs:
                from_inputs |= call.writes
                if torch.Tag.data_dependent_output in tags or _shape_may_vary(call, from_inputs):
                    raise NotReplayableError(f"{call.operator} lets values steer the computation")
            if (call.reads | call.writes) & varying:
                varying |= call.writes
                calls.append(call)
        return calls


def _shape_may_vary(call: _Call, from_inputs: set[int]) -> bool:
    if call.operator is aten.index.Tensor:
        masks = [i for i in call.args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
        return bool(_storages(masks) & from_inputs)
    return torch.Tag.dynamic_output_shape in call.operator.tags


def _in_place(call: _Call) -> Callable[[], object]:
    """The call, made to write where it wrote when it was recorded."""
    schema = schema_of(call.operator)
    if schema.is_mutable:
        return partial(raw_call(call.operator), *call.args, **call.kwargs)
    if binding := _BINDINGS.get(call.operator):
        (result,), args = call.results, call.args
        if binding is torch.mul and result is not None and result.is_floating_point():
            args = tuple(a if isinstance(a, Tensor) else result.new_tensor(a) for a in args)
        return partial(binding, *args, **call.kwargs, out=result)
    signature = [(a.name, a.type) for a in schema.arguments]
    for name in call.operator.overloadpacket.overloads():
        overload = getattr(call.operator.overloadpacket, name)
        arguments = schema_of(overload).arguments
        outs = [a.name for a in arguments if a.is_out]
        same = [(a.name, a.type) for a in arguments if not a.is_out] == signature
        if same and len(outs) == len(call.results) and all(r is not None for r in call.results):
            results = dict(zip(outs, call.results, strict=True))
            return partial(raw_call(overload), *call.args, **call.kwargs, **results)

    def compute_and_copy() -> None:
        fresh = tree_leaves(call.operator(*call.args, **call.kwargs))
        for result, value in zip(call.results, fresh, strict=True):
            if result is not None:
                result.copy_(value)

    return compute_and_copy
