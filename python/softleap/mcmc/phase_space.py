"""Positions and momenta, and the kernel launches that move them along one trajectory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from softleap._support.torch_private import foreach_add_
from softleap.kernels import launch, rules
from softleap.mcmc.dense_momentum import DenseMomentum
from softleap.mcmc.geometry import Block
from softleap.mcmc.hyperparameters import Hyperparameters
from softleap.mcmc.trajectory import Leap, Observer, Readout, Target
from softleap.priors import Laplace, SpikeSlab

_KICK, _DRIFT, _GRAD_SCALE, _GAMMA, _FORCE, _SCALE, _SHAPE, _THRESHOLD = range(8)
_NO_SETTINGS = np.empty(0)
_KEEP = np.ones(1)


class PhaseSpace:
    """The trajectory for any target on any device. Its scratch space is allocated once."""

    coasts = True

    def __init__(
        self, blocks: Sequence[Block], chains: int, terms: int, backend: str, frozen: bool
    ) -> None:
        self.readout = readout = Readout(len(blocks), chains, terms, blocks[0].weight.device)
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
        self._dense: DenseMomentum | None = None
        self._grad_scale = 1.0

    def propose(
        self, target: Target, hyper: Hyperparameters, leap: Leap, observe: Observer | None
    ) -> None:
        self._launch(rules.KEEP_OR_RESTORE, (self._weights, self._saved), _KEEP, user_operands=1)
        try:
            terms, grads = target.evaluate()
            self.readout.device_terms[0].copy_(terms)
            if observe:
                observe(grads)
            self.begin(hyper, leap)
            self.integrate(grads, target.gradient, leap, target.grad_scale)
            terms, grads = target.evaluate()
            self.readout.device_terms[1].copy_(terms)
            self.finish(grads)
        except BaseException:
            self.settle([False] * self._chains)
            raise

    def settle(self, accepted: list[bool]) -> None:
        if not all(accepted):
            self._decisions[..., 0] = accepted
            self._launch(rules.KEEP_OR_RESTORE, (self._weights, self._saved), self._decisions)

    def curvatures(self, target: Target) -> dict[int, Tensor]:
        return {}

    @torch.no_grad()
    def set_anchor(self, grads: list[Tensor], grad_scale: float, hyper: Hyperparameters) -> None:
        """The paper's ``W0 + P0``, where ``P0`` is the proximal step from ``W0`` with gamma 1."""
        for anchor, weight, grad in zip(self._anchors, self._weights, grads, strict=True):
            torch.sub(weight, grad, alpha=grad_scale, out=anchor)
        laplace = np.array([[isinstance(block.prior, Laplace)] for block in self._blocks])
        self._launch(rules.SOFT_THRESHOLD, (self._anchors,), (laplace / hyper.scale)[..., None])
        foreach_add_(self._anchors, self._weights)

    def begin(self, hyper: Hyperparameters, leap: Leap) -> None:
        """Draw momenta, and latents given the weights; sum the starting energy."""
        seed, step = leap.seed, leap.attempt
        self._prior = hyper.kernel_settings
        self._leap[..., _FORCE:_THRESHOLD] = self._prior
        if self._frozen:
            self._leap[..., _FORCE] = rules.Force.SPRING
        if rows := self._sparse:
            self._leap[..., _THRESHOLD] = hyper.threshold
            pairs = [self._latents[row] for row in rows], [self._weights[row] for row in rows]
            thresholds = self._leap[..., _THRESHOLD].take(rows, axis=0)
            self._launch(rules.LIFT, pairs, thresholds, seed=seed, step=step, keys=rows)
        columns = self._momenta, self._inv_mass if leap.root is None else [None] * len(self._blocks)
        self._launch(
            rules.DRAW_MOMENTUM, columns, _NO_SETTINGS, seed=seed, step=step, sums=self._kinetic
        )
        self._sum_energy(columns[1], self._first_sums)
        self._dense = None
        if leap.root is not None:
            self._dense = DenseMomentum(self._momenta, self._inv_mass, leap.root, leap.step_size)

    def integrate(
        self,
        grads: list[Tensor],
        gradient: Callable[[], list[Tensor]],
        leap: Leap,
        grad_scale: float,
    ) -> None:
        """Leapfrog steps, but for the last half kick, whose gradient comes with the energy."""
        steps, step_size = leap.steps, leap.step_size
        kick = step_size / leap.temperature
        self._leap[..., _GRAD_SCALE] = grad_scale
        # The widest smoothing of the prior's kink that a step can resolve; times the inverse mass.
        self._leap[..., _GAMMA] = kick * step_size / 2
        if self._dense:
            # The proximal step is for a diagonal mass. Here the rule gives only the prior's part
            # of a kick, with its kink rounded over the distance of one step.
            self._leap[..., _GAMMA] = step_size * self._leap[..., _SCALE]
            self._leap[..., _GRAD_SCALE], self._grad_scale = 0.0, grad_scale
            step_size = np.zeros(1)
        self._kick[...], self._drift[...] = kick / 2, step_size
        self._kick_and_drift(grads)
        self._kick[...] = kick
        for _ in range(steps - 1):
            self._kick_and_drift(self._anchors or gradient())
        self._kick[...], self._drift[...] = kick / 2, 0.0

    def finish(self, grads: list[Tensor]) -> None:
        """The last half kick, and the energy that it leaves."""
        self._kick_and_drift(grads, drifts=False)
        masses: Sequence[Tensor | None] = self._inv_mass
        if self._dense:
            self._dense.write_back()
            masses = [None] * len(masses)
        self._sum_energy(masses, self._last_sums)

    def _kick_and_drift(self, grads: list[Tensor], drifts: bool = True) -> None:
        # The inner loop: one call, and nothing built for it but this tuple.
        masses = self._dense.speeds if self._dense else self._inv_mass
        launch(
            rules.LEAPFROG,
            (self._weights, self._anchors or grads, self._momenta, masses, self._latents),
            self._leap,
            chains=self._chains,
            user_operands=2,
            backend=self._backend,
            describe=self._describe,
        )
        if self._dense:
            self._dense.kick(grads, self._grad_scale * self._kick[0])
            if drifts:
                self._dense.drift(self._weights)

    def _sum_energy(self, inv_mass: Sequence[Tensor | None], sums: Tensor) -> None:
        columns = self._weights, self._momenta, inv_mass
        self._launch(rules.ENERGY, columns, self._prior, sums=sums, user_operands=1)
