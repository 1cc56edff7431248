"""Runs some layers on the native kernels, when those take the input and are the faster way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, float32, get_num_threads, is_grad_enabled

from softleap import _native
from softleap._support.torch_private import is_recording
from softleap.compression.lowering import Lowered, Stage, UnsupportedError

_KEPT_SHAPES = 8
_LEAST_GAIN = 1.1  # the gain is an estimate, and a tie goes to PyTorch

Call = tuple[_native.SparseSchedule, tuple[int, ...]]  # with the output's shape


@dataclass
class Prepared:
    """All that is derived from the weights: networks by rank, and calls by shape."""

    networks: dict[int, tuple[Lowered, _native.SparseNetwork] | None] = field(default_factory=dict)
    calls: dict[tuple[int, ...], Call | None] = field(default_factory=dict)


class Runner:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages, self.prepared = stages, Prepared()

    def run(self, x: Tensor) -> Tensor | None:
        """None if PyTorch must do it. So it must for whatever records the operations on ``x``,
        and for a NaN or an infinity, which a dense product spreads even through its zeros."""
        if (
            type(x) is not Tensor
            or x.dtype is not float32
            or x.is_nested
            or (x.requires_grad and is_grad_enabled())
            or is_recording()
        ):
            return None
        try:
            call = self.prepared.calls[x.shape]
        except KeyError:
            call = self._prepare(x.shape) if x.is_cpu else None
        if call is None:
            return None
        schedule, shape = call
        out = x.new_empty(*shape)
        if schedule.run(x, out, get_num_threads()):
            return out
        if not x.is_cpu or x.layout is not torch.strided or x.is_contiguous():
            return None
        if not schedule.run(x.contiguous(), out, get_num_threads()):
            return None
        if x.ndim == out.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
            return out.contiguous(memory_format=torch.channels_last)
        return out

    def is_ready_for(self, x: object) -> bool:
        """Whether ``run`` would no longer read the layers' weights."""
        return isinstance(x, Tensor) and x.ndim in self.prepared.networks

    def _prepare(self, shape: tuple[int, ...]) -> Call | None:
        """Two threads may both do this. They make the same thing."""
        try:
            call = self.plan(shape)
        except UnsupportedError:
            call = None
        if call and call[0].gain < _LEAST_GAIN:
            call = None
        calls = self.prepared.calls
        if len(calls) >= _KEPT_SHAPES:
            calls.clear()
        calls[shape] = call
        for stage in self.stages:
            if hasattr(stage.module, "kernel"):
                stage.module.kernel = self._describe(call)  # type: ignore[union-attr]
        return call

    def plan(self, shape: tuple[int, ...], group: int = 0) -> Call:
        """``group``, if not 0, is how many examples go in the lanes together."""
        networks, rank = self.prepared.networks, len(shape)
        if rank not in networks:
            try:
                lowered = Lowered(self.stages, rank)
            except UnsupportedError:
                networks[rank] = None
            else:
                networks[rank] = lowered, _native.SparseNetwork(lowered.layers)
                lowered.layers.clear()  # the network has its own copy
        if (known := networks[rank]) is None:
            raise UnsupportedError
        lowered, network = known
        schedule = network.schedule(*lowered.native_shape(shape), get_num_threads(), group)
        if schedule is None:
            raise UnsupportedError
        return schedule, lowered.output_shape(shape, schedule.output)

    def _describe(self, call: Call | None) -> str:
        if call is None:
            return "PyTorch"
        together = "one example" if call[0].group == 1 else f"{call[0].group} examples"
        return f"sparse, {together} at a time" + (", fused" if len(self.stages) > 1 else "")
