"""The minibatch sampler's step: preconditioner, force, momentum, noise, move and threshold."""

from __future__ import annotations

import torch
from torch import Tensor

from softleap.kernels.force import Force
from softleap.kernels.reference.prior import slope, soft
from softleap.kernels.reference.sparsity import pruned, unpruned

_FLAT_FLOOR = 1e-5
_LARGEST_SURPRISE = 30


def stochastic_step(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    grad_rms: Tensor,
    latent: Tensor | None,
    *,
    step: float,
    coarse: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    temperature: float,
    num_data: float,
    warmup: float,
    max_heat: float,
    force: float,
    scale: float,
    shape: float,
    threshold: float,
    cutoff: float,
    tolerance: float,
    regrowth: float,
    decay: float,
) -> None:
    """A ``cutoff`` of 0 or more prunes by score; below 0, ``threshold`` is a soft threshold."""
    prunes = cutoff >= 0
    if lr <= 0 and cutoff > 0:  # a new grad_rms would move the weights
        return
    # A weight that is no longer its latent's image has been changed by someone else.
    if latent is None:
        position = weight
    elif prunes:
        position = unpruned(weight, latent, grad_rms, cutoff, tolerance)
    else:
        intact = (soft(latent, threshold) - weight).abs() <= tolerance * weight.abs()
        position = latent.where(intact, weight + threshold * weight.sign())

    if step <= warmup:
        rate = (1 - beta2) / (1 - beta2**step)
        grad_rms.copy_(((1 - rate) * grad_rms.square() + rate * grad.square()).sqrt())
    else:
        least = grad.abs() / _LARGEST_SURPRISE
        grad_rms.copy_(least.where(least > grad_rms, grad_rms))
    if lr <= 0:
        return

    floor = _FLAT_FLOOR if force == Force.FLAT else 1 / (num_data * scale)
    heat = lr * num_data / 2 * grad_rms  # what gradient noise would add to the temperature
    mass = grad_rms * (heat / max_heat).clamp_min(1) + floor
    step_size = lr**0.5 / mass.sqrt()
    push = slope(position, force, scale, shape) / num_data
    push = push + (torch.where(weight == 0, regrowth * grad, grad) if prunes else grad)
    if latent is not None and not prunes and 2 * step > warmup:
        push = torch.where(position.abs() <= threshold, 0, push)
    noise = 3**0.5 * coarse  # of variance 1
    impulse = step_size * push + (2 * temperature / num_data) ** 0.5 * noise
    momentum.mul_(beta1).add_(impulse, alpha=1 - beta1)
    position = position * (1 - lr * decay) - step_size * momentum

    if latent is None:
        weight.copy_(position)
    else:
        latent.copy_(position)
        weight.copy_(pruned(latent, grad_rms, cutoff) if prunes else soft(latent, threshold))
