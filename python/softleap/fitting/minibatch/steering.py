"""Turns a chain's dial, as it runs, by what the held-out rows say."""

from __future__ import annotations

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from softleap.fitting.minibatch.plan import BLOCK_STEPS, Plan
from softleap.fitting.minibatch.referee import Referee, Verdict
from softleap.fitting.minibatch.settings import SETTINGS
from softleap.mcmc.hyperparameters import Array
from softleap.model import models

_FEWEST_TURNS = 16  # however short the run
_JUDGED_SHARE, _FEWEST_ROWS = 1 / 8, 32  # of the rows trained on: judging adds 4% to the work


class Steering:
    """The noise of its steps makes a network overconfident too, but pooling the draws undoes that
    with no help from the dial. So it is a running average of the weights that is judged."""

    def __init__(self, referee: Referee, plan: Plan, weights: list[Tensor]) -> None:
        self._referee, self._plan, self._weights = referee, plan, weights
        self.average: list[Tensor] = []

    def verdict(self, start: int, end: int, seed: int, terms: Array) -> Verdict | None:
        """After the steps from ``start`` to ``end``, if one is due. ``terms`` are their mean."""
        plan = self._plan
        every = min(math.ceil(plan.steps / _FEWEST_TURNS), BLOCK_STEPS)
        if plan.has_all_rows(end) or end // every == start // every:
            return None
        rows = max(int(_JUDGED_SHARE * max(every, end - start) * plan.batch_size), _FEWEST_ROWS)
        with torch.no_grad(), ExitStack() as stack:
            if self._referee.reads_confidence:
                self.average = self.average or [weight.clone() for weight in self._weights]
                stack.enter_context(models.restoring(self._weights))
                for weight, average in zip(self._weights, self.average, strict=True):
                    weight.copy_(average.lerp_(weight, SETTINGS.averaging))
            verdict = self._referee.judge(rows, seed, terms)
        return verdict if np.isfinite(verdict.terms).all() else None
