"""Calibrates a tuned fit's predictions on its held-out rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from softleap.fitting.factor import WIDE, best_factor, best_pair, doubted
from softleap.fitting.problem import Problem
from softleap.fitting.scoring import set_noise, sigma_of
from softleap.model.likelihoods.base import Likelihood, shaped, weighed
from softleap.model.likelihoods.classes import Classifier
from softleap.model.likelihoods.custom import Custom
from softleap.model.moments import LogMeanExp
from softleap.model.outputs import Group
from softleap.model.search import settle
from softleap.model.trained import last_layer
from softleap.posterior import metrics
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.store import NOISE, DrawStore

_MOST_SHIFTS = 8  # of a callable's columns
_FEW_DRAWS = 8
_STANDARD_ERRORS = 2.0


def _held_out(
    problem: Problem, ensemble: Ensemble, every: int = 1
) -> Iterator[tuple[Iterator[Group], Tensor, Tensor | None]]:
    """Each block's outputs, its targets in the user's units, and the weights that the fit gives."""
    assert problem.held_out is not None
    source, intake = problem.held_out.source, problem.held_out.intake
    for block in ensemble.blocks(source):
        given = ensemble.interface.schema.target_of(block.fields)
        targets = problem.likelihood.targets(given, ensemble.store.dtype).to(ensemble.device)
        weight = None if source.weights is None else source.weights[block.place]
        batch = intake(block.fields, weight)  # class weights also tilt soft labels
        targets = targets if intake.class_weight is None else batch.target
        yield ensemble.groups(block, every), targets, batch.weight


def _summed_nll(logs: Tensor, weight: Tensor | None, rows_dim: int = 0) -> Tensor:
    if weight is not None:
        logs = logs * weighed(logs.new_ones(logs.shape[rows_dim:]), weight)
    return -logs.flatten(rows_dim).double().sum(-1).cpu()


def _sharpened(
    problem: Problem, ensemble: Ensemble, likelihood: Classifier, may_doubt: bool
) -> Classifier:
    choices, nlls = [likelihood.sharpened(factor) for factor in WIDE], []
    for groups, y, weight in _held_out(problem, ensemble):
        pooled = LogMeanExp()
        for group in groups:
            pooled.add(torch.stack([each.log_densities(group, y) for each in choices], 1))
        logs = pooled.mean[None]
        if y.is_floating_point():  # soft labels state their own doubt
            may_doubt = False
        elif may_doubt:
            logs = doubted(pooled.mean, likelihood.count) * (y >= 0).reshape(logs.shape[2:])
        nlls.append(_summed_nll(logs, weight, 2))
    factor, doubt = best_pair(
        torch.stack([each if may_doubt else each[:1] for each in nlls]).sum(0)
    )
    return replace(likelihood, sharpness=factor, doubt=doubt)


def _adjusted(problem: Problem, ensemble: Ensemble, likelihood: Custom) -> Custom:
    """Only the callable knows what its columns mean, so all are scaled alike and each is shifted:
    that tempers logits, moves a quantile, and widens a predicted log deviation. The change is kept
    if it helps beyond chance."""
    every = math.ceil(ensemble.size / _FEW_DRAWS)
    blocks = []
    for groups, y, weight in _held_out(problem, ensemble, every):
        for group in groups:
            if not isinstance(group.rebuild(group.leaves), Tensor) or not group.by_row[0]:
                return likelihood
            blocks.append((group.output, y, weight))
    like = blocks[0][0]
    columns = like.shape[-1] if like.ndim > 2 else 1
    shifts = columns if columns <= _MOST_SHIFTS else 0

    def losses(point: Tensor, by_row: bool) -> Iterator[Tensor]:
        for output, y, weight in blocks:
            group = Group([output * (point[0] / 10).exp() + (point[1:] if shifts else 0)])
            if by_row or weight is not None:
                yield -weighed(likelihood.log_densities(group, y).sum(0), weight)
            else:
                yield likelihood.total_nlls(group, y)

    start = like.new_zeros(1 + shifts)
    point, settled = settle(lambda point: torch.cat(list(losses(point, False))).sum(), start)
    point = point.where(settled, 0)
    gains = torch.cat(list(losses(start, True))) - torch.cat(list(losses(point, True)))
    assert problem.held_out is not None
    error = gains.std() / math.sqrt(problem.held_out.size)
    if not gains.mean() > _STANDARD_ERRORS * error:
        return likelihood
    return replace(likelihood, gain=math.exp(point[0] / 10), shifts=tuple(point[1:].tolist()))


def _calibrated(problem: Problem, ensemble: Ensemble, may_doubt: bool = True) -> Likelihood:
    """The likelihood under which these draws predict the held-out rows best."""
    likelihood = problem.likelihood
    if isinstance(likelihood, Classifier):
        return _sharpened(problem, ensemble, likelihood, may_doubt)
    return (
        _adjusted(problem, ensemble, likelihood) if isinstance(likelihood, Custom) else likelihood
    )


def _held_out_noise(problem: Problem, ensemble: Ensemble) -> Tensor:
    """Each column's sigma: the error of the pooled mean, less what the draws' spread explains."""
    columns = ensemble.store.slots[NOISE].size
    squares, count = torch.zeros(columns, dtype=torch.float64), 0.0
    for groups, y, weight in _held_out(problem, ensemble):
        mean = torch.stack([group.output.sum(0) for group in groups]).sum(0) / ensemble.size
        errors = (mean - shaped(y, mean.shape[1:])).square()
        squares += weighed(errors, weight).reshape(-1, columns).sum(0).cpu()
        count += float(weighed(torch.ones_like(errors), weight).sum()) / columns
    sigma, nlls = sigma_of(problem, squares, count), torch.zeros(len(WIDE))
    for groups, y, weight in _held_out(problem, ensemble):
        output = torch.cat([group.output for group in groups])
        choices = (Group([output], (factor * sigma).to(output)) for factor in WIDE)
        pooled = (problem.likelihood.log_densities(each, y).logsumexp(0) for each in choices)
        nlls = nlls + torch.stack([_summed_nll(logs, weight) for logs in pooled])
    return sigma * best_factor(WIDE, nlls.tolist()).value


def _spread(problem: Problem, ensemble: Ensemble) -> Tensor:
    """The draws' variance in each column, as the median over the held-out rows."""
    columns = ensemble.store.slots[NOISE].size
    outputs = (torch.cat([g.output for g in groups]) for groups, *_ in _held_out(problem, ensemble))
    variances = [output.var(0, correction=0).reshape(-1, columns).cpu() for output in outputs]
    return torch.cat(variances).double().median(0).values


