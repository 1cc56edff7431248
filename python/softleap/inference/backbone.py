"""Finds the trained layers under a fresh head, which the model's predictions cannot reveal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from softleap.inference.sampled import Sampled

_SHORTEST_SIDE, _FEWEST_VALUES = 8, 1024  # in less, chance can look like learning
_LONGEST_SIDE = 256
_LEAST_EXCESS = 1.3  # of the largest singular value, over that with random signs


def _is_testable(weight: Tensor) -> bool:
    sides = (len(weight), weight[0].numel()) if weight.ndim > 1 else (0,)
    return min(sides) >= _SHORTEST_SIDE and weight.numel() >= _FEWEST_VALUES


def _looks_learned(weight: Tensor) -> bool:
    """Training correlates a matrix's rows. Initialisers give each value an independent sign, or
    make the rows orthogonal."""
    rows = weight.detach()[:: -(len(weight) // -_LONGEST_SIDE)].flatten(1)
    block = rows[:, :: -(rows.shape[1] // -_LONGEST_SIDE)].cpu().double()
    block = block - block.median()
    generator = torch.Generator().manual_seed(0)
    signs = 2 * torch.randint(2, block.shape, generator=generator, device="cpu") - 1
    own, scrambled = torch.linalg.matrix_norm(torch.stack([block, block * signs]), 2)
    return bool(own > _LEAST_EXCESS * scrambled)


def find_backbone(sampled: Sequence[Sampled], last_use: Mapping[int, int]) -> list[str]:
    """The tensors that are used no later than the last learned matrix, if most of them are learned.

    ``last_use`` gives each tensor's place in the forward pass, by its id.
    """
    used = [s for s in sampled if id(s.value) in last_use]
    matrices = [s.value for s in used if _is_testable(s.value)]
    learned = [matrix for matrix in matrices if _looks_learned(matrix)]
    end = max((last_use[id(matrix)] for matrix in learned), default=0)
    before = sum(matrix.numel() for matrix in matrices if last_use[id(matrix)] <= end)
    if 2 * sum(matrix.numel() for matrix in learned) <= before:
        return []
    return [s.name for s in used if last_use[id(s.value)] <= end]
