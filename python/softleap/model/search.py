"""Minimises a loss whose units are unknown."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_STEPS = 70


def settle(loss: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
    """The point reached, and which elements have found a minimum and are not still running off.

    Each element steps against its gradient's sign, twice as far each time until it overshoots,
    and then by halves. So it crosses any number of orders of magnitude.
    """
    point, step = start.clone(), torch.ones_like(start)
    last, turns, good = torch.zeros_like(start), torch.zeros_like(start), start
    for _ in range(_STEPS):
        with torch.enable_grad():
            try:
                value = loss(point.requires_grad_())
                (gradient,) = torch.autograd.grad(value, point, materialize_grads=True)
                is_defined = bool(value.isfinite() and gradient.isfinite().all())
            except ValueError:  # a distribution has refused its parameters
                is_defined = False
        if not is_defined:
            point, step = (point.detach() + good) / 2, step / 2
            continue
        good, sign = point.detach(), gradient.sign()
        turned = (sign * last < 0) | ((sign == 0) & (last != 0) & (turns > 0))
        turns += turned
        step *= torch.where(turned, 0.5, torch.where(turns == 0, 2.0, 1.2))
        point, last = good - sign * step, sign.where(~turned, 0)
    return good, turns > 0
