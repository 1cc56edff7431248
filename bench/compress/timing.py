"""Times calls in turns, so that a change in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

ROUNDS = 3
TURN_SECONDS = 0.04
SETTLE_SECONDS = 0.04  # for the last contender's threads to stop spinning


@torch.no_grad()
def seconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The median time of a call, in the best of each contender's turns."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS if torch.get_num_threads() > 1 else 0)
            times: list[float] = []
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median_low(times))
    return best


@dataclass(frozen=True)
class Contest:
    name: str
    calls: dict[str, Callable[[], Any]]
    facts: dict[str, Any]

    def result(self) -> dict[str, Any]:
        return {"name": self.name, **self.facts, "seconds": seconds(self.calls)}
