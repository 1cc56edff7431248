"""A likelihood that the user wrote."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor
from torch.distributions import Distribution

from softleap._support.seeding import seeded
from softleap.data.batch import Batch
from softleap.data.columns import Column, numeric
from softleap.model.likelihoods.base import Blocks, Evaluation, Likelihood, Predicted, Sums
from softleap.model.moments import LogMeanExp, Moments
from softleap.model.outputs import Group, flatten
from softleap.model.search import settle

Loss = Callable[[Any, Tensor], Tensor]

_CLEAR_GAIN = 0.02  # over a constant, in deviations of its loss from row to row
_SAMPLES = 2000  # for the quantiles of a distribution's observations
_NODES = 10  # float32 can still tell the last one's probability from 1


def _moments_of(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """For a choice among classes, whose numbers have no mean, those of its probabilities."""
    if isinstance(distribution, torch.distributions.Categorical):
        return distribution.probs, torch.zeros_like(distribution.probs)
    with suppress(NotImplementedError):
        return distribution.mean, distribution.variance
    with seeded(0, (like := flatten(distribution)[0][0]).device):
        try:  # as for a transformed distribution: Gauss-Hermite quadrature of its quantiles
            nodes, shares = map(like.new_tensor, hermegauss(_NODES))
            values = torch.stack([distribution.icdf(p) for p in torch.special.ndtr(nodes)], -1)
        except NotImplementedError:
            values, shares = (
                distribution.sample((_SAMPLES,)).movedim(0, -1),
                like.new_ones(_SAMPLES),
            )
    shares = shares / shares.sum()
    mean = values.to(shares) @ shares
    return mean, (values - mean[..., None]).square() @ shares


def _distributions(group: Group) -> list[Distribution]:
    first = next(group.each_draw())
    return list(group.each_draw()) if isinstance(first, Distribution) else []


@dataclass(frozen=True)
class Custom(Likelihood):
    function: Loss | None = field(compare=False)  # None in a posterior that was loaded without it
    by_row: tuple[bool, ...] = field(default=(True,), compare=False)
    coupled: bool = False
    gain: float = 1.0
    shifts: tuple[float, ...] = ()
    name = "custom"

    @property
    def calibration(self) -> tuple[float, tuple[float, ...]]:
        return self.gain, self.shifts

    def _calibrated(self, output: Any) -> Any:
        """Only an output that is one tensor is ever calibrated."""
        if self.calibration == (1.0, ()):
            return output
        return output * self.gain + output.new_tensor(self.shifts or 0.0)

    @property
    def couples_rows(self) -> bool:
        return self.coupled

    def targets(self, given: Column, dtype: torch.dtype) -> Tensor:
        values = numeric(given, "targets of a callable likelihood")
        if values.dtype == torch.bool:
            return values
        return values.to(dtype if values.is_floating_point() else torch.int64)

    def _nll(self, output: Any, targets: Tensor) -> Tensor:
        if self.function is None:
            raise ValueError(
                "a callable likelihood is not stored: pass it again, as "
                "load(path, model, likelihood=f)"
            )
        return self.function(self._calibrated(output), targets).reshape(())

    def terms(self, output: Any, batch: Batch) -> Tensor:
        if batch.weight is None:
            return self._nll(output, batch.target)[None]
        leaves, rebuild = flatten(output)
        group = Group([leaf[None] for leaf in leaves], None, self.by_row, rebuild)
        return -(self.log_densities(group, batch.target) * batch.weight).sum(1)

    def log_densities(self, group: Group, targets: Tensor) -> Tensor:
        """The function only gives sums, so it is shown one row at a time. It sees that row twice,
        because ``output.squeeze()`` would drop the dimension of a lone one."""
        if self.coupled or len(targets) == 1:
            return -torch.stack([self._nll(draw, targets) for draw in group.each_draw()])[:, None]

        def row_nll(leaves: Sequence[Tensor], row: Tensor) -> Tensor:
            pairs = zip(leaves, group.by_row, strict=True)
            picked = [leaf.index_select(0, row) if by_row else leaf for leaf, by_row in pairs]
            return self._nll(group.rebuild(picked), targets.index_select(0, row)) / 2

        rows = torch.arange(len(targets), device=targets.device)[:, None].repeat(1, 2)
        with suppress(RuntimeError, ValueError):  # a real fault recurs in the plain loop
            nlls: Tensor = torch.vmap(torch.vmap(row_nll, (None, 0)), (0, None))(group.leaves, rows)
            return -nlls
        draws = zip(*group.leaves, strict=True)
        return -torch.stack([torch.stack([row_nll(draw, row) for row in rows]) for draw in draws])

    def total_nlls(self, group: Group, targets: Tensor) -> Tensor:
        return torch.stack([self._nll(draw, targets) for draw in group.each_draw()])

    def sums(self, groups: Iterable[Group], targets: Tensor) -> Sums:
        pooled = LogMeanExp()
        for group in groups:
            pooled.add(self.log_densities(group, targets))
        return {"nll": -pooled.mean.sum().cpu(), "count": torch.tensor(len(targets))}

    def evaluation(self, sums: Sums) -> Evaluation:
        return Evaluation({"nll": float(sums["nll"] / sums["count"])}, torch.empty(0, 3))

    def constant_nll(self, blocks: Blocks) -> float:
        """The search is for one value in each column of each of the output's tensors."""
        held = [(next(groups), y) for groups, y in blocks]
        first = held[0][0]
        starts = [
            leaf[0].double().reshape(-1, leaf.shape[-1] if leaf.ndim > 1 + rows else 1).mean(0)
            for leaf, rows in zip(first.leaves, first.by_row, strict=True)
        ]

        def constant(group: Group, point: Tensor) -> Group:
            pairs = zip(point.split([len(start) for start in starts]), group.leaves, strict=True)
            leaves = [
                v.to(t).expand_as(t[:1]) if t.is_floating_point() else t[:1] for v, t in pairs
            ]
            return replace(group, leaves=leaves)

        def loss(point: Tensor) -> Tensor:
            return torch.cat([self.total_nlls(constant(g, point), y) for g, y in held]).sum()

        # The function may read more than the output, or the columns may be positions.
        with suppress(RuntimeError, ValueError):
            best = settle(loss, torch.cat(starts))[0]
            losses = -torch.cat([self.log_densities(constant(g, best), y)[0] for g, y in held])
            mean = losses.sum() / sum(len(y) for _, y in held)
            return float(mean - _CLEAR_GAIN * losses.std(correction=0))
        return math.inf

    def predictive(self, group: Group) -> Group:
        if not (distributions := _distributions(group)):
            return replace(group, leaves=[self._calibrated(leaf) for leaf in group.leaves])
        means, variances = map(torch.stack, zip(*map(_moments_of, distributions), strict=True))
        return Group([means], variances.sqrt())

    def predict(self, groups: Iterable[Group]) -> list[Predicted]:
        moments: dict[int, Moments] = defaultdict(Moments)
        noise = Moments()
        for group in groups:
            for place, leaf in enumerate(group.leaves):
                moments[place].add(leaf if leaf.is_floating_point() else leaf.float())
            if group.noise is not None:
                noise.add(group.noise.square())
        added = noise.mean if noise.count else 0.0
        return [
            Predicted(each.mean, (each.variance + added).sqrt(), each.variance.sqrt())
            for each in moments.values()
        ]

    def spread(self, groups: Sequence[Group]) -> list[Group]:
        """Few distributions have a quantile function, but all can be sampled."""
        distributions = [each for group in groups for each in _distributions(group)]
        if not distributions or isinstance(distributions[0], torch.distributions.Categorical):
            return [replace(self.predictive(group), noise=None) for group in groups]
        count = -(-_SAMPLES // len(distributions))
        with seeded(0, groups[0].output.device):
            return [Group([each.sample((count,))]) for each in distributions]
