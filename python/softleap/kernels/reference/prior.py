"""The priors' slopes, and the soft threshold that links a latent to its weight."""

from __future__ import annotations

import torch
from torch import Tensor

from softleap.kernels.force import Force


def soft(values: Tensor, threshold: float) -> Tensor:
    return values - values.clamp(-threshold, threshold)


def steepness(values: Tensor, force: float, scale: float, shape: float) -> Tensor:
    """The size of the slope of the priors that have a kink at zero."""
    if force == Force.DOUBLE_PARETO:
        return (shape + 1) / (shape * scale + values.abs())
    return values.new_full((), 1 / scale)


def slope(values: Tensor, force: float, scale: float, shape: float) -> Tensor:
    if force == Force.FLAT:
        return torch.zeros_like(values)
    if force == Force.NORMAL:
        return values / scale**2
    return values.sign() * steepness(values, force, scale, shape)


def soft_threshold(values: Tensor, *, threshold: float) -> None:
    values.copy_(soft(values, threshold))


def lift(latent: Tensor, weight: Tensor, *, uniform: Tensor, threshold: float) -> None:
    """Draws the latent given its weight: the inverse of the soft threshold."""
    latent.copy_(torch.where(weight == 0, threshold * uniform, weight + threshold * weight.sign()))
