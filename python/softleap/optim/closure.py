"""A user's closure as the exact sampler's target, checked for the usual mistakes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from softleap._support.overflow import surviving_overflow
from softleap._support.torch_private import is_mean
from softleap.kernels.rows import require_readable
from softleap.optim.ranks import Ranks, is_distributed, mean_over

_ONE_TERM = np.ones((1, 1))


class ClosureTarget:
    """Under ``torch.distributed``, ranks sum their losses, and DDP has averaged the gradients."""

    term_weights = _ONE_TERM

    def __init__(self, closure: Callable[[], Any], params: list[Tensor], ranks: Ranks) -> None:
        self._closure, self._params = closure, params
        self._guard = surviving_overflow(params[0].device)
        self._ranks: Ranks = ranks if is_distributed(ranks) else False
        self.grad_scale = 1.0 if self._ranks is False else dist.get_world_size(ranks or None)
        self.names: list[str] = []  # if given, evaluate() checks the gradients
        self._zeros: dict[int, Tensor] = {}
        self.losses: list[Any] = []  # as the closure returned them, from each evaluate()

    def gradient(self) -> list[Tensor]:
        params = self._params
        # Gradients left to accumulate would make the force depend on the path, and bias the chain.
        for param in params:
            param.grad = None
        try:
            with self._guard:
                self._loss = self._closure()
        except Exception:
            if all(param.isfinite().all() for param in params):
                raise
            self._loss = torch.nan  # our trajectory overflowed, and the closure objected
        return [self._zero(p) if (grad := p.grad) is None else grad for p in params]

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        grads = self.gradient()
        for name, grad, param in zip(self.names, grads, self._params, strict=False):
            require_readable(grad, param, f"the grad of {name}")
        loss, device = self._loss, self._params[0].device
        self.losses.append(loss)
        if isinstance(loss, Tensor):
            self._check(loss)
            loss = loss.detach().to(device)
        elif isinstance(loss, int | float | np.floating):
            loss = torch.tensor(loss, dtype=torch.float64, device=device)
        else:
            raise TypeError(f"the closure must return the loss, not {type(loss).__name__}")
        if self._ranks is not False:
            loss = mean_over(self._ranks, loss, device) * self.grad_scale
        return loss, grads

    def require_shared_gradients(self) -> None:
        """Ranks that run separate models must not pool their losses."""
        if self._ranks is False:
            return
        device = self._params[0].device
        own = torch.stack([grad.abs().sum().double() for grad in self.gradient()]).sum()
        mean = mean_over(self._ranks, own, device)
        if mean_over(self._ranks, (own - mean).abs(), device) > 1e-4 * mean:
            raise RuntimeError(
                "the ranks have different gradients: wrap the model in DistributedDataParallel, "
                "or pass process_group=False to run a separate chain on each"
            )

    def _zero(self, param: Tensor) -> Tensor:
        if id(param) not in self._zeros:
            self._zeros[id(param)] = torch.zeros_like(param)
        return self._zeros[id(param)]

    def _check(self, loss: Tensor) -> None:
        if loss.numel() != 1:
            raise ValueError(f"the closure must return one number, not shape {tuple(loss.shape)}")
        if is_mean(loss):
            raise ValueError(
                "the closure returns a mean loss, which would count all the data as one example: "
                'use reduction="sum"'
            )
        if loss.dtype in (torch.float16, torch.bfloat16):
            raise TypeError(f"the loss is {loss.dtype}, too coarse for a Metropolis decision")
        if loss.requires_grad and all(param.grad is None for param in self._params):
            raise ValueError("the closure gave no parameter a gradient: it must call backward()")
