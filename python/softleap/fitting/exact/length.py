"""Whether a very cheap network needs the very long trajectories that it is allowed.

Its widest direction always asks for them, but its predictions may not depend on that direction. If
early in warm-up they already forget each transition, trajectories stay short. They grow again if
the diagnostics later fail.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from softleap.fitting.problem import Problem
from softleap.mcmc.transition import Chains
from softleap.model.outputs import leaves_of

_ROWS = 24
_FEWEST_WATCHED = 20
_MOST_CORRELATION = 0.5  # of any prediction with the one before
_SHORT_STEPS = 100.0


class Length:
    def __init__(self, problem: Problem, chains: Chains, may_shorten: bool) -> None:
        self._problem, self._chains, warmup = problem, chains, chains.settings.warmup
        self._watched = range(warmup // 10, warmup // 5)
        if not may_shorten or len(self._watched) < _FEWEST_WATCHED:
            self._watched = range(0)
        self._seen: list[list[list[float]]] = []
        self._long_steps: float | None = None

    def observe(self) -> None:
        """Call it after each transition."""
        chains = self._chains
        if chains.transitions not in self._watched:
            return
        self._seen.append(self._predictions())
        if chains.transitions != self._watched[-1]:
            return
        values, self._seen = np.array(self._seen), []
        jumps = np.square(np.diff(values, axis=0)).mean((0, 1))
        forgets = jumps >= 2 * (1 - _MOST_CORRELATION) * values.var((0, 1))
        if forgets.all() and chains.mean_steps > _SHORT_STEPS:
            self._long_steps = chains.most_steps
            chains.most_steps = chains.mean_steps = _SHORT_STEPS

    def lengthen(self) -> None:
        if self._long_steps is not None:
            self._chains.mean_steps, self._long_steps = self._long_steps, None

    def to_plain(self) -> dict[str, Any]:
        return {"seen": list(self._seen), "long": self._long_steps}

    def restore(self, plain: dict[str, Any]) -> None:
        self._seen, self._long_steps = list(plain["seen"]), plain["long"]
        if self._long_steps is not None:
            self._chains.most_steps = _SHORT_STEPS

    @torch.no_grad()
    def _predictions(self) -> list[list[float]]:
        model, inputs = self._problem.model, self._problem.sample.first(_ROWS).inputs
        by_chain = zip(*(block.weight for block in self._chains.blocks), strict=True)
        outputs = (leaves_of(model.at([w.to(model.dtype) for w in ws], inputs)) for ws in by_chain)
        return [output[0].reshape(len(inputs[0]), -1)[:, 0].tolist() for output in outputs]
