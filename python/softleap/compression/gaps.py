"""Rising positions as the gaps between them, about a byte each."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_SKIP = 255  # so many zeros, and no value after them


def encode(positions: NDArray[np.integer]) -> NDArray[np.uint8]:
    skips, zeros = np.divmod(np.diff(positions.astype(np.int64), prepend=-1) - 1, _SKIP)
    gaps = np.full(len(positions) + int(skips.sum()), _SKIP, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = zeros
    return gaps


def decode(gaps: NDArray[np.uint8], count: int, size: int) -> NDArray[np.int64]:
    """``count`` positions, each below ``size``, or a ValueError."""
    if gaps.dtype != np.uint8 or gaps.ndim != 1:
        raise ValueError(f"gaps must be a row of bytes, not {gaps.dtype} {gaps.shape}")
    ends_in_value = gaps != _SKIP
    positions: NDArray[np.int64] = (
        np.cumsum(gaps + ends_in_value, dtype=np.int64)[ends_in_value] - 1
    )
    if len(positions) != count or (count and positions[-1] >= size):
        raise ValueError(f"the gaps do not place {count} values in a tensor of {size}")
    return positions
