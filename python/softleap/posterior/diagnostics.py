"""Whether the chains can be trusted.

R-hat and the effective sample size are taken of predictions. Those of weights mean nothing in a
network, whose chains agree on the function but order and scale their units differently.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softleap.posterior.record import Record, describe_draws

MIN_DRAWS = 8
RHAT_LIMIT = 1.05
_ESS_LIMIT = 100
_MINIBATCH_ESS_LIMIT = 20
_DIVERGENT_SHARE = 0.01
_LOW_ACCEPTANCE = 0.2
_ROUGH_SHARE = 0.05


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior."""


@dataclass(frozen=True)
class Convergence:
    """The worst and the median over the monitored predictions; NaN with too few draws."""

    rhat: float = math.nan
    median_rhat: float = math.nan
    ess: float = math.nan
    median_ess: float = math.nan


def _varying(predictions: Tensor) -> Tensor:
    """``(values, chains, draws)``, without values that no draw changes."""
    offsets = predictions - predictions[:1, :1]  # as a file holds them, to round alike
    values = offsets.double().permute(2, 0, 1)
    low, high = values.flatten(1).aminmax(dim=1)
    return values[(high > low) & (high - low).isfinite()]


def _halves(values: Tensor) -> Tensor:
    half = values.shape[2] // 2
    return torch.cat([values[..., :half], values[..., -half:]], 1)


def convergence(predictions: Tensor) -> Convergence:
    """Rank-normalised split R-hat and bulk ESS (Vehtari and others, 2021)."""
    values = _varying(predictions)
    if not len(values) or values.shape[2] < MIN_DRAWS:
        return Convergence()
    from arviz_stats.base.array import array_stats

    with np.errstate(all="ignore"):  # a stuck chain has no variance
        # ArviZ wants two chains, so a lone one is compared with itself in quarters.
        rhat = array_stats.rhat((values if values.shape[1] > 1 else _halves(values)).numpy())
        ess = array_stats.ess(values.numpy())
    rhat = np.nan_to_num(rhat, nan=np.inf, posinf=np.inf)
    return Convergence(*map(float, (rhat.max(), np.median(rhat), ess.min(), np.median(ess))))


def plainly_mixed(predictions: Tensor) -> bool:
    """A test well inside the limits that spares a healthy fit the import of ArviZ (over 1 s)."""
    values = _varying(predictions)
    if values.shape[2] < 200:
        return False
    pieces = _halves(_halves(_halves(values)))
    between = pieces.mean(2).var(1) / pieces.var(2).mean(1)  # about pieces / ESS
    spreads = _halves(values).std(2)
    alike = spreads.amax(1) < 1.5 * spreads.amin(1)
    return bool(((between < min(pieces.shape[1] / (2 * _ESS_LIMIT), 0.05)) & alike).all())


def has_mixed(predictions: Tensor) -> bool:
    """Whether a fit may stop: the diagnostics pass, with half of each limit to spare."""
    if plainly_mixed(predictions):
        return True
    found = convergence(predictions)
    return not (found.rhat > (1 + RHAT_LIMIT) / 2 or found.ess < 2 * _ESS_LIMIT)


def _what_is_left(found: dict[str, float]) -> str:
    if not found:
        return "Check the intervals on examples that the fit has not seen, with validation=."
    verdict = (
        "So the draws are an ensemble of modes, and not the whole posterior. Its 90% predictions "
        f"hold {found['coverage']:.0%} of the training targets, each left out in turn"
    )
    if found["rough"] < _ROUGH_SHARE:
        return f"{verdict}."
    return f"{verdict} (roughly, for {found['rough']:.0%} of them: validation= is surer)."


def _mixing_trouble(record: Record, predictions: Tensor) -> list[str]:
    chains, draws, _ = predictions.shape
    who = "The chains disagree" if chains > 1 else "The chain drifts"
    if record.method == "minibatch":
        # A cold run keeps its draws to average them, and does not claim to have explored.
        judged = record.temperature >= 1 and draws >= 2 * _MINIBATCH_ESS_LIMIT
        if judged and (ess := convergence(predictions).median_ess) < _MINIBATCH_ESS_LIMIT:
            return [
                f"The {chains * draws} draws are worth about {ess:.0f} independent ones, so their "
                'spread may understate the uncertainty. Give more epochs=, or method="exact".'
            ]
        return []
    if draws < MIN_DRAWS:
        return [f"With draws={draws} there is no telling whether the chains have mixed: give more."]
    if plainly_mixed(predictions):
        return []
    found = convergence(predictions)
    if found.rhat > RHAT_LIMIT:
        return [
            f"{who}: R-hat of the predictions reaches {found.rhat:.2f}, and should be under "
            f"{RHAT_LIMIT}. {_what_is_left(record.leave_one_out)} More draws=, a smaller model or "
            "a tighter prior would mix better."
        ]
    if found.ess < _ESS_LIMIT:
        return [
            f"The {chains * draws} draws are worth as few as {found.ess:.0f} independent ones, "
            "so the intervals are rough. Give more draws=."
        ]
    return []


def trouble(record: Record, predictions: Tensor) -> list[str]:
    """What is wrong, in plain words."""
    chains, draws, _ = predictions.shape
    messages = list(record.warnings)
    if record.interrupted:
        kept = record.ending or f"it kept {describe_draws(chains, draws)}"
        messages.append(f"The fit was interrupted: {kept}.")
    if not predictions.isfinite().all():
        messages.append("Some draws predict NaN or infinity, so the posterior cannot be used.")
    stuck = [chain for chain, rate in enumerate(record.acceptance or []) if rate < _LOW_ACCEPTANCE]
    if stuck:
        messages.append(
            f"Chains {stuck} accepted under {_LOW_ACCEPTANCE:.0%} of their proposals, so they "
            "have barely moved. Give a longer warmup=, and check that the likelihood has no "
            "jumps."
        )
    divergent = sum(record.divergences or [])
    if divergent > _DIVERGENT_SHARE * chains * draws:
        messages.append(
            f"{divergent} transitions diverged, so the chains may have missed a narrow part of "
            "the posterior. Give target_accept=0.95, or a longer warmup=."
        )
    return messages + _mixing_trouble(record, predictions)
