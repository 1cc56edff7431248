"""How the step size follows the noise and the priors' scales.

A trajectory holds them fixed, so its step may depend on them. The stiffest direction narrows as the
noise falls, and in a network as any layer's scale grows. Both wander long after warm-up, and a step
that ignored them would diverge whenever they went the wrong way.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from softleap.fitting.problem import Problem
from softleap.mcmc.hyperparameters import Array
from softleap.mcmc.transition import Chains

_MEMORY = 50  # transitions, over which warm-up averages a scale
_SHARPNESS = 4  # of the soft maximum over the layers


class Pace:
    def __init__(self, problem: Problem, chains: Chains, sigma: Array) -> None:
        matrices = [row for row, weight in enumerate(problem.model.weights) if weight.ndim > 1]
        inferred = [row for row in matrices if chains.hyper.infers_scale[row, 0]]
        self._chains, self._rows = chains, inferred if len(matrices) > 1 else []
        self._follows = bool(self._rows) or problem.noise.is_inferred
        self._usual = np.log(chains.hyper.scale[self._rows])
        self._variance = np.zeros_like(self._usual)
        self._last = sigma.min(1)

    def follow(self, sigma: Array) -> None:
        """Call it after each transition's Gibbs steps."""
        if not self._follows:
            return
        chains, pace = self._chains, sigma.min(1)
        if self._rows:
            logs = np.log(chains.hyper.scale[self._rows])
            done, warmup = chains.transitions, chains.settings.warmup
            if done < 0.8 * warmup:  # while the mass adapts
                self._usual += (logs - self._usual) / min(done, _MEMORY)
            if done < warmup:
                self._variance += ((logs - self._usual) ** 2 - self._variance) / min(done, _MEMORY)
            pace *= np.exp(_SHARPNESS * (logs - self._usual)).mean(0) ** (-1 / _SHARPNESS)
            if done >= warmup:  # where scales wander, so does what they do not show: leave room
                pace *= np.exp(-np.sqrt(self._variance.mean(1).max()))
        chains.scale_step_sizes(pace / self._last)
        self._last = pace

    def to_plain(self) -> dict[str, Any]:
        scales = np.stack([self._usual, self._variance])
        return {"scales": scales.tolist(), "last": self._last.tolist()}

    def restore(self, plain: dict[str, Any]) -> None:
        self._usual, self._variance = np.reshape(plain["scales"], (2, *self._usual.shape))
        self._last = np.array(plain["last"])
