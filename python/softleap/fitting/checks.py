"""Measured checks of a finished fit. Each failure's message names a cure that ``fit`` takes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from softleap.model.likelihoods.base import Evaluation
from softleap.model.likelihoods.gaussian import COVERAGE_LEVEL

_STANDARD_ERRORS = 3
_COVERAGE_SLACK, _CONFIDENCE_SLACK = 0.03, 0.05
_STEEP = 0.1  # a fall over the run's last fifth, as a share of all that was gained
_STEEP_WHEN_ANNEALED = 0.17  # shorter steps lower a settled loss too. A straight line has 0.22.


def against_a_constant(nll: float, constant: float, rows: str, method: str) -> Iterator[str]:
    if not nll < constant:
        cure = "give more epochs= or another lr=" if method == "minibatch" else "try another prior="
        yield (
            f"On {rows} the fit is no better than a constant: its NLL is {nll:.4g}, and a useful "
            f"one would be under {constant:.4g}. If the inputs do say something about the targets, "
            f"{cure}."
        )


def calibration(evaluation: Evaluation, rows: int, fixed_noise: bool) -> Iterator[str]:
    """On held-out rows. Values in one row may go together, so only the rows count as evidence."""
    if (coverage := evaluation.metrics.get("coverage")) is not None:
        error = math.sqrt(COVERAGE_LEVEL * (1 - COVERAGE_LEVEL) / rows)
        if abs(coverage - COVERAGE_LEVEL) > _COVERAGE_SLACK + _STANDARD_ERRORS * error:
            cure = "a higher" if coverage < COVERAGE_LEVEL else "a lower"
            cure = "Leave noise= out, to infer it" if fixed_noise else f"Give {cure} temperature="
            yield f"The 90% intervals cover {coverage:.0%} of the held-out targets. {cure}."
    elif len(evaluation.reliability):
        claimed, observed, counts = evaluation.reliability.T
        confidence, accuracy = (float(v @ counts / counts.sum()) for v in (claimed, observed))
        error = math.sqrt(float((claimed * (1 - claimed)) @ counts / counts.sum()) / rows)
        if abs(confidence - accuracy) > _CONFIDENCE_SLACK + _STANDARD_ERRORS * error:
            yield (
                f"On the held-out examples the fit claims to be right {confidence:.0%} of the "
                f"time, and is right {accuracy:.0%} of the time. Give a "
                f"{'higher' if confidence > accuracy else 'lower'} temperature=."
            )


def descent(trace: Tensor, pace: Tensor | None = None) -> Iterator[str]:
    """``trace`` is ``(chains, points)``: the training NLL over the whole run. A falling learning
    rate flattens any curve, so the run's fifths are those of its summed ``pace``."""
    line = trace.nanmean(0)
    steep = _STEEP if pace is None else _STEEP_WHEN_ANNEALED
    pace = (torch.ones_like(line) if pace is None else pace)[line.isfinite()]
    line, fifths = line[line.isfinite()], 5 * (pace.cumsum(0) - pace / 2) / pace.sum()
    before, last = line[(fifths >= 3) & (fifths < 4)], line[fifths >= 4]
    if len(line) < 5 or not len(before):
        return
    fall, gained = float(before.mean() - last.mean()), float(line.max() - last.mean())
    jitter = torch.cat([before, last]).diff().diff().square().mean().div(6).sqrt().nan_to_num()
    if fall > max(steep * gained, _STANDARD_ERRORS * float(jitter) * math.sqrt(2 / len(last))):
        yield (
            f"The training NLL was still falling steeply at the end, from {before.mean():.4g} to "
            f"{last.mean():.4g} over the last fifth of the run. Give more epochs= or a higher lr=."
        )
