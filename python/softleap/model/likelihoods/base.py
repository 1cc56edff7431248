"""What every likelihood answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from softleap.data.batch import Batch
from softleap.data.columns import Column
from softleap.model.noise import Noise
from softleap.model.outputs import Group
from softleap.model.units import Units

Sums = dict[str, Tensor]
Targets = Iterable[tuple[Column, Tensor | None]]  # as the user gave them, with the rows' weights
Blocks = Iterable[tuple[Iterator[Group], Tensor]]  # outputs, computed on demand, and targets


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    reliability: Tensor  # rows of (claimed probability, observed frequency, count)


class Predicted(NamedTuple):
    """The fields of a ``Prediction``, for one tensor of the output."""

    mean: Tensor
    std: Tensor
    epistemic_std: Tensor
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None


def without_ones(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def shaped(targets: Tensor, shape: Sequence[int], advice: str = "") -> Tensor:
    """Targets as ``(rows, *shape)``, so that (N,) and (N, 1) never broadcast to (N, N)."""
    if targets.shape[1:] == tuple(shape):
        return targets
    if without_ones(targets.shape[1:]) != without_ones(shape):
        raise ValueError(
            f"each target has shape {tuple(targets.shape[1:])}, but the model's output calls for "
            f"{tuple(shape)}{advice}"
        )
    return targets.reshape(len(targets), *shape)


def with_rows(output: Tensor, example_shape: Sequence[int]) -> Tensor:
    """A model that ends in ``squeeze()`` drops the dimension of a lone row."""
    return output if output.ndim > len(example_shape) else output.reshape(1, *example_shape)


def weighed(losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    if weight.ndim > 1 and weight.numel() == losses.numel():
        return losses * weight.reshape(losses.shape)
    return losses * weight.reshape(-1, *[1] * (losses.ndim - 1))


@dataclass(frozen=True)
class Likelihood(ABC):
    """Fields that take part in comparisons are stored with a posterior; the rest serve the fit."""

    name: ClassVar[str]

    def to_plain(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    # For sampling

    def informed(self, targets: Targets) -> Self:
        """With what one pass over all the targets shows."""
        return self

    @abstractmethod
    def targets(self, given: Column, dtype: torch.dtype) -> Tensor:
        """Checked, and in the form that the other methods take."""

    @abstractmethod
    def terms(self, output: Any, batch: Batch) -> Tensor:
        """A vector, summed over the rows, that ``Noise`` turns into a negative log likelihood."""

    def noise(self, given: Any, units: Units | None, weight: float) -> Noise:
        """``weight`` is the total of the training examples'."""
        return Noise()

    @property
    def couples_rows(self) -> bool:
        """Whether the likelihood is not a product over the examples."""
        return False

    @property
    def labels(self) -> list[Any] | None:
        """The user's name for each class."""
        return None

    # For a posterior

    @property
    def calibration(self) -> tuple[float, tuple[float, ...]]:
        """The factor on the model's output, and what is then added to each column."""
        return 1.0, ()

    @abstractmethod
    def log_densities(self, group: Group, targets: Tensor) -> Tensor:
        """``(draws, rows, ...)``"""

    def total_nlls(self, group: Group, targets: Tensor) -> Tensor:
        """Each draw's, summed over the rows."""
        return -self.log_densities(group, targets).flatten(1).sum(1)

    @abstractmethod
    def sums(self, groups: Iterable[Group], targets: Tensor) -> Sums:
        """Of the pooled prediction on some rows. They add up over rows."""

    @abstractmethod
    def evaluation(self, sums: Sums) -> Evaluation: ...

    @abstractmethod
    def constant_nll(self, blocks: Blocks) -> float:
        """The ``nll`` to get under for a fit to be plainly better than the best constant."""

    def predictive(self, group: Group) -> Group:
        """What ``predict`` reports on."""
        return group

    @abstractmethod
    def predict(self, groups: Iterable[Group]) -> list[Predicted]:
        """One for each tensor of the groups, which ``predictive`` has made."""

    def expected(self, group: Group) -> Group:
        """Each draw's own ``mean``."""
        return self.predictive(group)

    def spread(self, groups: Sequence[Group]) -> list[Group]:
        """The values whose quantiles are an interval's ends, and any noise around them."""
        return [self.expected(group) for group in groups]

    def monitored(self, group: Group, targets: Tensor) -> Tensor:
        """``(draws, rows, ...)``: what R-hat is taken of."""
        return group.leaves[group.by_row.index(True)]
