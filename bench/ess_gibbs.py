"""A compiled coordinate Gibbs sampler for a spike-and-slab regression with a Laplace slab."""

from __future__ import annotations

import math

import numba
import numpy as np

from bench.ess_problems import Array, Problem
from bench.ess_samplers import WARMUP, Sampler


@numba.njit(fastmath=True)
def _half(centre: float) -> float:
    """The mass of ``exp(centre * t - t**2 / 2)`` on the positive numbers."""
    if centre > 25:
        return 1e140 * centre
    if centre < -25:
        return -1 / centre
    return math.sqrt(math.pi / 2) * math.exp(centre**2 / 2) * math.erfc(-centre / math.sqrt(2))


@numba.njit(fastmath=True)
def _positive_normal(centre: float, rng: np.random.Generator) -> float:
    """By rejection, from an exponential where the centre is negative (Robert, 1995)."""
    rate, value, is_kept = (math.sqrt(centre**2 + 4) - centre) / 2, 0.0, False
    while not is_kept:
        if centre >= 0:
            value = centre + rng.normal(0.0, 1.0)
            is_kept = value > 0
        else:
            value = rng.exponential(1 / rate)
            is_kept = rng.random() < math.exp(-((value - centre - rate) ** 2) / 2)
    return value


@numba.njit(fastmath=True)
def _chain(
    precision: Array, shift: Array, odds: Array, scale: float, out: Array, rng: np.random.Generator
) -> None:
    """The forces are kept up to date, so a weight that stays at zero costs no pass over them."""
    weights, forces, spreads = np.zeros_like(shift), shift.copy(), np.diag(precision) ** -0.5
    for sweep in range(len(out)):
        for j in range(len(shift)):
            pull, spread = forces[j] + precision[j, j] * weights[j], spreads[j]
            up, down = (pull - 1 / scale) * spread, (-pull - 1 / scale) * spread
            above, below = _half(up), _half(down)
            spike = 2 * scale / (odds[j] * spread)
            pick, value = rng.random() * (above + below + spike), 0.0
            if pick < above:
                value = spread * _positive_normal(up, rng)
            elif pick < above + below:
                value = -spread * _positive_normal(down, rng)
            change = value - weights[j]
            if change:
                weights[j] = value
                for k in range(len(forces)):
                    forces[k] -= change * precision[j, k]
        out[sweep] = weights


def gibbs(problem: Problem) -> Sampler:
    def sample(seed: int, count: int = problem.draws) -> Array:
        x = np.c_[problem.x, np.ones(len(problem.x))] / problem.noise
        precision, shift = x.T @ x, x.T @ problem.y / problem.noise
        odds = np.full(problem.size, problem.inclusion / (1 - problem.inclusion))
        odds[-1] = 1e100  # the bias has no spike
        draws = np.empty((problem.chains, WARMUP + count, problem.size), np.float32)
        for out, rng in zip(draws, np.random.default_rng(seed).spawn(len(draws)), strict=True):
            _chain(precision, shift, odds, problem.scale, out, rng)
        return draws[:, WARMUP:]

    sample(0, 1)
    return sample
