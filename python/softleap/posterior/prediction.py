"""The predictive distribution, pooled over all draws of all chains."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from softleap._support import memory
from softleap.data import sources
from softleap.model.likelihoods import Bernoulli, Categorical, Likelihood
from softleap.posterior.ensemble import Block, Ensemble, Group

_CACHED_BYTES = 1 << 20  # quantiles take many passes, so their values should stay in the cache


@dataclass(frozen=True)
class Prediction:
    """``mean`` and both deviations are shaped like the model's output. Entropies are in nats."""

    mean: Tensor
    """Class probabilities, or values."""
    std: Tensor
    """The spread of the probabilities, or of a new observation (noise included)."""
    epistemic_std: Tensor
    """The spread over draws alone."""
    entropy: Tensor | None
    """Total uncertainty. None under a callable likelihood."""
    mutual_information: Tensor | None
    """The part of the entropy that more data would remove."""
    _quantiles: Callable[[list[float]], Tensor] = field(repr=False, compare=False)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval's ends; for a Gaussian likelihood, of a new observation."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        low, high = self._quantiles([(1 - level) / 2, (1 + level) / 2])
        return low, high


class Moments:
    """Mean and variance over a stream of groups, taken about the first value to keep precision."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, values: Tensor) -> None:
        if not self.count:
            self._origin = values[0].clone()
            self._sum, self._squares = torch.zeros_like(values[0]), torch.zeros_like(values[0])
        offsets = values - self._origin
        self._sum += offsets.sum(0)
        self._squares += offsets.square_().sum(0)
        self.count += len(values)

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sum / self.count

    @property
    def variance(self) -> Tensor:
        return (self._squares / self.count - (self._sum / self.count).square()).clamp_min(0)


def class_log_probabilities(likelihood: Categorical | Bernoulli, output: Tensor) -> Tensor:
    """From outputs ``(draws, rows, ...)`` to ``(draws, classes, rows, ...)``.

    With the classes in front, reductions over them run along whole rows, which vectorises.
    """
    logits = likelihood.logits(output)
    if isinstance(likelihood, Bernoulli):
        return torch.nn.functional.logsigmoid(torch.stack([-logits, logits], 1))
    logits = logits.movedim(likelihood.class_dim + 1, 1).contiguous()
    return logits.log_softmax(1).clamp_min_(torch.finfo(logits.dtype).min)


def _like_output(likelihood: Categorical | Bernoulli, values: Tensor) -> Tensor:
    """From ``(classes, rows, ...)`` back to the model's layout."""
    if isinstance(likelihood, Bernoulli):
        return values[1]
    return values.movedim(0, likelihood.class_dim)


def _classify(likelihood: Categorical | Bernoulli, groups: Iterable[Group]) -> list[Tensor]:
    moments, draw_entropy = Moments(), torch.zeros(())
    for group in groups:
        logs = class_log_probabilities(likelihood, group.output)
        probabilities = logs.exp()
        moments.add(probabilities)
        draw_entropy = draw_entropy - logs.mul_(probabilities).sum((0, 1))
    mean = moments.mean.clamp(0, 1)
    entropy = torch.special.entr(mean).sum(0)
    std = _like_output(likelihood, moments.variance.sqrt())
    information = (entropy - draw_entropy / moments.count).clamp_min(0)
    return [_like_output(likelihood, mean), std, std, entropy, information]


def _regress(groups: Iterable[Group]) -> list[Tensor]:
    moments, noise_variance, log_noise = Moments(), Moments(), Moments()
    for group in groups:
        moments.add(group.output)
        if group.noise is not None:
            noise_variance.add(group.noise.square())
            log_noise.add(group.noise.log())
    spread = moments.variance.sqrt()
    if not log_noise.count:
        return [moments.mean, spread, spread]
    std = (moments.variance + noise_variance.mean).sqrt()
    # The entropy of a Gaussian with the mixture's variance, which bounds the mixture's own.
    entropy = std.log() + math.log(2 * math.pi * math.e) / 2
    return [moments.mean, std, spread, entropy, (std.log() - log_noise.mean).clamp_min(0)]


