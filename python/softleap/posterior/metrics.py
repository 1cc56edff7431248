"""Scores of the pooled predictions against targets, added up block by block."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softleap._support.torch_private import tree_leaves, tree_map_only
from softleap.data import sources
from softleap.model.intake import require_finite
from softleap.model.likelihoods import Bernoulli, Categorical, Custom, Gaussian, Likelihood
from softleap.posterior.ensemble import Block, Ensemble, Group, map_rows
from softleap.posterior.prediction import Moments, class_log_probabilities

_CONFIDENCE_BINS = 15
_LEVELS = [step / 10 for step in range(1, 10)]
_COVERAGE_LEVEL = 0.9

Sums = dict[str, Tensor]


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    reliability: Tensor
    """Rows of (claimed probability, observed frequency, count); none for a callable likelihood."""


class _LogMeanExp:
    def __init__(self) -> None:
        self._total, self._count = torch.tensor(-math.inf), 0

    def add(self, logs: Tensor) -> None:
        total = logs.logsumexp(0)
        self._total = torch.logaddexp(self._total, total) if self._count else total
        self._count += len(logs)

    def nll(self) -> Tensor:
        return (math.log(self._count) - self._total.double()).sum()


def _targets(likelihood: Likelihood, block: Block, group: Group) -> Tensor:
    if block.targets is None:
        raise ValueError("the data has no targets: give (X, y), or a Dataset of such pairs")
    require_finite(block.targets, "targets", block.first_row)
    output = next(leaf for leaf in tree_leaves(group.output) if isinstance(leaf, Tensor))
    if not isinstance(likelihood, Custom):  # sequences and images may have a new size
        likelihood = replace(likelihood, shape=tuple(output.shape[2:]))
    return likelihood.targets(block.targets, output.dtype).to(output.device)


def _label_logs(logs: Tensor, labels: Tensor) -> Tensor:
    return logs.gather(1, labels.long().expand(len(logs), 1, *labels.shape))[:, 0]


def label_log_probabilities(
    likelihood: Categorical | Bernoulli, output: Tensor, labels: Tensor
) -> Tensor:
    return _label_logs(class_log_probabilities(likelihood, output), labels)


def _gaussian_logs(errors: Tensor, noise: Tensor) -> Tensor:
    """``errors`` are in units of the noise."""
    return errors.square().div_(-2).sub_(noise.log() + math.log(2 * math.pi) / 2)


def _draw(output: Any, index: int) -> Any:
    return tree_map_only(Tensor, lambda leaf: leaf[index], output)


def _draw_count(output: Any) -> int:
    return len(next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)))


def _custom_logs(likelihood: Custom, output: Any, targets: Tensor) -> Tensor:
    """``(draws, rows)``. The function only gives sums, so it is shown one row at a time.

    It sees that row twice, because ``output.squeeze()`` would drop the dimension of a lone one.
    """
    rows = len(targets)

    def row_nll(draw: Any, row: Tensor) -> Tensor:
        picked = map_rows(lambda leaf: leaf.index_select(0, row), draw, rows, dim=0)
        return likelihood.nll(picked, targets.index_select(0, row)).reshape(()) / 2

    indices = torch.arange(rows, device=targets.device)[:, None].repeat(1, 2)
    with torch.no_grad():
        try:
            logs: Tensor = -torch.vmap(torch.vmap(row_nll, (None, 0)), (0, None))(output, indices)
        except (RuntimeError, ValueError):  # a real fault recurs in the plain loop
            draws = (_draw(output, index) for index in range(_draw_count(output)))
            logs = -torch.stack([torch.stack([row_nll(d, row) for row in indices]) for d in draws])
    return logs


def _class_sums(likelihood: Categorical | Bernoulli, groups: Iterable[Group], y: Tensor) -> Sums:
    pooled, total, draws = _LogMeanExp(), torch.zeros(()), 0
    for group in groups:
        logs = class_log_probabilities(likelihood, group.output)
        pooled.add(_label_logs(logs, y))
        total, draws = total + logs.exp_().sum(0), draws + len(logs)
    probabilities = (total / draws).flatten(1).cpu().double()
    labels, classes = y.flatten().long().cpu(), len(total)
    confidence, guesses = probabilities.max(0)
    right = (guesses == labels).double()
    bins = (confidence.nan_to_num() * _CONFIDENCE_BINS).long().clamp_max(_CONFIDENCE_BINS - 1)
    brier = (
        probabilities.square().sum() - 2 * probabilities.gather(0, labels[None]).sum() + len(labels)
    )
    return {
        "nll": pooled.nll().cpu(),
        "brier": brier / 2 if isinstance(likelihood, Bernoulli) else brier,
        "bins": torch.stack(
            [bins.bincount(w, _CONFIDENCE_BINS) for w in (confidence, right, None)], 1
        ),
        "actual": labels.bincount(minlength=classes),
        "guessed": guesses.bincount(minlength=classes),
        "hits": labels.bincount(right, classes),
    }


def _class_metrics(sums: Sums, count: int) -> Evaluation:
    actual, hits, bins = sums["actual"], sums["hits"], sums["bins"]
    sensitivity = hits / actual
    specificity = 1 - (sums["guessed"] - hits) / (count - actual)
    positives = [1] if len(actual) == 2 else actual.nonzero()[:, 0].tolist()
    metrics = {
        "accuracy": hits.sum() / count,
        "nll": sums["nll"] / count,
        "ece": (bins[:, 0] - bins[:, 1]).abs().sum() / count,
        "brier": sums["brier"] / count,
        "sensitivity": sensitivity[positives].mean(),
        "specificity": specificity[positives].mean(),
    }
    bins = bins[bins[:, 2] > 0]
    reliability = torch.cat([bins[:, :2] / bins[:, 2:], bins[:, 2:]], 1)
    return Evaluation({name: float(value) for name, value in metrics.items()}, reliability)


def classification_metrics(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """What ``Posterior.evaluate`` reports, for any classifier's ``(rows, classes)``."""
    likelihood = Categorical(tuple(probabilities.shape[1:]), probabilities=True)
    y = likelihood.targets(labels, probabilities.dtype)
    sums = _class_sums(likelihood, [Group(probabilities.detach()[None], None)], y)
    return _class_metrics(sums, y.numel()).metrics


