"""Costs that a GPU has yet to compute. Reading one at once would stall the host at every step.

Each is copied to the host in the background, and counts a fixed number of steps later, so the
order never depends on timing. Until then it waits at the end of the cost's track, and so goes
wherever the track goes: to every group, into copies and into checkpoints.
"""

from __future__ import annotations

from typing import Any, Final, cast

import torch
from torch import Tensor

from softleap.optim.order import CostTrack, track_after

LAG = 4  # steps. Only a host that is further ahead than this waits, and the GPU then stays busy
KNOWN: Final = 6  # a track's own entries, before the waiting costs


class _Arriving:
    """A cost on its way to the host. Whatever needs the number waits for it."""

    def __init__(self, loss: Tensor, sign: float) -> None:
        self._sign = sign
        self._pinned = loss.detach().to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(loss.device).record_event()

    def __float__(self) -> float:
        self._copied.synchronize()
        return self._sign * self._pinned.item()

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def is_late(loss: Tensor) -> bool:
    return loss.is_cuda and type(loss) is Tensor


def track_with(track: CostTrack, loss: Tensor | float, sign: float) -> CostTrack:
    """Adds the cost ``sign * loss``. One that is already on the host counts at once, with all
    those that were waiting."""
    waiting: list[Any] = list(track[KNOWN:])
    if isinstance(loss, Tensor) and is_late(loss):
        waiting.append(_Arriving(loss, sign))
        lag = LAG
    else:
        waiting.append(sign * (loss.item() if isinstance(loss, Tensor) else float(loss)))
        lag = 0
    track = track[:KNOWN]
    while len(waiting) > lag:
        track = track_after(track, float(waiting.pop(0)))
    return cast(CostTrack, (*track, *waiting))


def as_plain(track: CostTrack) -> CostTrack:
    """The same track, with its waiting costs as numbers."""
    return cast(CostTrack, (*track[:KNOWN], *map(float, track[KNOWN:])))
