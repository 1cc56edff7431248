"""Which of many features a sparse model starts with.

Started with all of them, a chain fits the noise and takes very long to shed them. Started with
none, it never finds a feature whose effect is curved, since a slight opening shows no gain.
"""

from __future__ import annotations

from statistics import NormalDist

import torch
from torch import Tensor

from softleap.fitting.problem import Problem
from softleap.model.outputs import leaves_of

_FALSE_ALARMS = 0.05  # in each round
_MOST_PER_ROUND = 8
_SQUASH = 3.0  # in deviations: an outlier must not pass for a curve


class Screen:
    """A score test of each group of columns against the loss's slopes by the model's outputs."""

    def __init__(self, problem: Problem, group_of: Tensor, groups: int, degree: int) -> None:
        self._problem, self._group_of, self._groups = problem, group_of, groups
        self._batch = problem.sample.first(problem.model.chunk_rows)
        columns = self._batch.inputs[0].flatten(1).T.cpu().double()
        deviation, mean = torch.std_mean(columns, 1, keepdim=True, correction=0)
        standard = ((columns - mean) / deviation).nan_to_num(0, 0, 0)
        if degree > 1:
            standard = torch.tanh(standard / _SQUASH)
        powers = torch.stack([standard**power for power in range(degree + 1)], 2)
        basis, triangle = torch.linalg.qr(powers)
        is_new = triangle.diagonal(dim1=1, dim2=2)[:, 1:].abs() > 1e-8  # two values have no curve
        self._basis = basis[..., 1:] * is_new[:, None]
        self._freedom = self._by_group(is_new.sum(1).double()).clamp_min(1)

    def promising(self, weights: list[Tensor], is_open: Tensor) -> Tensor:
        """Of one chain's closed groups, the few that would plainly improve its fit."""
        slopes = self._slopes(weights)
        slopes = (slopes / slopes.std(0, correction=0)).nan_to_num(0, 0, 0)
        squares = self._by_group((self._basis.mT @ slopes).square().sum((1, 2)))
        # Wilson and Hilferty's normal score for a chi-squared value.
        freedom = self._freedom * slopes.shape[1]
        spread = 2 / (9 * freedom)
        scores = ((squares / freedom) ** (1 / 3) - 1 + spread) / spread.sqrt()
        scores[is_open] = -torch.inf
        least = scores.topk(min(_MOST_PER_ROUND, self._groups)).values[-1]
        return (scores >= least) & (scores > -NormalDist().inv_cdf(_FALSE_ALARMS / self._groups))

    def _slopes(self, weights: list[Tensor]) -> Tensor:
        problem, batch = self._problem, self._batch
        leaves = [weight.to(problem.model.dtype, copy=True).requires_grad_() for weight in weights]
        output = problem.model.at(leaves, batch.inputs)
        (slopes,) = torch.autograd.grad(
            problem.likelihood.terms(output, batch).sum(), leaves_of(output)[0]
        )
        return slopes.reshape(len(batch.target), -1).cpu().double()

    def _by_group(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._groups).index_add_(0, self._group_of, values)
