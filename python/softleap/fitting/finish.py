"""Everything that a posterior needs from the data, worked out from a sampler's report."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial

import torch
from torch import Tensor

from softleap.data.sources import Source
from softleap.fitting import calibration, checks
from softleap.fitting.problem import Problem
from softleap.fitting.run import Report
from softleap.fitting.scoring import Predictor, Weights, refit_noise
from softleap.fitting.weights import resampled
from softleap.model.likelihoods.base import Evaluation, Likelihood
from softleap.model.outputs import leaves_of
from softleap.posterior import diagnostics, estimates, leave_one_out, metrics
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.record import Monitors, Record
from softleap.posterior.storage import Contents
from softleap.posterior.store import DrawStore

_MONITORED = 24
_FEWEST_JUDGED = 100  # on fewer of the rows that the fit held out, a warning would often be chance
_SCORED_ROWS = 1024
# Draws per chain that are scored: as many as this many multiply-adds allow, within limits.
_SCORING_COST, _MIN_SCORED, _MAX_SCORED = 1e9, 4, 50


@dataclass(frozen=True)
class History:
    """What the driver knows of a run."""

    seed: int = 0
    ending: str | None = None  # how far it had come, if it is unfinished
    interrupted: bool = False
    curve: dict[str, list[float]] = field(default_factory=dict)


def _one_per_chain(like: DrawStore, weights: Iterable[Weights]) -> DrawStore:
    chosen = list(weights)
    store = DrawStore({name: like.slots[name] for name in chosen[0]}, len(chosen), 1, like.dtype)
    for chain, values in enumerate(chosen):
        store.append(chain, list(values.values()))
    return store


def _pruned(
    problem: Problem,
    predictor: Predictor,
    ensemble: Ensemble,
    sample: Source,
    nlls: Tensor,
    every: int,
    sparsity: float | None,
) -> DrawStore:
    """Each chain's masked mean, or its best draw if the mean fits worse than draws do."""
    store, chains = ensemble.store, len(nlls)
    sampled, costs = list(problem.slots), problem.model.costs
    means = [
        estimates.masked_mean(store, sampled, chain, sparsity, costs, problem.rescaling)
        for chain in range(chains)
    ]
    masked = _one_per_chain(store, means)
    masked.attach(predictor.statistics(1, chains, lambda chain, _: means[chain]))
    masked_nlls = metrics.draw_nlls(ensemble.of(masked), problem.likelihood, sample)[:, 0]

    def scored(chain: int, place: int) -> Weights:
        return store.draw(chain, (store.capacity - 1) % every + place * every)

    def has_the_means_zeros(chain: int, place: int) -> bool:
        return all(
            torch.equal(v == 0, means[chain][n] == 0)
            for n, v in scored(chain, place).items()
            if n in sampled
        )

    def choose(chain: int) -> Weights:
        if masked_nlls[chain] > nlls[chain].mean():
            places = nlls[chain].argsort().tolist()
            if problem.rescaling.gates:  # first, those with just the features that most draws have
                places.sort(key=lambda place: not has_the_means_zeros(chain, place))
            for place in places:
                draw = scored(chain, place)
                thresholded = {name: draw[name] for name in sampled if store.slots[name].sparse}
                if nlls[chain, place] < masked_nlls[chain] and estimates.is_usable(
                    thresholded, sparsity, costs
                ):
                    return draw
        return masked.draw(chain, 0)

    return _one_per_chain(store, map(choose, range(chains)))


def _fair(predictor: Predictor, ensemble: Ensemble, report: Report) -> Ensemble:
    """The draws that have not been trained on the held-out rows."""
    if report.earlier is not None:
        return predictor.ensemble(report.earlier.rectangle()[0])
    store = ensemble.store
    if (report.fair_draws or math.inf) >= store.capacity:
        return ensemble
    return ensemble.of(store.part(list(range(len(store.counts))), slice(report.fair_draws)))


def _describe_calibration(likelihood: Likelihood) -> dict[str, float | int | str]:
    gain, doubt = likelihood.calibration[0], getattr(likelihood, "doubt", 0)
    found: dict[str, float | int | str] = {} if gain == 1 else {"calibration factor": gain}
    return found | ({"random labels": doubt} if doubt else {})


