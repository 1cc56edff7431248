"""The minibatch sampler's step: preconditioner, force, momentum, noise, move, soft threshold."""

from __future__ import annotations

import torch
from torch import Tensor

from softleap.kernels.reference.prior import slope, soft


def stochastic_step(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    exp_avg_sq: Tensor,
    latent: Tensor | None,
    *,
    step: float,
    normal: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    temperature: float,
    num_data: float,
    floor: float,
    warmup: float,
    force: float,
    scale: float,
    shape: float,
    threshold: float,
    last_threshold: float,
    tolerance: float,
) -> None:
    if step <= warmup:
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    updates = min(step, warmup)
    correction = 1 / (1 - beta2**updates) if updates > 0 else 0.0
    step_size = lr**0.5 / ((exp_avg_sq * correction).sqrt() + floor).sqrt()

    position = weight
    if latent is not None:
        # A weight that is no longer its latent's image has been changed by someone else.
        intact = (soft(latent, last_threshold) - weight).abs() <= tolerance * weight.abs()
        position = latent.copy_(latent.where(intact, weight + last_threshold * weight.sign()))
    push = grad + slope(position, force, scale, shape) / num_data
    if latent is not None:
        push = torch.where(latent.abs() <= last_threshold, 0, push)

    impulse = step_size * push + (2 * temperature / num_data) ** 0.5 * normal
    momentum.mul_(beta1).add_(impulse, alpha=1 - beta1)
    position.sub_(step_size * momentum)
    if latent is not None:
        weight.copy_(soft(latent, threshold))
