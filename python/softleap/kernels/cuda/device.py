"""One GPU: loads the kernels that a table needs and queues them. It never waits for them."""

from __future__ import annotations

from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from softleap import _native
from softleap._support.torch_private import raw_cuda_stream
from softleap.kernels.cuda import compiler
from softleap.kernels.cuda.calls import checked

_KERNELS = (b"softleap_run_tiles", b"softleap_add_tiles")
_BLOCK = (_native.GPU_THREADS, 1, 1)
# torch's default stream, by a name that the bindings' per-thread mode cannot reinterpret.
_LEGACY_STREAM = 1


class Device:
    def __init__(self, index: int) -> None:
        self._index = index
        doing = f"open cuda:{index}"
        checked(driver.cuInit(0), doing)
        major, minor = torch.cuda.get_device_capability(index)
        self._target = compiler.target_for(10 * major + minor)
        # The primary context is the one that torch uses.
        handle = checked(driver.cuDeviceGet(index), doing)
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle), doing)
        self._loaded: dict[str, list[Any]] = {}

    def run(self, plan: _native.GpuPlan, sums: Tensor | None, sums_per_tile: int) -> None:
        """Queues a plan with no declined rows on this device's current stream."""
        launches = plan.launches()
        scratch = None
        if sums_per_tile and sums is not None:
            # Freed on return, which is safe: torch reuses memory in the order of its stream.
            scratch = sums.new_empty(plan.most_tiles() * sums_per_tile)
        stream = raw_cuda_stream(self._index) or _LEGACY_STREAM

        # This thread may be on another device, or may not have touched CUDA at all.
        checked(driver.cuCtxPushCurrent(self._context), "enter torch's CUDA context")
        try:
            kernels = [self._loaded.get(variant) or self._load(variant) for variant, *_ in launches]
            plan.commit(sums, scratch)
            for (run_tiles, add_tiles), (_, tiles, entries, arguments) in zip(
                kernels, launches, strict=True
            ):
                if tiles:
                    _launch(run_tiles, tiles, stream, arguments)
                if sums_per_tile:
                    _launch(add_tiles, entries, stream, arguments)
        finally:
            driver.cuCtxPopCurrent()

    def _load(self, variant: str) -> list[Any]:
        doing = f"load a kernel for {self._target}"
        module = checked(driver.cuModuleLoadData(compiler.image_of(variant, self._target)), doing)
        kernels = [checked(driver.cuModuleGetFunction(module, name), doing) for name in _KERNELS]
        self._loaded[variant] = kernels
        return kernels


def _launch(kernel: Any, blocks: int, stream: int, arguments: int) -> None:
    queued = driver.cuLaunchKernel(kernel, blocks, 1, 1, *_BLOCK, 0, stream, arguments, 0)
    checked(queued, "launch a kernel")
