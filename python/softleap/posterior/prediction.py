"""The predictive distribution, pooled over all draws of all chains."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap._support import memory
from softleap.data.columns import Rows
from softleap.data.sources import Source
from softleap.model.likelihoods.base import Likelihood
from softleap.model.likelihoods.custom import Custom
from softleap.model.outputs import Group
from softleap.posterior.assembly import Assembly
from softleap.posterior.ensemble import Block, Ensemble

_CACHED_BYTES = 1 << 20  # quantiles take many passes, so their values should stay in the cache


@dataclass(frozen=True)
class Prediction:
    """``mean`` and both deviations are shaped like the model's output, even one of several
    tensors. Entropies are in nats.
    """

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
    classes: list[Any] | None
    """The label of each class, in order. Bernoulli probabilities are those of the second."""
    _quantiles: Callable[[list[float]], list[Any]] = field(repr=False, compare=False)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval's ends; for a Gaussian likelihood, of a new observation."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        low, high = self._quantiles([(1 - level) / 2, (1 + level) / 2])
        return low, high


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


def _quantiles(values: Tensor, noise: Tensor | None, shares: list[float]) -> Tensor:
    if values.ndim == 1:
        return _sample_quantiles(values, shares)
    ends = []
    for part in values.split(max(1, _CACHED_BYTES // values[:, 0].nbytes), dim=1):
        if noise is None:
            ends.append(_sample_quantiles(part, shares))
        else:
            ends.append(torch.stack([mixture_quantile(part, noise, share) for share in shares]))
    return torch.cat(ends, dim=1)


class _Outputs:
    """The outputs of a prediction, block by block: remembered if small, and otherwise redone."""

    def __init__(self, ensemble: Ensemble, likelihood: Likelihood, source: Source) -> None:
        self._ensemble, self._likelihood, self._source = ensemble, likelihood, source
        self._kept: list[tuple[Rows, list[Group]]] | None = []
        self._bytes, self._size = 0, len(source)
        self._first_draw = Assembly(len(source))  # shows whether the inputs change

    def __getstate__(self) -> dict[str, Any]:
        """Quantiles need no loss, and remembered outputs need neither the model nor the data."""
        state = dict(vars(self))
        if isinstance(self._likelihood, Custom):
            state["_likelihood"] = replace(self._likelihood, function=None)
        return state if self._kept is None else state | {"_ensemble": None, "_source": None}

    def first_pass(self, block: Block) -> Iterator[Group]:
        if self._kept is not None:
            self._kept.append((block.place, []))
        for count, group in enumerate(self._ensemble.groups(block)):
            if not count:
                self._first_draw.put(block.place, [_mark(group)], [True])
            self._bytes += sum(leaf.nbytes for leaf in group.leaves)
            if self._kept is not None and self._bytes <= memory.CHUNK_BYTES:
                self._kept[-1][1].append(group)
            else:
                self._kept = None
            self.latest = self._likelihood.predictive(group)
            yield self.latest

    def _again(self) -> Iterator[tuple[Rows, list[Group]]]:
        rows = max(1, memory.CHUNK_BYTES * len(self._source) // self._bytes)
        (before,) = self._first_draw.leaves
        tolerance = 1e-3 * before.abs().max()
        for block in self._ensemble.blocks(self._source, rows):
            groups = list(self._ensemble.groups(block))
            if (_mark(groups[0]) - before[block.place]).abs().max() > tolerance:
                raise RuntimeError(
                    "the inputs have changed since predict was called: call it again"
                )
            yield block.place, groups

    def quantiles(self, shares: list[float]) -> list[Any]:
        whole = Assembly(self._size, dim=1)
        for place, outputs in self._kept or self._again():
            groups = self._likelihood.spread(outputs)
            noises = [group.noise for group in groups if group.noise is not None]
            noise = torch.cat(noises) if noises else None
            values = map(torch.cat, zip(*(group.leaves for group in groups), strict=True))
            ends = [
                _quantiles(v if v.is_floating_point() else v.float(), noise, shares) for v in values
            ]
            whole.put(place, ends, groups[0].by_row)
        return [groups[0].rebuild(ends) for ends in zip(*whole.leaves, strict=True)]


def _mark(group: Group) -> Tensor:
    """One number for each row, which nearly any change of the first draw's output would move."""
    values = group.leaves[group.by_row.index(True)][0].double()
    values = values.reshape(len(values), -1)
    return values.nan_to_num(0, 0, 0) @ torch.linspace(1, 2, values.shape[1]).to(values)


def predict(ensemble: Ensemble, likelihood: Likelihood, source: Source) -> Prediction:
    outputs = _Outputs(ensemble, likelihood, source)
    fields = [Assembly(len(source)) for _ in range(5)]
    for block in ensemble.blocks(source):
        by_field = zip(*likelihood.predict(outputs.first_pass(block)), strict=True)
        for whole, leaves in zip(fields, by_field, strict=True):
            if leaves[0] is not None:
                whole.put(block.place, leaves, outputs.latest.by_row)
    mean, std, epistemic_std = (outputs.latest.rebuild(whole.leaves) for whole in fields[:3])
    entropy, information = (next(iter(whole.leaves), None) for whole in fields[3:])
    return Prediction(
        mean, std, epistemic_std, entropy, information, likelihood.labels, outputs.quantiles
    )
