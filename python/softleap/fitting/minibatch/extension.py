"""The plan for continuing a finished run with more epochs or draws."""

from __future__ import annotations

import math
from dataclasses import replace

from softleap.fitting.minibatch.plan import FIRST_SPARSE_DRAW, Plan
from softleap.fitting.run import CannotContinueError


def extended(plan: Plan, epochs: int | None, draws: int | None) -> tuple[Plan, slice]:
    """The longer plan, and which of the present draws it keeps.

    More draws are added to those there are, at the same spacing unless epochs are given too. More
    epochs alone spread the same number over the longer run: a chain keeps its share of the earlier
    ones, and a run that anneals warms up again and replaces them.
    """
    epochs, draws = max(epochs or 0, plan.epochs), max(draws or 0, plan.draws)
    if (epochs, draws) == (plan.epochs, plan.draws):
        return plan, slice(None)
    batches = plan.steps // plan.epochs
    spacing = (plan.steps - plan.warmup) / (plan.draws - plan.kept_draws)
    if epochs == plan.epochs:
        epochs += math.ceil((draws - plan.draws) * spacing / batches)
    added, kept, warmup = (epochs - plan.epochs) * batches, plan.draws, plan.steps
    cooling = plan.cooling_span
    if draws == plan.draws and plan.anneals_to_the_end:
        warmup, cooling = (
            plan.steps + int(FIRST_SPARSE_DRAW * added),
            (plan.steps, epochs * batches),
        )
        kept = 0
    elif draws == plan.draws:
        kept = int(draws * draws * spacing / (draws * spacing + added))
    kept = min(max(kept, draws - (epochs * batches - warmup)), draws - 1)
    if kept > plan.draws:
        raise CannotContinueError(
            f"{added} more steps are too few for {draws - plan.draws} more draws"
        )
    stride = plan.draws // max(kept, 1)
    longer = replace(
        plan,
        epochs=epochs,
        draws=draws,
        steps=epochs * batches,
        warmup=warmup,
        kept_draws=kept,
        cooling=list(cooling),
    )
    return longer, slice(plan.draws - kept * stride + stride - 1, plan.draws, stride)
