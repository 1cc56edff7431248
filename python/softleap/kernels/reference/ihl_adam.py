"""IHL-Adam: Adam on the gradient times ``(|param| + delta) ** (1 - order) / order``."""

from __future__ import annotations

import torch
from torch import Tensor


def ihl_adam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    *,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: float,
    maximize: float,
    order: float,
    delta: float,
    adam_moments: float,
) -> None:
    if maximize:
        grad = -grad
    if weight_decay and not decoupled:
        grad = grad.add(param, alpha=weight_decay)
    if order != 1:
        # The paper's param ** (1 - order) is NaN below zero, and would pin a weight at zero.
        # The clamp lets an infinite weight, such as a masked logit, keep a gradient of zero.
        size = param.abs().add_(delta).clamp_(max=torch.finfo(param.dtype).max)
        factor = size.pow_(1 - order).div_(order)
        if adam_moments:  # they were gathered in the plain gradient's units
            exp_avg.mul_(factor)
            exp_avg_sq.mul_(factor.square())
            if max_exp_avg_sq is not None:
                max_exp_avg_sq.mul_(factor.square())
        grad = factor.mul_(grad)
    if weight_decay and decoupled:
        param.mul_(1 - lr * weight_decay)

    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    if max_exp_avg_sq is not None:
        exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq, out=max_exp_avg_sq)
    spread = exp_avg_sq.sqrt().div_((1 - beta2**step) ** 0.5).add_(eps)
    param.addcdiv_(exp_avg, spread, value=-lr / (1 - beta1**step))
