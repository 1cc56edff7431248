"""Finds the cutoff that leaves a given number of weights, by counting: no sort, and no copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from softleap.kernels import launch, rules
from softleap.kernels.stochastic import LATENT_TOLERANCE
from softleap.mcmc.hyperparameters import Array
from softleap.optim.row_sums import real_size, row_sums

_RESERVED_SHARE = 0.1  # of the kept weights, dealt out to the layers by size
_LOG_RANGE = 80.0  # cutoffs stay inside float32's normal numbers
_FIRST_GUESS = 1e-7
_RESOLUTION = 1e-7  # scores closer than this, relatively, are ties
_MOST_PASSES = 200


class Layer(NamedTuple):
    """A tensor that is being pruned, in the order of the ``PRUNE`` rule's operands."""

    weight: Tensor
    grad_rms: Tensor
    latent: Tensor


class Trial(NamedTuple):
    cutoff: float
    counts: Array  # weights kept in each layer


def weights_kept(total: int, sparsity: float) -> int:
    return total - math.ceil(sparsity * total - 1e-9)


def ramped(sparsity: float, step: int, ramp: Sequence[int]) -> float:
    """The logarithm of the density falls on a parabola: the last halvings get the most time."""
    start, end = ramp
    if step >= end:
        return sparsity
    return (
        1 - math.pow(1 - sparsity, 1 - ((end - step) / (end - start)) ** 2) if step > start else 0.0
    )


def _search(
    count: Callable[[float], Array], total: int, least: float, most: float, guess: float
) -> tuple[Trial, Trial]:
    """A trial that keeps from ``least`` to ``most`` weights, twice. If ties leave none, the
    nearest that keeps more and the nearest that keeps fewer."""

    def log_odds(kept: float) -> float:  # close to a line in log(cutoff), of slope near -1
        return math.log((kept + 0.5) / (total - kept + 0.5))

    wanted = log_odds((least + most) / 2)
    ends: dict[bool, tuple[float, float, Trial]] = {}
    place = math.log(guess)
    for _ in range(_MOST_PASSES):
        trial = Trial(math.exp(place), count(math.exp(place)))
        kept = float(trial.counts.sum())
        if least <= kept <= most:
            return trial, trial
        excess = log_odds(kept) - wanted
        before = ends.get(kept > most)
        ends[kept > most] = place, excess, trial
        if len(ends) == 1:
            if math.copysign(1, excess) * place >= _LOG_RANGE:
                return trial, trial
            stride = excess
            if before is not None:  # along the secant, but at most four times the last stride
                stride = (place - before[0]) / max((before[1] - excess) / excess, 0.25)
            place = min(max(place + stride, -_LOG_RANGE), _LOG_RANGE)
            continue
        (low, above, _), (high, below, _) = ends[True], ends[False]
        if high - low < _RESOLUTION:
            break
        place = low + (high - low) * min(max(above / (above - below), 0.1), 0.9)
    return ends[True][2], ends[False][2]


def find_cutoffs(
    layers: Sequence[Layer],
    sparsity: float,
    last: Sequence[float],
    slack: float,
    backend: str,
    costs: Sequence[float] | None = None,
) -> list[float]:
    """One cutoff for all layers, but a lower one for any that it would starve.

    At least ``sparsity`` of the weights are cut, if that leaves one in each layer. ``slack`` is
    the share by which the search may overshoot, in return for fewer passes. A weight with a
    cost of 9 counts as nine, and needs nine times the score.
    """
    prices = np.ones(len(layers)) if costs is None else np.array(costs, dtype=np.float64)
    sizes = np.array([real_size(layer.weight) for layer in layers]) * prices
    total = int(sizes.sum())
    budget = float(weights_kept(total, sparsity))
    cutoffs = np.zeros(len(layers))
    if budget == total:
        return [0.0] * len(layers)
    spare = _RESERVED_SHARE * max(budget - prices.sum(), 0)
    reserved = prices * (1 + np.floor(spare * (sizes / prices) / total))
    margin = slack * min(budget, total - budget)

    def search(chosen: list[int], least: float, most: float, guess: float) -> tuple[Trial, Trial]:
        rows = [(layers[i].latent, layers[i].grad_rms) for i in chosen]

        def count(cutoff: float) -> Array:
            own = prices[chosen]
            return row_sums(rules.COUNT_KEPT, rows, cutoff * own[:, None], backend)[:, 0] * own

        size = int(sizes[chosen].sum())
        # Layers that are mostly exact zeros can leave the others more places than they have.
        least, most = (min(max(bound, 0), size) for bound in (least, most))
        return _search(count, size, least, most, guess or _FIRST_GUESS)

    free, guess = list(range(len(layers))), float(max(last / prices))
    while free:
        _, (guess, counts) = search(free, budget - margin, budget, guess)
        cutoffs[free] = guess
        starved = [i for i, count in zip(free, counts, strict=True) if count < reserved[i]]
        if not starved:
            break
        for i in starved:
            own, _ = search(
                [i], reserved[i], reserved[i] * (1 + slack), last[i] / prices[i] or guess
            )
            cutoffs[i] = own.cutoff
            budget -= own.counts[0]
            free.remove(i)
    return [float(cutoff) for cutoff in cutoffs * prices]


def move_cutoffs(
    layers: Sequence[Layer], cutoffs: Sequence[float], last: Sequence[float], backend: str
) -> None:
    """Rewrites the weights from their latents, under new cutoffs."""
    tolerances = [LATENT_TOLERANCE[layer.weight.dtype] for layer in layers]
    settings = np.array(list(zip(cutoffs, last, tolerances, strict=True)), dtype=np.float64)
    columns = [list(column) for column in zip(*layers, strict=True)]
    launch(rules.PRUNE, columns, settings, backend=backend)
