"""Stochastic rounding to 16 bits, so that an update below the last place counts on average."""

from __future__ import annotations

import torch
from torch import Tensor

_LOW = 2**32 - 1


def _dither(like: Tensor, first: int, key: int, operand: int) -> Tensor:
    """Uniform on [0, 1) for each element: a Weyl sequence whose start changes with the key."""
    offset = ((key * (2 * operand + 0xD1342543DE82EF95) >> 32) + key * operand) & _LOW
    elements = torch.arange(first, first + like.numel(), device=like.device)
    return (((elements * 0x9E3779B9 + offset) & _LOW) >> 16) * 2.0**-16


def round_into(stored: Tensor, values: Tensor, first: int, key: int, operand: int) -> None:
    size = values.float().abs()
    nearest = size.to(stored.dtype)
    # Neighbouring magnitudes have neighbouring bit patterns.
    below = nearest.view(torch.int16) - (nearest > size).short()
    low, high = below.view(stored.dtype), (below + 1).view(stored.dtype)
    fraction = (size - low) / (high.float() - low)
    rounded = torch.where(fraction + _dither(size, first, key, operand) >= 1, high, low)
    stored.copy_(rounded.where(nearest.isfinite(), nearest).copysign(values))
