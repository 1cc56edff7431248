"""Pruning to a target sparsity: a weight is zero while its latent's score is under a cutoff."""

from __future__ import annotations

import torch
from torch import Tensor


def _importance(grad_rms: Tensor) -> Tensor:
    return grad_rms + 1e-7


def _score(latent: Tensor, grad_rms: Tensor) -> Tensor:
    return latent.square() * _importance(grad_rms)


def pruned(latent: Tensor, grad_rms: Tensor, cutoff: float) -> Tensor:
    if cutoff == 0:
        return latent
    score = _score(latent, grad_rms)
    size = ((score - cutoff) / _importance(grad_rms)).sqrt()
    return torch.where(score <= cutoff, 0, size.copysign(latent))


def unpruned(
    weight: Tensor, latent: Tensor, grad_rms: Tensor, cutoff: float, tolerance: float
) -> Tensor:
    """The stored latent, unless the weight is no longer its image."""
    score = _score(latent, grad_rms)
    expected = (score - cutoff).clamp_min(0).copysign(latent)
    gap = (expected - weight * weight.abs() * _importance(grad_rms)).abs()
    lifted = (weight.square() + cutoff / _importance(grad_rms)).sqrt() * weight.sign()
    return latent.where(gap <= tolerance * score, lifted)


def prune(
    weight: Tensor,
    grad_rms: Tensor,
    latent: Tensor,
    *,
    cutoff: float,
    last_cutoff: float,
    tolerance: float,
) -> None:
    latent.copy_(unpruned(weight, latent, grad_rms, last_cutoff, tolerance))
    weight.copy_(pruned(latent, grad_rms, cutoff))


def count_kept(latent: Tensor, grad_rms: Tensor, *, cutoff: float) -> tuple[Tensor]:
    return (_score(latent, grad_rms) > cutoff,)