def _gaussian_sums(groups: Iterable[Group], y: Tensor) -> Sums:
    pooled, moments, below = _LogMeanExp(), Moments(), torch.zeros(())
    for group in groups:
        assert group.noise is not None
        moments.add(group.output)
        errors = (y - group.output).div_(group.noise)
        pooled.add(_gaussian_logs(errors, group.noise))
        below = below + errors.mul_(math.sqrt(0.5)).erf_().sum(0)
    # The level of the narrowest central interval that holds each target.
    level = (below / moments.count).abs().flatten().cpu()
    return {
        "nll": pooled.nll().cpu(),
        "squares": (y - moments.mean).cpu().double().square().sum(),
        "covered": (level[:, None] <= torch.tensor(_LEVELS)).sum(0).double(),
    }


def _gaussian_metrics(sums: Sums, count: int) -> Evaluation:
    covered = sums["covered"] / count
    metrics = {
        "rmse": math.sqrt(sums["squares"] / count),
        "nll": float(sums["nll"] / count),
        "coverage": float(covered[_LEVELS.index(_COVERAGE_LEVEL)]),
    }
    levels = torch.tensor(_LEVELS, dtype=torch.float64)
    return Evaluation(metrics, torch.stack([levels, covered, torch.full_like(levels, count)], 1))


def _labelled(
    ensemble: Ensemble, likelihood: Likelihood, source: sources.Source, every: int
) -> Iterator[tuple[Iterator[Group], Tensor]]:
    for block in ensemble.blocks(source):
        groups = ensemble.groups(block, every)
        first = next(groups)
        yield itertools.chain([first], groups), _targets(likelihood, block, first)


def evaluate(
    ensemble: Ensemble, likelihood: Likelihood, source: sources.Source, every: int = 1
) -> Evaluation:
    sums: Sums = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
    count = 0
    for groups, y in _labelled(ensemble, likelihood, source, every):
        count += len(y) if isinstance(likelihood, Custom) else y.numel()
        if isinstance(likelihood, Custom):
            pooled = _LogMeanExp()
            for group in groups:
                pooled.add(_custom_logs(likelihood, group.output, y))
            added = {"nll": pooled.nll().cpu()}
        elif isinstance(likelihood, Gaussian):
            added = _gaussian_sums(groups, y)
        else:
            added = _class_sums(likelihood, groups, y)
        for name, value in added.items():
            sums[name] = sums[name] + value
    if isinstance(likelihood, Custom):
        return Evaluation({"nll": float(sums["nll"] / count)}, torch.empty(0, 3))
    return (_gaussian_metrics if isinstance(likelihood, Gaussian) else _class_metrics)(sums, count)


def _summed_nll(likelihood: Likelihood, group: Group, y: Tensor) -> Tensor:
    if isinstance(likelihood, Custom):
        draws = (_draw(group.output, index) for index in range(_draw_count(group.output)))
        return torch.stack([likelihood.nll(draw, y).detach().reshape(()) for draw in draws])
    if isinstance(likelihood, Gaussian):
        assert group.noise is not None
        logs = _gaussian_logs((y - group.output) / group.noise, group.noise)
    else:
        logs = label_log_probabilities(likelihood, group.output, y)
    return -logs.flatten(1).sum(1)


def draw_nlls(
    ensemble: Ensemble, likelihood: Likelihood, source: sources.Source, every: int = 1
) -> Tensor:
    """The mean negative log likelihood per row of each thinned draw, as ``(chains, draws)``."""
    total = torch.zeros(())
    for groups, y in _labelled(ensemble, likelihood, source, every):
        total = total + torch.cat([_summed_nll(likelihood, g, y) for g in groups]).cpu().double()
    nlls = total.reshape(len(ensemble.store.counts), -1) / len(source)
    return nlls.nan_to_num(math.inf, math.inf, -math.inf)
