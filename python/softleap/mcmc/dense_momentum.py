"""The momentum of a trajectory under a dense mass."""

from __future__ import annotations

import torch
from torch import Tensor

from softleap.mcmc.geometry import joined
from softleap.mcmc.hyperparameters import Array


class DenseMomentum:
    """It is kept whitened, so that the trajectory is exact however ``root`` was rounded.

    Until ``write_back``, the tensors that held the momentum collect the prior's part of each kick.
    """

    def __init__(
        self, momenta: list[Tensor], inv_mass: list[Tensor], root: Tensor, step_size: Array
    ) -> None:
        self._kicks, self._chains = momenta, len(root)
        self._whitened = joined(momenta, self._chains)[:, None]
        units = joined(inv_mass, self._chains).sqrt()
        self._factor = units[..., None] * root.to(units)
        self._travel = self._factor.mT * units.new_tensor(step_size)[:, None, None]
        self._move = torch.empty_like(self._whitened)
        self._moves = self._parts(self._move)
        speeds = zip(momenta, self._parts(self._factor.norm(dim=2)[:, None]), strict=True)
        self.speeds = [torch.empty_like(like).copy_(speed) for like, speed in speeds]
        for kick in momenta:
            kick.zero_()

    @torch.no_grad()
    def kick(self, grads: list[Tensor], time: Array) -> None:
        push, force = joined(self._kicks, self._chains), joined(grads, self._chains)
        push.addcmul_(force, push.new_tensor(time[:, None]), value=-1)
        self._whitened.baddbmm_(push[:, None], self._factor)
        for kick in self._kicks:
            kick.zero_()

    @torch.no_grad()
    def drift(self, weights: list[Tensor]) -> None:
        torch.bmm(self._whitened, self._travel, out=self._move)
        for weight, move in zip(weights, self._moves, strict=True):
            weight.add_(move)

    def write_back(self) -> None:
        for momentum, part in zip(self._kicks, self._parts(self._whitened), strict=True):
            momentum.copy_(part)

    def _parts(self, rows: Tensor) -> list[Tensor]:
        parts = rows[:, 0].split([kick.numel() // self._chains for kick in self._kicks], 1)
        return [part.view(like.shape) for part, like in zip(parts, self._kicks, strict=True)]
