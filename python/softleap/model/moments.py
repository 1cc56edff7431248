"""Means and variances of streams that are too large to hold."""

from __future__ import annotations

import math

import torch
from torch import Tensor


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


class LogMeanExp:
    """The logarithm of the mean, of values given as logarithms."""

    def __init__(self) -> None:
        self._total, self._count = torch.tensor(-math.inf), 0

    def add(self, logs: Tensor) -> None:
        total = logs.logsumexp(0)
        self._total = torch.logaddexp(self._total, total) if self._count else total
        self._count += len(logs)

    @property
    def mean(self) -> Tensor:
        return self._total.double() - math.log(self._count)
