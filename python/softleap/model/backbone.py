"""Finds the trained layers under a fresh head, which the model's predictions cannot reveal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from softleap.mcmc.hyperparameters import fan_in_scale
from softleap.model.sampled import Sampled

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
    block = block - block.mean()
    generator = torch.Generator().manual_seed(0)
    signs = 2 * torch.randint(2, block.shape, generator=generator, device="cpu") - 1
    own, scrambled = torch.linalg.matrix_norm(torch.stack([block, block * signs]), 2)
    return bool(own > _LEAST_EXCESS * scrambled)


def _looks_fresh(weight: Tensor) -> bool:
    """Constant, or a matrix that just fills the range that torch starts its layers in."""
    low, high = (float(end) for end in weight.detach().aminmax())
    reach = max(-low, high) / fan_in_scale(weight.shape)
    return low == high or (weight.ndim > 1 and 0.7 < reach < 1.001)


def find_backbone(
    model: nn.Module, sampled: Sequence[Sampled], last_use: Mapping[int, int]
) -> dict[str, bool]:
    """The tensors up to the last learned matrix, if most of those are learned, but for fresh ones.
    Each name says whether its own values show learning.

    ``last_use`` gives each tensor's place in the forward pass, by its id.
    """
    used = {s.name: s.value for s in sampled if id(s.value) in last_use}
    fresh = {name for name, value in used.items() if _looks_fresh(value)}
    fresh |= {name.replace("weight", "bias") for name in fresh if used[name].ndim > 1}
    # A table may have been filled by a formula, such as with sines of the position.
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    matrices = {
        name: value
        for name, value in used.items()
        if "weight" in name
        and name not in fresh
        and id(value) not in tables
        and _is_testable(value)
    }
    learned = {name: matrix for name, matrix in matrices.items() if _looks_learned(matrix)}
    end = max((last_use[id(matrix)] for matrix in learned.values()), default=0)
    before = sum(matrix.numel() for matrix in matrices.values() if last_use[id(matrix)] <= end)
    if 2 * sum(matrix.numel() for matrix in learned.values()) <= before:
        return {}
    return {
        name: name in learned
        for name, value in used.items()
        if last_use[id(value)] <= end and name not in fresh
    }
