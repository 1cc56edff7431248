"""What IHLAdam's step is timed against. Each takes parameters and returns a step function."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bench.native import build

ALPHA = 0.8
Step = Callable[[], object]


def pure_python(params: list[Tensor]) -> Step:
    weights = [x for param in params for x in param.flatten().tolist()]
    grads = [x for param in params for x in param.grad.flatten().tolist()]
    means, squares = [0.0] * len(weights), [0.0] * len(weights)
    count = 0

    def step() -> None:
        nonlocal count
        count += 1
        size, correction = 1e-3 / (1 - 0.9**count), 1 - 0.999**count
        for i, weight in enumerate(weights):
            grad = grads[i] * (abs(weight) + 1e-8) ** (1 - ALPHA) / ALPHA
            means[i] = mean = 0.9 * means[i] + 0.1 * grad
            squares[i] = square = 0.999 * squares[i] + 0.001 * grad * grad
            weights[i] = weight - size * mean / (math.sqrt(square / correction) + 1e-8)

    return step


def compiled(params: list[Tensor]) -> Step:
    """The reference rule on every tensor in one ``torch.compile`` graph, with no checks."""
    from softleap.kernels.reference.ihl_adam import ihl_adam

    rows = [(p.detach(), p.grad, torch.zeros_like(p), torch.zeros_like(p)) for p in params]
    count = torch.zeros(())  # a tensor, or each step would recompile
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "delta": 1e-8}
    unused = dict.fromkeys(("weight_decay", "decoupled", "maximize", "adam_moments"), 0)

    @torch.compile(fullgraph=True, dynamic=False)
    def step() -> None:
        count.add_(1)
        for row in rows:
            ihl_adam(*row, None, step=count, order=ALPHA, **settings, **unused)

    torch.compiler.reset()
    return step


def memory_limit(params: list[Tensor]) -> Step:
    """A bare loop over four flat buffers of the same total size."""
    size = sum(param.nbytes for param in params) // 4
    # Staggered, so that the four streams do not compete for the same cache sets.
    buffers = [torch.ones(size + 272 * k)[272 * k :] for k in range(4)]
    loop = build(Path(__file__).with_name("memory_limit.cpp"), "-fopenmp").move_bytes
    loop.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64, ctypes.c_int]
    return lambda: loop(*(b.data_ptr() for b in buffers), size, torch.get_num_threads())


def deepspeed(params: list[Tensor]) -> Step:
    """DeepSpeed's CPUAdam, which compiles itself for the machine at hand on first use."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(params).step