def monitored(problem: Problem, ensemble: Ensemble) -> Tensor:
    """One prediction for each of a few examples: its label's log-probability, or an output."""
    source, rows, parts = problem.sample.source.head(_MONITORED), 0, []
    for groups, y in metrics.labelled(ensemble, problem.likelihood, source):
        for_block = []
        for group in groups:
            values = problem.likelihood.monitored(group, y)
            values = values.reshape(len(values), len(y), -1)
            row = torch.arange(len(y), device=values.device)
            for_block.append(values[:, row, (row + rows) % values.shape[2]].cpu())
        parts.append(torch.cat(for_block))
        rows += len(y)
    return torch.cat(parts, 1).reshape(len(ensemble.store.counts), ensemble.store.capacity, rows)


def _failed_checks(
    problem: Problem,
    ensemble: Ensemble,
    report: Report,
    found: Evaluation,
    source: Source,
    evaluate: Callable[[Source], Evaluation],
) -> Iterator[str]:
    """``found`` is what ``evaluate`` gives for ``source``: held-out rows, or else training rows."""
    is_held_out = problem.held_out is not None and source is problem.held_out.source
    is_minibatch = report.method == "minibatch"
    # The exact sampler's own failures show in R-hat.
    if (is_held_out or is_minibatch) and (aimed := resampled(source, problem.data.intake)):
        found = found if aimed[0] is source else evaluate(aimed[0])
        constant = metrics.constant_nll(ensemble, problem.likelihood, aimed[0])
        rows = "the held-out examples" if is_held_out else "its training data"
        yield from checks.against_a_constant(found.metrics["nll"], constant, rows, report.method)
        if is_held_out:
            yield from checks.calibration(found, round(aimed[1]), not problem.noise.is_inferred)
    if is_minibatch and "nll" in report.traces:
        yield from checks.descent(report.traces["nll"], report.pace)


@contextmanager
def _optional(what: str, notes: list[str]) -> Iterator[None]:
    """The draws are never lost to a failure that comes after them."""
    try:
        yield
    except Exception as error:
        notes.append(f"The draws are whole, but {what} failed: {error!r}")


@torch.no_grad()
def _is_random(problem: Problem, ensemble: Ensemble) -> bool:
    model = problem.model
    first, again = (
        [leaf.clone() for leaf in leaves_of(model.call(ensemble.model, model.probe))]
        for _ in range(2)
    )
    return not all(map(torch.equal, first, again))


