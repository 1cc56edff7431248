"""The warm-up's schedule, and the adaptation of the step size and the trajectory's length."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from statistics import geometric_mean

_SHORTEST_WINDOW = 6
_LOG_STEP_RANGE = math.log(1e-12), math.log(1e4)
FIRST_LEAPFROG_STEPS = 8.0
_FEWEST_STEPS = 2.0
_MOST_COASTING_STEPS = 128.0
_GROWTH_PER_WINDOW = 4.0


@cache
def _window_ends(warmup: int) -> list[int]:
    ends, end = [warmup], warmup - warmup // 5
    while warmup > end >= _SHORTEST_WINDOW:
        ends.append(end)
        end //= 2
    return ends[::-1]


def longest_window(warmup: int) -> int:
    """Of those that end with a new mass."""
    ends = _window_ends(warmup)[:-1]
    return len(window(ends[-1] - 1, warmup)) if ends else 0


@lru_cache(maxsize=1)
def window(transition: int, warmup: int) -> range:
    """The window that holds a transition of the warm-up.

    Windows double, and each ends with a new mass. The last fifth tunes the rest for the final one.
    """
    ends = _window_ends(warmup)
    start = max((end for end in ends if end <= transition), default=0)
    return range(start, min(end for end in ends if end > transition))


@dataclass
class Tuning:
    """What one chain has learned on the host, as plain values."""

    step_size: float
    log_anchor: float = 0.0
    log_average: float = 0.0
    shortfall: float = 0.0  # of the acceptance, averaged
    gain: float = 0.0
    widest_variance: float = 0.0

    def adapt_step_size(
        self, shortfall: float, count: int, length: int, last: bool = False
    ) -> None:
        """Dual averaging (Hoffman and Gelman, 2014): update ``count`` of a window's ``length``."""
        if count == 1:
            # Until the step size has settled, it must cross orders of magnitude. Later such swings
            # would bias the average, and leave the acceptance well above its target.
            settled = length >= (16 if last else 40) and abs(self.shortfall) < 0.08
            self.gain = 20.0 if not settled else 3.0 if last else 5.0
            self.log_anchor, self.shortfall = math.log(self.step_size), 0.0
        self.shortfall += (shortfall - self.shortfall) / (count + 10)
        lowest, highest = _LOG_STEP_RANGE
        log_step = self.log_anchor - math.sqrt(count) * self.gain * self.shortfall
        log_step = min(max(log_step, lowest), highest)
        self.log_average += (log_step - self.log_average) * count**-0.75
        self.step_size = math.exp(self.log_average if count == length else log_step)

    def scale_step_size(self, factor: float) -> None:
        self.step_size *= factor
        self.log_anchor += math.log(factor)
        self.log_average += math.log(factor)

    def adapt_width(self, squared_deviation: float, count: int) -> None:
        if count == 1:
            self.widest_variance = 0.0
        elif math.isfinite(squared_deviation):
            self.widest_variance += (squared_deviation - self.widest_variance) / (count - 1)


def adapted_leapfrog_steps(
    variances: Sequence[float],
    crossings: Sequence[float],
    step_sizes: Sequence[float],
    previous: float,
) -> float:
    """The mean number of steps in a quarter of the widest direction's period.

    That makes successive draws uncorrelated along it. Under a spike-and-slab prior, latents must
    also coast through the dead zone, which no draw shows. Batched chains share the number.
    """
    wanted = [
        max(math.pi / 2 * math.sqrt(variance) / step, min(crossing / step, _MOST_COASTING_STEPS))
        for variance, crossing, step in zip(variances, crossings, step_sizes, strict=True)
        if variance + crossing > 0 and step > 0
    ]
    steps = geometric_mean(wanted) if wanted else previous
    return min(max(steps, _FEWEST_STEPS), _GROWTH_PER_WINDOW * previous)
