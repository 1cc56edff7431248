"""The factor on a prediction's logits, or on its noise, that held-out rows ask for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Rows with no error among them would ask for an unbounded factor, so its log has a normal prior.
_PRIOR_DEVIATION = 0.4
WIDE = tuple(math.exp(0.2 * step) for step in range(-12, 8))
NEAR = (math.exp(-0.2), 1.0, math.exp(0.2))

DOUBTS = (0.0, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6)
_DOUBT_COST = 2.0  # in nats: what a second number must gain to be more than chance


class Factor(NamedTuple):
    value: float
    nll: float  # with it, summed over the rows

    @property
    def cost(self) -> float:
        return self.nll + (math.log(self.value) / _PRIOR_DEVIATION) ** 2 / 2


def best_factor(factors: Sequence[float], nlls: Sequence[float]) -> Factor:
    """From the summed NLL at each of some rising factors, by a parabola through the best three.
    It may lie outside them, by a factor of e at most."""
    logs = np.log(factors)
    costs = np.asarray(nlls) + (logs / _PRIOR_DEVIATION) ** 2 / 2
    middle = min(max(int(np.nan_to_num(costs, nan=np.inf).argmin()), 1), len(costs) - 2)
    before, at, after = costs[middle - 1 : middle + 2].tolist()
    if not math.isfinite(before + at + after):
        return Factor(1.0, math.inf)
    gap = float(logs[middle + 1] - logs[middle])
    slope = (after - before) / (2 * gap)
    bend = max((after - 2 * at + before) / gap**2, abs(slope), _PRIOR_DEVIATION**-2)
    log = float(logs[middle]) - slope / bend
    return Factor(math.exp(log), at - slope**2 / (2 * bend) - (log / _PRIOR_DEVIATION) ** 2 / 2)


def doubted(logs: Tensor, classes: int) -> Tensor:
    """Log-probabilities if each of ``DOUBTS``, in front, were the share of labels that are random.
    No factor on the logits can express that: it would blunt the clear cases too little."""
    doubts = logs.new_tensor(DOUBTS).reshape(-1, *[1] * logs.ndim)
    return torch.logaddexp(logs + (-doubts).log1p(), (doubts / classes).log())


def best_pair(nlls: Tensor) -> tuple[float, float]:
    """The factor and the doubt, from the summed NLL as ``(DOUBTS, WIDE)``."""
    pairs = zip((best_factor(WIDE, row) for row in nlls.tolist()), DOUBTS, strict=False)
    factor, doubt = min(pairs, key=lambda pair: pair[0].cost + _DOUBT_COST * (pair[1] > 0))
    return factor.value, doubt
