"""The Gaussian likelihood."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from softleap.data.batch import Batch
from softleap.data.columns import Column, numeric
from softleap.model.likelihoods.base import (
    Blocks,
    Evaluation,
    Likelihood,
    Predicted,
    Sums,
    Targets,
    shaped,
    weighed,
    with_rows,
)
from softleap.model.moments import LogMeanExp, Moments
from softleap.model.noise import Noise
from softleap.model.outputs import Group
from softleap.model.units import Units

_LEVELS = [step / 10 for step in range(1, 10)]
COVERAGE_LEVEL = 0.9
_CLEAR_GAIN = 0.01  # over a constant, in nats: 2% of the variance
# InvGamma(1, this * variance of the targets): weak enough for noise of 0.1% of their spread.
_NOISE_PRIOR_SHARE = 1e-6


class TargetMoments(NamedTuple):
    """By column."""

    mean: Tensor
    variance: Tensor
    values_per_row: float


def _moments(parts: Targets, columns: int) -> TargetMoments:
    mean, squares = torch.zeros(2, columns, dtype=torch.float64)
    count = rows = 0.0
    for given, weight in parts:
        values = numeric(given, "targets").to("cpu", torch.float64).reshape(len(given), -1, columns)
        weight = torch.ones(len(values), dtype=torch.float64) if weight is None else weight
        if not (added := float(weight.sum()) * values.shape[1]):
            continue
        offsets = values - values[0, 0]  # so that a constant has no variance at all
        shift = weighed(offsets, weight).sum((0, 1)) / added
        centre, share = values[0, 0] + shift, added / (count + added)
        squares = squares + weighed((offsets - shift).square(), weight).sum((0, 1))
        squares = squares + (centre - mean).square() * count * share
        mean, count, rows = (
            mean + (centre - mean) * share,
            count + added,
            rows + float(weight.sum()),
        )
    return TargetMoments(mean, squares / count, count / rows)


def _logs(errors: Tensor, noise: Tensor) -> Tensor:
    """``errors`` are in units of the noise."""
    return errors.square().div_(-2).sub_(noise.log() + math.log(2 * math.pi) / 2)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    shape: tuple[int, ...]  # of one example's output
    is_sequence: bool = False  # that shape varies
    moments: TargetMoments | None = field(default=None, compare=False)
    name = "gaussian"

    @property
    def columns(self) -> int:
        """Each column of a table has its own units and noise; an image or sequence has one."""
        return self.shape[0] if len(self.shape) == 1 and not self.is_sequence else 1

    def _checked(self, targets: Targets) -> Targets:
        for given, weight in targets:
            values = numeric(given, "targets")
            yield shaped(values, self.shape) if self.columns > 1 else values, weight

    def informed(self, targets: Targets) -> Self:
        return replace(self, moments=_moments(self._checked(targets), self.columns))

    def targets(self, given: Column, dtype: torch.dtype) -> Tensor:
        values = numeric(given, "targets").to(dtype)
        return values if values.ndim == len(self.shape) + 1 else shaped(values, self.shape)

    def terms(self, output: Tensor, batch: Batch) -> Tensor:
        """Each column's squared errors."""
        output = with_rows(output, self.shape)
        squares = (output - shaped(batch.target, output.shape[1:])).square()
        return weighed(squares, batch.weight).reshape(-1, self.columns).sum(0)

    def noise(self, given: Any, units: Units | None, weight: float) -> Noise:
        assert self.moments is not None and units is not None
        variance = self.moments.variance
        if given is None and not variance.all():
            raise ValueError(
                "the targets are constant, so their noise cannot be inferred: give noise="
            )
        sigma = variance.sqrt() if given is None else torch.as_tensor(given, dtype=torch.float64)
        if sigma.numel() not in (1, len(variance)) or not (sigma.isfinite() & (sigma > 0)).all():
            raise ValueError(
                f"noise must be a positive number, or one for each of the {len(variance)} target "
                f"columns, not {given!r}"
            )
        return Noise(
            start=(sigma.detach().cpu().flatten() / units.scale).numpy(),
            is_inferred=given is None,
            factor=0.5,
            count=weight * self.moments.values_per_row,
            prior=(1.0, (_NOISE_PRIOR_SHARE * variance / units.scale**2).numpy()),
            scale=units.scale.numpy(),
        )

    def _errors(self, group: Group, targets: Tensor) -> tuple[Tensor, Tensor]:
        """In units of the noise, and that."""
        assert group.noise is not None
        y = shaped(targets, group.output.shape[2:])
        return (y - group.output).div_(group.noise), group.noise

    def log_densities(self, group: Group, targets: Tensor) -> Tensor:
        return _logs(*self._errors(group, targets))

    def sums(self, groups: Iterable[Group], targets: Tensor) -> Sums:
        pooled, moments, below = LogMeanExp(), Moments(), torch.zeros(())
        for group in groups:
            moments.add(group.output)
            errors, noise = self._errors(group, targets)
            pooled.add(_logs(errors, noise))
            below = below + errors.mul_(math.sqrt(0.5)).erf_().sum(0)
        # The level of the narrowest central interval that holds each target.
        level = (below / moments.count).abs().flatten().cpu()
        return {
            "nll": -pooled.mean.sum().cpu(),
            "squares": (targets.flatten() - moments.mean.flatten()).cpu().double().square().sum(),
            "covered": (level[:, None] <= torch.tensor(_LEVELS)).sum(0).double(),
            "count": torch.tensor(len(level)),
        }

    def evaluation(self, sums: Sums) -> Evaluation:
        count = sums["count"]
        covered = sums["covered"] / count
        metrics = {
            "rmse": math.sqrt(sums["squares"] / count),
            "nll": float(sums["nll"] / count),
            "coverage": float(covered[_LEVELS.index(COVERAGE_LEVEL)]),
        }
        levels = torch.tensor(_LEVELS, dtype=torch.float64)
        return Evaluation(metrics, torch.stack([levels, covered, count.expand_as(levels)], 1))

    def constant_nll(self, blocks: Blocks) -> float:
        variance = _moments(((y, None) for _, y in blocks), self.columns).variance
        if not variance.all():  # equal targets show nothing
            return math.inf
        return float((2 * math.pi * math.e * variance).log().mean()) / 2 - _CLEAR_GAIN

    def predict(self, groups: Iterable[Group]) -> list[Predicted]:
        moments, noise_variance, log_noise = Moments(), Moments(), Moments()
        for group in groups:
            assert group.noise is not None
            moments.add(group.output)
            noise_variance.add(group.noise.square())
            log_noise.add(group.noise.log())
        std = (moments.variance + noise_variance.mean).sqrt()
        # The entropy of a Gaussian with the mixture's variance, which bounds the mixture's own.
        entropy = std.log() + math.log(2 * math.pi * math.e) / 2
        information = (std.log() - log_noise.mean).clamp_min(0)
        return [Predicted(moments.mean, std, moments.variance.sqrt(), entropy, information)]
