"""How often the pooled prediction would hold a training target that it had not seen.

Dividing each draw by its likelihood of one example takes that example out of the posterior. The
weights are truncated, after Ionides (2008). Each chain keeps its equal share, as it would in a fit
without that example: chains in different modes do not trade draws.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from softleap.data.sources import Source
from softleap.model.likelihoods.base import Likelihood, shaped
from softleap.model.likelihoods.classes import Bernoulli, Categorical
from softleap.model.likelihoods.gaussian import COVERAGE_LEVEL, Gaussian
from softleap.model.outputs import Group
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.metrics import labelled

_MOST_DRAWS = 250  # of each chain
_FEWEST_EFFECTIVE_DRAWS = 4  # likewise
_MOST_VALUES = 1 << 22


def _averaged(likelihood: Likelihood, group: Group, y: Tensor) -> Tensor:
    """``(draws, rows, values)``: each target's quantile, or each class's probability."""
    if not isinstance(likelihood, Gaussian):
        return likelihood.expected(group).output.reshape(len(group.output), len(y), -1)
    assert group.noise is not None
    errors = (shaped(y, group.output.shape[2:]) - group.output) / group.noise
    return torch.special.ndtr(errors).reshape(len(errors), len(y), -1)  # type: ignore[no-any-return]


def _covered(likelihood: Likelihood, means: Tensor, y: Tensor) -> Tensor:
    if isinstance(likelihood, Gaussian):
        return ((2 * means - 1).abs() <= COVERAGE_LEVEL).double().mean(1)
    shares = (
        torch.stack([1 - means, means], 2) if isinstance(likelihood, Bernoulli) else means[:, None]
    )
    own = shares.gather(2, y.reshape(len(y), -1, 1))
    # The likeliest classes, and part of the next one, make a set of exactly that probability.
    ahead = (shares * (shares > own)).sum(2, keepdim=True)
    return ((COVERAGE_LEVEL - ahead) / own).clamp(0, 1).double().mean((1, 2))


@torch.no_grad()
def coverage(ensemble: Ensemble, likelihood: Likelihood, source: Source) -> dict[str, float]:
    """The coverage of 90% intervals or sets of classes, and the share of the examples on which so
    few draws carry the weight that the estimate is ``rough``. Empty where there is no such thing.
    """
    if not isinstance(likelihood, Gaussian | Bernoulli | Categorical) or len(likelihood.shape) > 1:
        return {}
    if not (isinstance(likelihood, Gaussian) or likelihood.is_plain):
        return {}
    every = math.ceil(ensemble.store.capacity / _MOST_DRAWS)
    rows = max(_MOST_VALUES * every // (ensemble.size * math.prod(likelihood.shape)), 1)
    chains, covered, rough = len(ensemble.store.counts), [], []
    for groups, y in labelled(ensemble, likelihood, source.head(rows), every):
        parts = [(likelihood.log_densities(g, y), _averaged(likelihood, g, y)) for g in groups]
        logs, values = map(torch.cat, zip(*parts, strict=True))
        logs = logs.reshape(chains, -1, len(y), logs[0, 0].numel()).sum(3)
        weights = (-logs).softmax(1)
        rough.append(weights.square().sum(1).mean(0) > 1 / _FEWEST_EFFECTIVE_DRAWS)
        weights.clamp_max_(logs.shape[1] ** -0.5)
        weights = (weights / weights.sum(1, keepdim=True)).flatten(0, 1) / chains
        covered.append(_covered(likelihood, (weights[..., None] * values).sum(0), y))
    return {
        "coverage": float(torch.cat(covered).mean()),
        "rough": float(torch.cat(rough).double().mean()),
    }
