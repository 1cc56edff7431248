"""The plan for continuing a finished run with more epochs or draws."""

from __future__ import annotations

import math
from dataclasses import replace

from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.minibatch.settings import SETTINGS
from softleap.fitting.run import CannotContinueError


def extended(plan: Plan, epochs: int | None, draws: int | None) -> Plan:
    """More draws are added to those there are, at the same spacing unless epochs are given too.
    More epochs alone ask for a better fit: the run warms up again, and replaces its draws."""
    epochs, draws = max(epochs or 0, plan.epochs), max(draws or 0, plan.draws)
    if (epochs, draws) == (plan.epochs, plan.draws):
        return plan
    batches = plan.steps // plan.epochs
    if epochs == plan.epochs:
        spacing = (plan.steps - plan.warmup) / (plan.draws - plan.kept_draws)
        epochs += math.ceil((draws - plan.draws) * spacing / batches)
    steps, kept, warmup, cooling = epochs * batches, plan.draws, plan.steps, plan.cooling_span
    if draws == plan.draws:
        share = (plan.warmup - cooling[0]) / (plan.steps - cooling[0])
        warmup += int(min(share, SETTINGS.first_draw) * (steps - plan.steps))
        kept = max(draws - (steps - warmup), 0)  # a step gives at most one draw
        cooling = plan.steps, steps if plan.anneals_to_the_end else warmup
    if steps - warmup < draws - kept:
        raise CannotContinueError(f"{steps - plan.steps} more steps are too few for {draws} draws")
    plan = replace(plan, epochs=epochs, draws=draws, steps=steps, warmup=warmup)
    return replace(plan, kept_draws=kept, cooling=list(cooling))
