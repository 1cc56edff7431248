"""Positions and momenta, and the kernel launches that move them along one trajectory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from softleap._support.torch_private import foreach_add_
from softleap.kernels import launch, rules
from softleap.mcmc.geometry import Block
from softleap.mcmc.hyperparameters import Array, Hyperparameters
from softleap.priors import Laplace, SpikeSlab

_KICK, _DRIFT, _GRAD_SCALE, _GAMMA, _FORCE, _SCALE, _SHAPE, _THRESHOLD = range(8)
_NO_SETTINGS = np.empty(0)
_KEEP = np.ones(1)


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


class PhaseSpace:
    """Scratch space, allocated once. Nothing in it outlives a transition."""

    def __init__(
        self, blocks: Sequence[Block], chains: int, backend: str, frozen: bool, readout: Readout
    ) -> None:
        self._blocks, self._frozen = blocks, frozen
        self._chains, self._backend = chains, backend
        self._describe = [block.name for block in blocks].__getitem__
        self._launch = partial(launch, chains=chains, backend=backend, describe=self._describe)
        self._weights = [block.weight for block in blocks]
        self._inv_mass = [block.state["inv_mass"] for block in blocks]
        self._anchors = [block.state["anchor"] for block in blocks] if frozen else []
        self._saved = [torch.empty_like(weight) for weight in self._weights]
        self._momenta = [torch.empty_like(weight) for weight in self._weights]
        self._latents = [
            torch.empty_like(b.weight) if isinstance(b.prior, SpikeSlab) else None for b in blocks
        ]
        self._sparse = [row for row, latent in enumerate(self._latents) if latent is not None]

        shape = len(blocks), chains
        self._leap = np.zeros((*shape, len(rules.LEAPFROG.settings)))
        self._prior = _NO_SETTINGS
        self._decisions = np.zeros((*shape, 1))
        self._kick, self._drift = self._leap[..., _KICK], self._leap[..., _DRIFT]
        self._first_sums, self._last_sums = readout.device_sums
        self._kinetic = self._first_sums.new_zeros((*shape, 1))

    def save(self) -> None:
        self._launch(rules.KEEP_OR_RESTORE, (self._weights, self._saved), _KEEP, user_operands=1)

    def restore(self, accepted: list[bool]) -> None:
        self._decisions[..., 0] = accepted
        self._launch(rules.KEEP_OR_RESTORE, (self._weights, self._saved), self._decisions)

    @torch.no_grad()
    def set_anchor(self, grads: list[Tensor], grad_scale: float, hyper: Hyperparameters) -> None:
        """The paper's ``W0 + P0``, where ``P0`` is the proximal step from ``W0`` with gamma 1."""
        for anchor, weight, grad in zip(self._anchors, self._weights, grads, strict=True):
            torch.sub(weight, grad, alpha=grad_scale, out=anchor)
        laplace = np.array([[isinstance(block.prior, Laplace)] for block in self._blocks])
        self._launch(rules.SOFT_THRESHOLD, (self._anchors,), (laplace / hyper.scale)[..., None])
        foreach_add_(self._anchors, self._weights)

    def begin(self, hyper: Hyperparameters, seed: int, step: int) -> None:
        """Draw momenta, and latents given the weights; sum the starting energy."""
        self._prior = hyper.kernel_settings
        self._leap[..., _FORCE:_THRESHOLD] = self._prior
        if self._frozen:
            self._leap[..., _FORCE] = rules.Force.SPRING
        if rows := self._sparse:
            self._leap[..., _THRESHOLD] = hyper.threshold
            pairs = [self._latents[row] for row in rows], [self._weights[row] for row in rows]
            thresholds = self._leap[..., _THRESHOLD].take(rows, axis=0)
            self._launch(rules.LIFT, pairs, thresholds, seed=seed, step=step, keys=rows)
        columns = self._momenta, self._inv_mass
        self._launch(
            rules.DRAW_MOMENTUM, columns, _NO_SETTINGS, seed=seed, step=step, sums=self._kinetic
        )
        self._sum_energy(self._first_sums)

    def integrate(
        self,
        grads: list[Tensor],
        gradient: Callable[[], list[Tensor]],
        steps: int,
        step_size: Array,
        grad_scale: float,
        temperature: float,
    ) -> None:
        """Leapfrog steps, but for the last half kick, whose gradient comes with the energy."""
        kick = step_size / temperature
        self._leap[..., _GRAD_SCALE] = grad_scale
        # The widest smoothing of the prior's kink that a step can resolve; times the inverse mass.
        self._leap[..., _GAMMA] = kick * step_size / 2
        self._kick[...], self._drift[...] = kick / 2, step_size
        self._kick_and_drift(grads)
        self._kick[...] = kick
        for _ in range(steps - 1):
            self._kick_and_drift(self._anchors or gradient())
        self._kick[...], self._drift[...] = kick / 2, 0.0

    def finish(self, grads: list[Tensor]) -> None:
        """The last half kick, and the energy that it leaves."""
        self._kick_and_drift(grads)
        self._sum_energy(self._last_sums)

    def _kick_and_drift(self, grads: list[Tensor]) -> None:
        # The inner loop: one call, and nothing built for it but this tuple.
        launch(
            rules.LEAPFROG,
            (self._weights, self._anchors or grads, self._momenta, self._inv_mass, self._latents),
            self._leap,
            chains=self._chains,
            user_operands=2,
            backend=self._backend,
            describe=self._describe,
        )

    def _sum_energy(self, sums: Tensor) -> None:
        columns = self._weights, self._momenta, self._inv_mass
        self._launch(rules.ENERGY, columns, self._prior, sums=sums, user_operands=1)