def _one_tensor(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError("predict needs a model that returns one tensor: use outputs(x) instead")
    return output


def mixture_quantile(centres: Tensor, noise: Tensor, share: float) -> Tensor:
    """A quantile of the equal mixture, over dimension 0, of Gaussians."""
    z = NormalDist().inv_cdf(share)
    if share > 0.5:  # the lower tail is the one that floating point resolves
        return -mixture_quantile(-centres, noise, 1 - share)
    origin = centres.mean(0)
    centres = centres - origin
    spread = (centres.square().mean(0) + noise.square().mean(0)).sqrt()
    low, high = (centres + z * noise).aminmax(dim=0)
    point = (z * spread).clamp(low, high)
    steepness = math.sqrt(0.5) / noise
    for _ in range(100):  # Newton's method, with bisection wherever it leaves the bracket
        gaps = (centres - point).mul_(steepness)
        excess = gaps.erfc().mean(0) / 2 - share
        density = gaps.square_().neg_().exp_().mul_(steepness).mean(0) / math.sqrt(math.pi)
        low, high = torch.where(excess < 0, point, low), torch.where(excess > 0, point, high)
        settled = (excess.abs() < 1e-5 * share) | (high - low < 1e-5 * spread)
        if (settled | excess.isnan()).all():
            break
        newton = point - excess / density
        step = torch.where((low < newton) & (newton < high), newton, (low + high) / 2)
        point = torch.where(settled, point, step)
    return origin + point


def _sample_quantiles(values: Tensor, shares: list[float]) -> Tensor:
    # NumPy's vectorised sort is several times faster here than torch.quantile.
    ordered = torch.from_numpy(np.sort(values.movedim(0, -1).contiguous().cpu().numpy()))
    places = [share * (len(values) - 1) for share in shares]
    ends = [ordered[..., int(p)].lerp(ordered[..., math.ceil(p)], p % 1) for p in places]
    return torch.stack(ends).to(values.device)


def _values(likelihood: Likelihood, groups: list[Group]) -> tuple[Tensor, Tensor | None]:
    """What is predicted at every draw, and the noise around it."""
    values = torch.cat([group.output for group in groups])
    if isinstance(likelihood, Categorical):
        values = likelihood.logits(values).softmax(likelihood.class_dim + 1)
    elif isinstance(likelihood, Bernoulli):
        values = likelihood.logits(values).sigmoid()
    noises = [group.noise for group in groups if group.noise is not None]
    return values, torch.cat(noises) if noises else None


def _quantiles(values: Tensor, noise: Tensor | None, shares: list[float]) -> Tensor:
    ends = []
    for part in values.split(max(1, _CACHED_BYTES // values[:, 0].nbytes), dim=1):
        if noise is None:
            ends.append(_sample_quantiles(part, shares))
        else:
            ends.append(torch.stack([mixture_quantile(part, noise, share) for share in shares]))
    return torch.cat(ends, dim=1)


class _Outputs:
    """The outputs of a prediction, block by block: remembered if small, and otherwise redone."""

    def __init__(self, ensemble: Ensemble, likelihood: Likelihood, source: sources.Source) -> None:
        self._ensemble, self._likelihood, self._source = ensemble, likelihood, source
        self._kept: list[list[Group]] | None = []
        self._kept_bytes = 0

    def first_pass(self, block: Block) -> Iterator[Group]:
        if self._kept is not None:
            self._kept.append([])
        for group in self._ensemble.groups(block):
            self._kept_bytes += _one_tensor(group.output).nbytes
            if self._kept is not None and self._kept_bytes <= memory.CHUNK_BYTES:
                self._kept[-1].append(group)
            else:
                self._kept = None
            yield group

    def quantiles(self, mean: Tensor, size: Tensor, shares: list[float]) -> Tensor:
        rows = max(1, memory.CHUNK_BYTES // (self._ensemble.size * mean[0].nbytes))
        redone = (list(self._ensemble.groups(b)) for b in self._ensemble.blocks(self._source, rows))
        ends, means = [], []
        for groups in self._kept or redone:
            values, noise = _values(self._likelihood, groups)
            ends.append(_quantiles(values, noise, shares))
            means.append(values.mean(0))
        if (torch.cat(means) - mean).abs().max() > 1e-3 * size:
            raise RuntimeError("the inputs have changed since predict was called: call it again")
        return torch.cat(ends, dim=1)


def predict(ensemble: Ensemble, likelihood: Likelihood, source: sources.Source) -> Prediction:
    outputs = _Outputs(ensemble, likelihood, source)
    parts = [
        _classify(likelihood, outputs.first_pass(block))
        if isinstance(likelihood, (Categorical, Bernoulli))
        else _regress(outputs.first_pass(block))
        for block in ensemble.blocks(source)
    ]
    mean, std, epistemic_std, *entropies = (torch.cat(part) for part in zip(*parts, strict=True))
    entropy, information = entropies or (None, None)
    size = (mean.abs() + epistemic_std).max()  # a mean near 0 is rounded like its terms
    quantiles = partial(outputs.quantiles, mean.clone(), size)
    return Prediction(mean, std, epistemic_std, entropy, information, quantiles)
