"""Which fits tune themselves, and the rows that they hold out for it."""

from __future__ import annotations

from dataclasses import replace

from softleap.fitting.minibatch.settings import SETTINGS
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options
from softleap.priors import SpikeSlab


def is_tuned(problem: Problem, options: Options) -> bool:
    """Otherwise the fit samples the posterior that its priors and temperature state."""
    if options.sparsity is not None:
        return True
    model = problem.model
    has_spikes = any(isinstance(s.prior, SpikeSlab) for s in model.sampled)
    return not model.is_one_layer and not has_spikes and (options.temperature or 0) < 1


def held_count(rows: int) -> int:
    fewest, most = SETTINGS.held_rows
    count = min(max(int(SETTINGS.held_share * rows), min(fewest, rows // 4)), most)
    return count if count > 1 else 0  # BatchNorm cannot run on one


def holding_out(problem: Problem, options: Options) -> Problem:
    """The problem with some rows held out, if the fit needs them and the user gave none."""
    whole, count = problem.data, held_count(problem.data.size)
    if not (options.may_hold_out and count and is_tuned(problem, options)):
        return problem
    rest, held = whole.source.split(count / whole.size, options.seed)
    weights = whole.source.weights
    if weights is not None and not all(part.weights.any() for part in (rest, held)):  # type: ignore[union-attr]
        return problem
    gives_back = count > SETTINGS.cheap_share * whole.size and options.patience is None
    return replace(
        problem,
        data=whole.over(rest),
        held_out=whole.over(held),
        noise=replace(problem.noise, count=problem.noise.count * len(rest) / whole.size),
        chose_held_out=True,
        whole=whole if gives_back else None,
    )