@torch.no_grad()
def finish(problem: Problem, report: Report, history: History) -> Contents:
    """The sampler can go on afterwards."""
    store, kept = report.draws.rectangle()
    chains, length, notes = len(kept), store.capacity, list(report.warnings)
    model, likelihood, predictor = problem.model, problem.likelihood, Predictor(problem)

    def mean(chain: int, _: int) -> Weights:
        return {name: estimates.moments(store, name, chain).mean for name in problem.user_priors}

    mean_statistics = predictor.statistics(1, chains, mean)
    ensemble = predictor.ensemble(store)
    sample = problem.sample.source.head(_SCORED_ROWS)
    affordable = _SCORING_COST / (model.row_cost * len(sample))
    every = math.ceil(length / min(max(affordable, _MIN_SCORED), _MAX_SCORED))

    nlls, predictions = torch.zeros(chains, 1), torch.zeros(chains, length, 1)
    found, validation = Evaluation({}, torch.empty(0, 3)), {}
    has_zeros = any(slot.sparse for slot in store.slots.values())
    pruned = store.part(list(range(chains)), slice(length - 1, length)) if has_zeros else None
    with _optional("scoring them", notes):
        fair = _fair(predictor, ensemble, report)
        calibrates = report.is_tuned and problem.held_out is not None
        if calibrates:
            likelihood = calibration.calibrate(problem, fair, ensemble)
        elif report.refits_noise:
            refit_noise(problem, ensemble)
        predictions = monitored(problem, ensemble)
        aimed, _ = resampled(sample, problem.data.intake) or (sample, 0)
        nlls = metrics.draw_nlls(ensemble, problem.likelihood, aimed, every)
        if has_zeros:
            pruned = _pruned(problem, predictor, ensemble, aimed, nlls, every, report.sparsity)
        if pruned and calibrates and problem.noise.scale is None:
            like = pruned
            if fair is not ensemble:
                own = metrics.draw_nlls(fair, problem.likelihood, aimed, every)
                like = _pruned(problem, predictor, fair, aimed, own, every, report.sparsity)
            pruned = calibration.absorbed(problem, ensemble.of(pruned), ensemble.of(like))
        scored, evaluate = sample, partial(metrics.evaluate, ensemble, likelihood, every=every)
        judged = found = evaluate(sample)
        if problem.held_out is not None:
            held_out = metrics.evaluate(fair, likelihood, problem.held_out.source)
            validation = held_out.metrics
            # Rows without the training rows' weights stand for another population.
            is_alike = (sample.weights is None) == (problem.held_out.source.weights is None)
            if is_alike and (not problem.chose_held_out or problem.held_out.size >= _FEWEST_JUDGED):
                scored, judged = problem.held_out.source, held_out
                evaluate = partial(metrics.evaluate, fair, likelihood)
        notes += _failed_checks(problem, ensemble, report, judged, scored, evaluate)

    left_out: dict[str, float] = {}
    is_posterior = report.method == "exact" and report.temperature == 1
    is_weighted = sample.weights is not None or problem.data.intake.class_weight is not None
    if is_posterior and not is_weighted and not diagnostics.plainly_mixed(predictions):
        with _optional("leaving examples out", notes):
            left_out = leave_one_out.coverage(ensemble, likelihood, sample)

    used = model.footprint.last_use
    unread = [name for name, p in model.module.named_parameters() if id(p) not in used]
    record = Record(
        method=report.method,
        temperature=float(report.temperature),
        sparsity=report.sparsity,
        interrupted=history.interrupted,
        seed=history.seed,
        examples=problem.data.size if report.fair_draws is None else problem.examples,
        best_chain=int(nlls.mean(1).argmin()),
        priors={name: prior.to_plain() for name, prior in problem.user_priors.items()},
        input_shapes=[list(x.shape[1:]) for x in model.probe],
        input_types=[str(x.dtype).removeprefix("torch.") for x in model.probe],
        acceptance=report.acceptance and [float(report.acceptance[chain]) for chain in kept],
        divergences=report.divergences and [int(report.divergences[chain]) for chain in kept],
        settings=report.settings | _describe_calibration(likelihood),
        warnings=notes,
        schema=asdict(model.call.schema),
        output=model.call.output,
        takes_one_row=ensemble.interface.takes_one_row,
        is_random=_is_random(problem, ensemble),
        # TorchScript hides its operations, so that nothing seems to be read.
        unread=unread if any(id(weight) in used for weight in model.weights) else [],
        features=problem.rescaling.gates.features if problem.rescaling.gates else None,
        counts_work=any(s.cost != 1 for s in model.sampled),
        ending=history.ending,
        leave_one_out=left_out,
        held_out=0 if problem.held_out is None else problem.held_out.size,
        validation=validation,
        is_tuned=report.is_tuned,
    )
    traces = {name: torch.as_tensor(trace).cpu()[kept] for name, trace in report.traces.items()}
    curve = {k: torch.tensor(line, dtype=torch.float64) for k, line in history.curve.items()}
    monitors = Monitors(traces, predictions, found.reliability, curve)
    return Contents(ensemble, likelihood, record, monitors, mean_statistics, pruned)


@torch.no_grad()
def rehearse(problem: Problem, store: DrawStore) -> None:
    """Tries, on a few rows and before any work, what a posterior cannot do without."""
    ensemble = Predictor(problem, problem.model.plain).ensemble(store, statistics=False)
    sources = [data.source for data in (problem.sample, problem.held_out) if data is not None]
    for source in sources:
        for block in ensemble.blocks(source.head(2)):
            next(ensemble.groups(block))
