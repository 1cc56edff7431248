"""Stochastic rounding to 16 bits, so that an update below the last place counts on average."""

from __future__ import annotations

import torch
from torch import Tensor

_LOW = 2**32 - 1
_STRIDE = 0x9E3779B9


def dither_at(element: int, key: int, operand: int) -> int:
    """32 bits for an element: a Weyl sequence whose start changes with the key."""
    start = (key * (2 * operand + 0xD1342543DE82EF95) >> 32) + key * operand
    return (start + element * _STRIDE) & _LOW


def _dither(like: Tensor, first: int | Tensor) -> Tensor:
    """Uniform on [0, 1) for each element."""
    elements = torch.arange(like.numel(), device=like.device)
    return (((elements * _STRIDE + first) & _LOW) >> 16) * 2.0**-16


def round_into(stored: Tensor, values: Tensor, first_dither: int | Tensor) -> None:
    size = values.float().abs()
    nearest = size.to(stored.dtype)
    # Neighbouring magnitudes have neighbouring bit patterns.
    below = nearest.view(torch.int16) - (nearest > size).short()
    low, high = below.view(stored.dtype), (below + 1).view(stored.dtype)
    fraction = (size - low) / (high.float() - low)
    rounded = torch.where(fraction + _dither(size, first_dither) >= 1, high, low)
    stored.copy_(rounded.where(nearest.isfinite(), nearest).copysign(values))
