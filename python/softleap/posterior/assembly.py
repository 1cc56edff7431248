"""Puts results that were computed block by block into the order of the examples."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from softleap.data.columns import Rows


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == tensor.shape:
        return tensor
    room = tensor.new_full(tuple(shape), math.nan if tensor.is_floating_point() else 0)
    room[tuple(map(slice, tensor.shape))] = tensor
    return room


class Assembly:
    """Where blocks differ in shape, as padded sequences do, the shorter ones end in NaN."""

    def __init__(self, size: int, dim: int = 0) -> None:
        self._size, self._dim = size, dim
        self.leaves: list[Tensor] = []

    def _with_rows(self, shape: Sequence[int], rows: int) -> list[int]:
        return [rows if dim == self._dim else side for dim, side in enumerate(shape)]

    def put(self, rows: Rows, leaves: Sequence[Tensor], by_row: Sequence[bool]) -> None:
        """A tensor without rows is the same for every block."""
        self.leaves = self.leaves or [
            leaf.new_empty(self._with_rows(leaf.shape, self._size)) if has_rows else leaf
            for leaf, has_rows in zip(leaves, by_row, strict=True)
        ]
        for place, leaf in enumerate(leaves):
            if by_row[place]:
                shape = list(map(max, leaf.shape, self.leaves[place].shape))
                whole = self.leaves[place] = _padded(self.leaves[place], shape)
                part = _padded(leaf, self._with_rows(shape, leaf.shape[self._dim]))
                whole[(slice(None),) * self._dim + (rows,)] = part
