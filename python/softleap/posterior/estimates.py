"""Summaries of the weights within one chain."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from softleap.model.moments import Moments
from softleap.model.rescaling import Rescaling
from softleap.optim.pruning import weights_kept
from softleap.posterior.store import DrawStore


def moments(store: DrawStore, name: str, chain: int) -> Moments:
    result = Moments()
    for block in store.blocks(name, chain):
        result.add(block)
    return result


def inclusion(store: DrawStore, name: str, chain: int) -> Tensor:
    count = torch.zeros(store.slots[name].shape, dtype=store.dtype)
    for block in store.blocks(name, chain):
        count += block.count_nonzero(0)
    return count / store.counts[chain]


def is_usable(
    weights: Mapping[str, Tensor], sparsity: float | None, costs: Mapping[str, int]
) -> bool:
    """Whether these thresholded tensors meet the sparsity and none of them is empty."""
    counts = [int(weight.count_nonzero()) * costs[name] for name, weight in weights.items()]
    total = sum(weight.numel() * costs[name] for name, weight in weights.items())
    return min(counts) > 0 and sum(counts) <= weights_kept(total, sparsity or 0.0)


def masked_mean(
    store: DrawStore,
    wanted: Sequence[str],
    chain: int,
    sparsity: float | None,
    costs: Mapping[str, int],
    rescaling: Rescaling,
) -> dict[str, Tensor]:
    """The chain's mean, with its rarely included weights set to zero.

    With a target the most often included weights are kept; without, those in over half the
    draws. Every layer keeps its best weight.
    """
    # In the samplers' units sizes compare, and dropping an off-centre feature adjusts the bias.
    means = rescaling.to_internal({name: moments(store, name, chain).mean for name in wanted})
    names = [name for name, slot in store.slots.items() if slot.sparse]
    scores = []
    for name in names:
        share, size = inclusion(store, name, chain).double().flatten(), means[name].abs().flatten()
        # Size breaks ties, and is scaled to count for less than one draw.
        score = share + size / size.max().clamp_min(1e-30) / (4 * store.counts[chain])
        score[share == 0] = 0
        score[score.argmax()] = math.inf
        scores.append(score)
    every = torch.cat(scores)
    if sparsity is None:
        keep = every > 0.5
    else:
        keep = torch.zeros_like(every, dtype=torch.bool)
        count = weights_kept(len(every), sparsity)
        if any(costs[name] != 1 for name in names):
            each = torch.cat(
                [torch.full(s.shape, costs[n]) for n, s in zip(names, scores, strict=True)]
            )
            spent = each[every.argsort(descending=True)].cumsum(0)
            count = int((spent <= weights_kept(int(spent[-1]), sparsity)).sum())
        count = max(count, len(names))
        keep[every.topk(count, sorted=False).indices] = True
    for name, mask in zip(names, keep.split([len(score) for score in scores]), strict=True):
        means[name] = means[name].where(mask.view_as(means[name]), 0)
    return rescaling.to_user(means)
