"""What a transition asks of a target, and of whatever integrates its trajectories."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from softleap.mcmc.hyperparameters import Array, Hyperparameters

Observer: TypeAlias = Callable[[list[Tensor]], None]


class Target(Protocol):
    """The negative log likelihood at the weights as they now are: a weighted sum of terms."""

    term_weights: Array  # (chains, terms)
    grad_scale: float  # turns the gradients given into those of that sum

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        """The terms and the gradients. Both need last only until the next call."""

    def gradient(self) -> list[Tensor]: ...


class Leap(NamedTuple):
    """One proposal of all chains. The seed and the attempt select its noise."""

    seed: int
    attempt: int
    steps: int
    step_size: Array
    temperature: float
    root: Tensor | None = None  # see Correlations


class Readout:
    """All that the host needs of a transition, in one buffer, so that it waits for a device once.

    The ``device_`` tensors are written, and after ``fetch`` the NumPy arrays hold the same.
    """

    def __init__(self, tensors: int, chains: int, terms: int, device: torch.device) -> None:
        shapes = (2, tensors, chains, 3), (2, chains, terms), (chains, terms), (2, chains)
        sizes = [math.prod(shape) for shape in shapes]
        self._device = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        self._host = self._device.cpu()

        def parts(buffer: Tensor) -> list[Tensor]:
            return list(map(Tensor.view, buffer.split(sizes), shapes))

        sums, losses, self.device_repeat, widths = parts(self._device)
        self.device_sums, self.device_terms = sums.unbind(), losses.unbind()  # before and after
        self.device_deviation, self.device_crossing = widths
        self.sums, self.terms, self.repeat, read = (t.numpy() for t in parts(self._host))
        self.deviation, self.crossing = read
        self.kinetic, self.statistic = self.sums[..., 0], self.sums[..., 1]

    def fetch(self) -> None:
        if self._host is not self._device:
            self._host.copy_(self._device)


class Trajectory(Protocol):
    """It proposes. The decision, the Gibbs steps and all adaptation are the transition's."""

    readout: Readout
    coasts: bool  # whether spike-and-slab weights depend on crossing their dead zone

    def propose(
        self, target: Target, hyper: Hyperparameters, leap: Leap, observe: Observer | None
    ) -> None:
        """Write the terms and energy sums of both ends to the readout.

        ``observe`` first gets the gradients at the weights as they are, and may change the mass.
        Any move that keeps the posterior may come before the trajectory's start. An exception
        leaves the weights as they were.
        """

    def settle(self, accepted: list[bool]) -> None:
        """Leave each chain's weights at the trajectory's end, or at its start."""

    def curvatures(self, target: Target) -> dict[int, Tensor]:
        """The diagonal of the target's Hessian, for those blocks where it is known."""
