"""Schedules that lower IHL-Adam's order as the cost falls.

The paper gives no thresholds, so these are softleap's own. Both read the lowest smoothed cost so
far. The order therefore only falls, and minibatch noise cannot make it chatter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, SupportsFloat, TypeAlias

_SETTLE = 10  # costs averaged into the starting level, before the order may move
_MEMORY = 20  # costs in the moving average

PlainSchedule: TypeAlias = float | tuple[Any, ...]

# What the schedules know of the cost, as a tuple that any checkpoint can hold:
#   seen      how many costs there have been
#   smoothed  their moving average
#   jitter    the mean distance of a cost from that average
#   start     the starting level
#   lowest    the least smoothed cost so far
#   progress  the largest fall from the start so far, as a share of the cost's size
CostTrack: TypeAlias = tuple[int, float, float, float, float, float]
UNSEEN: CostTrack = (0, 0.0, 0.0, 0.0, math.inf, 0.0)


def track_after(track: CostTrack, cost: float) -> CostTrack:
    if not math.isfinite(cost):
        return track
    seen, smoothed, jitter, start, lowest, progress = track
    seen += 1
    weight = 1 / min(seen, _MEMORY)
    smoothed += weight * (cost - smoothed)
    jitter += weight * (abs(cost - smoothed) - jitter)
    if seen <= _SETTLE:
        start = smoothed
    if seen >= _SETTLE and smoothed < lowest:
        lowest = smoothed
        # The jitter keeps noise around a cost of zero from looking like a whole fall.
        size = max(abs(start), abs(smoothed), 5 * jitter)
        if size > 0:
            progress = max(progress, min(1.0, (start - smoothed) / size))
    return seen, smoothed, jitter, start, lowest, progress


def _checked_order(name: str, value: SupportsFloat) -> float:
    order = float(value)
    if not 0 < order <= 1:
        raise ValueError(f"{name} must be in (0, 1], not {value!r}")
    return order


@dataclass(frozen=True)
class CostOrder:
    """From ``high`` at the cost's starting level to ``low`` once it has fallen by that level's
    own size, linearly. The cost's scale does not matter, and it may be negative."""

    high: float = 0.9
    low: float = 0.6

    def __post_init__(self) -> None:
        if _checked_order("low", self.low) > _checked_order("high", self.high):
            raise ValueError(f"low ({self.low}) must not exceed high ({self.high})")


@dataclass(frozen=True, init=False)
class StagedOrder:
    """``(threshold, order)`` stages. Each order holds until the smoothed cost falls below its
    threshold, and the last one holds from then on."""

    stages: tuple[tuple[float, float], ...]

    def __init__(self, stages: Iterable[tuple[float, float]]) -> None:
        checked = [(float(cost), _checked_order("an order", order)) for cost, order in stages]
        if not checked or any(math.isnan(cost) for cost, _ in checked):
            raise ValueError("StagedOrder needs (threshold, order) stages, with no NaN threshold")
        checked.sort(reverse=True)
        if any(a[0] == b[0] for a, b in pairwise(checked)):
            raise ValueError("two stages have the same threshold")
        object.__setattr__(self, "stages", tuple(checked))


def to_plain(alpha: Any) -> PlainSchedule:
    """Checks ``alpha``, and gives it in the form that groups keep."""
    match alpha:
        case None:
            return to_plain(CostOrder())
        case CostOrder(high, low):
            return ("CostOrder", float(high), float(low))
        case StagedOrder(stages):
            return ("StagedOrder", stages)
        case ("CostOrder", high, low):
            return to_plain(CostOrder(high, low))
        case ("StagedOrder", stages):
            return to_plain(StagedOrder(stages))
        case SupportsFloat():
            return _checked_order("alpha", alpha)
    raise TypeError(f"alpha must be a number, a CostOrder or a StagedOrder, not {alpha!r}")


def order_at(schedule: PlainSchedule, track: CostTrack) -> float:
    if not isinstance(schedule, tuple):
        return schedule
    _, _, _, _, lowest, progress = track
    if schedule[0] == "CostOrder":
        return float(schedule[1] + (schedule[2] - schedule[1]) * progress)
    stages = schedule[1]
    return float(next((order for least, order in stages if lowest >= least), stages[-1][1]))