def calibrate(problem: Problem, fair: Ensemble, whole: Ensemble) -> Likelihood:
    """For all the draws, by the fair ones. An inferred noise is replaced in both."""
    if problem.noise.is_inferred:
        sigma = _held_out_noise(problem, fair)
        set_noise(fair.store, sigma.expand(len(fair.store.counts), fair.store.capacity, -1))
        if fair is not whole:  # later draws lie closer together, and explain less of the error
            lost = (_spread(problem, fair) - _spread(problem, whole)).clamp_min(0)
            sigma, store = (sigma.square() + lost).sqrt(), whole.store
            set_noise(store, sigma.expand(len(store.counts), store.capacity, -1))
    return _calibrated(problem, fair)


def _folded(problem: Problem, weights: dict[str, Tensor], found: Likelihood) -> dict[str, Tensor]:
    gain, shifts = found.calibration
    head, changed = last_layer(problem.model), {}
    own = {} if head is None else {id(p): kind for kind, p in head.named_parameters(recurse=False)}
    for sampled in problem.model.sampled:
        if id(sampled.value) in own:
            value = weights[sampled.name] * gain
            if own[id(sampled.value)] == "bias" and len(shifts) == value.numel():
                value += value.new_tensor(shifts)
            changed[sampled.name] = value
    return weights | changed


def absorbed(problem: Problem, networks: Ensemble, fair: Ensemble) -> DrawStore:
    """One network for each chain, whose last layer has taken in the calibration that its like in
    ``fair`` asks for. One that is frozen or tied cannot, which a comparison of losses shows."""
    old, few = networks.store, problem.sample.source.head(16)
    new = DrawStore(old.slots, len(old.counts), 1, old.dtype)
    for chain in range(len(old.counts)):
        weights = old.draw(chain, 0)
        like = fair.store.part([min(chain, len(fair.store.counts) - 1)], slice(None))
        found = _calibrated(problem, fair.of(like), may_doubt=False)
        trial = DrawStore(old.slots, 1, 1, old.dtype)
        trial.append(0, list(_folded(problem, weights, found).values()))
        wanted = metrics.draw_nlls(networks.of(old.part([chain], slice(None))), found, few)
        got = metrics.draw_nlls(networks.of(trial), problem.likelihood, few)
        is_alike = torch.allclose(got, wanted, rtol=1e-3, atol=1e-6)
        new.append(chain, list((trial.draw(0, 0) if is_alike else weights).values()))
    return new
