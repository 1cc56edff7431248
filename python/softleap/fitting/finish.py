"""Everything that a posterior needs from the training data, worked out once after sampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from softleap._support.torch_private import tree_leaves
from softleap.data import sources
from softleap.fitting.problem import Problem
from softleap.fitting.run import Run
from softleap.model import batchnorm, models
from softleap.model.likelihoods import Categorical, Custom, Gaussian
from softleap.posterior import estimates, metrics
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.record import Monitors, Record
from softleap.posterior.storage import Contents
from softleap.posterior.store import NOISE, DrawStore, Slot

Weights = Mapping[str, Tensor]

_MONITORED = 24
_SCORED_ROWS = 1024
# Draws per chain that are scored: as many as this many multiply-adds allow, within limits.
_SCORING_COST, _MIN_SCORED, _MAX_SCORED = 1e9, 4, 50


def _statistics(
    problem: Problem, draws: int, chains: int, weights: Callable[[int, int], Weights]
) -> DrawStore:
    """BatchNorm statistics for ``weights(chain, draw)``, from the fixed sample of the data."""
    live = batchnorm.statistics(problem.batch_norms)
    slots = {name: Slot(tuple(value.shape)) for name, value in live.items()}
    store = DrawStore(slots, chains, draws, problem.dtype)
    inputs = problem.user_inputs
    parts = sources.slices(len(inputs[0]), problem.chunk_rows)
    chunks = [tuple(x[part] for x in inputs) for part in parts]
    for chain in range(chains if live else 0):
        for draw in range(draws):
            models.assign(
                problem.model, {k: v for k, v in weights(chain, draw).items() if k != NOISE}
            )
            batchnorm.recalibrate(problem.model, problem.batch_norms, chunks)
            store.append(chain, list(live.values()))
    return store


def _one_per_chain(like: DrawStore, weights: Iterable[Weights]) -> DrawStore:
    chosen = list(weights)
    store = DrawStore({name: like.slots[name] for name in chosen[0]}, len(chosen), 1, like.dtype)
    for chain, values in enumerate(chosen):
        store.append(chain, list(values.values()))
    return store


def _pruned(
    problem: Problem,
    ensemble: Ensemble,
    sample: sources.Source,
    nlls: Tensor,
    every: int,
    sparsity: float | None,
) -> DrawStore:
    """Each chain's masked mean, or its best draw if the mean fits worse than draws do."""
    store, chains = ensemble.store, len(nlls)
    sampled = list(problem.slots)
    means = [
        estimates.masked_mean(store, sampled, chain, sparsity, problem.rescaling)
        for chain in range(chains)
    ]
    masked = _one_per_chain(store, means)
    masked.attach(_statistics(problem, 1, chains, lambda chain, _: means[chain]))
    masked_ensemble = Ensemble(problem.model, masked, ensemble.input_dims)
    masked_nlls = metrics.draw_nlls(masked_ensemble, problem.likelihood, sample)[:, 0]

    def choose(chain: int) -> Weights:
        if masked_nlls[chain] > nlls[chain].mean():
            for place in nlls[chain].argsort().tolist():
                draw = store.draw(chain, (store.capacity - 1) % every + place * every)
                thresholded = {name: draw[name] for name in sampled if store.slots[name].sparse}
                if nlls[chain, place] < masked_nlls[chain] and estimates.is_usable(
                    thresholded, sparsity
                ):
                    return draw
        return masked.draw(chain, 0)

    return _one_per_chain(store, map(choose, range(chains)))


def _monitored(problem: Problem, ensemble: Ensemble) -> Tensor:
    """One prediction for each of a few examples: its label's log-probability, or an output."""
    fields = tuple(field[:_MONITORED] for field in problem.subset_fields)
    likelihood, rows, parts = problem.likelihood, 0, []
    for block in ensemble.blocks(sources.Columns(fields)):
        for_block = []
        for group in ensemble.groups(block):
            output = next(leaf for leaf in tree_leaves(group.output) if isinstance(leaf, Tensor))
            if isinstance(likelihood, Categorical):
                labels = problem.subset[1][block.first_row : block.first_row + block.rows]
                output = metrics.label_log_probabilities(likelihood, output, labels)
            values = output.reshape(len(output), block.rows, -1)
            row = torch.arange(block.rows, device=values.device)
            for_block.append(values[:, row, (row + rows) % values.shape[2]].cpu())
        parts.append(torch.cat(for_block))
        rows += block.rows
    return torch.cat(parts, 1).reshape(len(ensemble.store.counts), ensemble.store.capacity, rows)


