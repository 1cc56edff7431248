"""Scores of the draws against targets, added up block by block."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from softleap.data.columns import require_finite
from softleap.data.sources import Source
from softleap.model.likelihoods.base import Evaluation, Likelihood, Sums
from softleap.model.outputs import Group
from softleap.posterior.ensemble import Block, Ensemble


def targets_of(ensemble: Ensemble, likelihood: Likelihood, block: Block) -> Tensor:
    given = ensemble.interface.schema.target_of(block.fields)
    require_finite(given, "targets", block.place)
    return likelihood.targets(given, ensemble.store.dtype).to(ensemble.device)


def labelled(
    ensemble: Ensemble, likelihood: Likelihood, source: Source, every: int = 1
) -> Iterator[tuple[Iterator[Group], Tensor]]:
    """Each block's outputs, and its targets."""
    for block in ensemble.blocks(source, whole=likelihood.couples_rows):
        targets = targets_of(ensemble, likelihood, block)
        yield ensemble.groups(block, every), targets


@torch.no_grad()
def evaluate(
    ensemble: Ensemble, likelihood: Likelihood, source: Source, every: int = 1
) -> Evaluation:
    sums: Sums = {}
    for groups, y in labelled(ensemble, likelihood, source, every):
        sums = {k: v.double() + sums.get(k, 0) for k, v in likelihood.sums(groups, y).items()}
    return likelihood.evaluation(sums)


@torch.no_grad()
def draw_nlls(ensemble: Ensemble, likelihood: Likelihood, source: Source, every: int = 1) -> Tensor:
    """The mean negative log likelihood per row of each thinned draw, as ``(chains, draws)``."""
    total = torch.zeros(())
    for groups, y in labelled(ensemble, likelihood, source, every):
        total = total + torch.cat([likelihood.total_nlls(g, y) for g in groups]).cpu().double()
    nlls = total.reshape(len(ensemble.store.counts), -1) / len(source)
    return nlls.nan_to_num(math.inf, math.inf, -math.inf)


@torch.no_grad()
def constant_nll(ensemble: Ensemble, likelihood: Likelihood, source: Source) -> float:
    blocks = labelled(ensemble, likelihood, source, every=ensemble.store.capacity)
    return likelihood.constant_nll(blocks)