def _is_no_better_than_a_constant(problem: Problem, scores: Mapping[str, float]) -> bool:
    targets = problem.subset_fields[-1][:_SCORED_ROWS].cpu()
    values = problem.likelihood.targets(targets, torch.float64)
    if isinstance(problem.likelihood, Gaussian):
        variance = values.reshape(-1, problem.likelihood.columns).var(0, correction=0).mean()
        return scores["rmse"] ** 2 > float(variance)
    shares = values.long().flatten().bincount() / values.numel()
    return scores["nll"] > float(torch.special.entr(shares).sum())


def finish(problem: Problem, run: Run, seed: int) -> Contents:
    store = run.draws
    kept = store.keep_rectangle()
    chains, length = len(kept), store.capacity
    model = problem.release_model()
    names = [s.name for s in problem.sampled]

    def mean(chain: int, _: int) -> Weights:
        return {name: estimates.moments(store, name, chain).mean for name in names}

    mean_statistics = _statistics(problem, 1, chains, mean)
    store.attach(_statistics(problem, length, chains, store.draw))
    inputs = problem.user_inputs
    ensemble = Ensemble(model, store, [x.ndim for x in inputs])

    sample = sources.Columns(tuple(field[:_SCORED_ROWS] for field in problem.subset_fields))
    affordable = _SCORING_COST / (problem.row_cost * len(sample))
    every = math.ceil(length / min(max(affordable, _MIN_SCORED), _MAX_SCORED))
    nlls = metrics.draw_nlls(ensemble, problem.likelihood, sample, every)
    has_zeros = any(slot.sparse for slot in store.slots.values())
    pruned = _pruned(problem, ensemble, sample, nlls, every, run.sparsity) if has_zeros else None
    reliability = torch.empty(0, 3)
    if not isinstance(problem.likelihood, Custom):
        evaluation = metrics.evaluate(ensemble, problem.likelihood, sample, every)
        reliability = evaluation.reliability
        # The exact sampler's failures show in R-hat; a short minibatch run has only this.
        if run.method == "minibatch" and _is_no_better_than_a_constant(problem, evaluation.metrics):
            problem.notes.append(
                "The posterior fits its training data no better than a constant would. Either the "
                "inputs say nothing about the targets, or the run needs more epochs or another lr."
            )

    record = Record(
        method=run.method,
        temperature=float(run.temperature),
        sparsity=run.sparsity,
        interrupted=run.interrupted,
        seed=seed,
        examples=problem.size,
        best_chain=int(nlls.mean(1).argmin()),
        priors={name: prior.to_plain() for name, prior in problem.user_priors.items()},
        input_shapes=[list(x.shape[1:]) for x in inputs],
        input_types=[str(x.dtype).removeprefix("torch.") for x in inputs],
        acceptance=run.acceptance and [float(run.acceptance[chain]) for chain in kept],
        divergences=run.divergences and [int(run.divergences[chain]) for chain in kept],
        settings=run.settings,
        warnings=[*problem.notes, *run.warnings],
    )
    traces = {name: torch.as_tensor(trace).cpu()[kept] for name, trace in run.traces.items()}
    if (units := problem.rescaling.units) is not None and "nll" in traces:
        values_per_column = problem.noise_count / problem.size
        traces["nll"] = traces["nll"] + values_per_column * float(units.scale.log().sum())
    monitors = Monitors(traces, _monitored(problem, ensemble), reliability)
    return Contents(ensemble, problem.likelihood, record, monitors, mean_statistics, pruned)
