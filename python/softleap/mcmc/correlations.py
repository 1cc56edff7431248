"""A dense mass for small models, where the posterior is correlated and about Gaussian.

Weights ``x`` and forces ``g`` are taken in units of the diagonal mass. The inverse mass ``S`` then
solves ``S cov(g) S = cov(x)``, as each element of the diagonal one does by itself. For a Gaussian
that is its covariance as soon as the draws span the space, however little of it they have covered.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from softleap.mcmc import geometry
from softleap.mcmc.geometry import Block
from softleap.mcmc.hyperparameters import Array

MOST_WEIGHTS = 512
_DRAWS_PER_WEIGHT = 1.25
_LEAST_GAIN = 2.0  # the ratio of variances, beyond sampling error, that a dense mass must remove
_MOST_BEND = 2.0  # 1 where forces are linear in the weights
_SMALLEST_EIGENVALUE = 1e-14  # over the largest


def suits(blocks: Sequence[Block], chains: int, draws: int) -> bool:
    """Whether so many draws could show the correlations."""
    size = sum(block.weight.numel() for block in blocks) // chains
    return 1 < size <= min(MOST_WEIGHTS, draws / _DRAWS_PER_WEIGHT) and blocks[0].weight.is_cpu


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp_min(_SMALLEST_EIGENVALUE * values[-1]), vectors


def _power(spectrum: tuple[Tensor, Tensor], exponent: float) -> Tensor:
    values, vectors = spectrum
    return (vectors * values**exponent) @ vectors.T


def _root(weights: Tensor, forces: Tensor, information: Tensor, moves: int) -> Tensor | None:
    """``S ** 0.5`` from centred draws, or None where a diagonal mass does as well."""
    count, size = weights.shape
    spread, stiffness = weights.T @ weights / count, forces.T @ forces / count + information.diag()
    if not all(m.isfinite().all() and m.diagonal().all() for m in (spread, stiffness)):
        return None
    of_forces = _spectrum(stiffness)
    half, inverse_half = _power(of_forces, 0.5), _power(of_forces, -0.5)
    middle = _power(_spectrum(half @ spread @ half), 0.5)
    # In a network the stiff directions turn as the chain moves, and no one matrix fits for long.
    if middle.trace() > _MOST_BEND * max(size, float((weights * forces).sum()) / count):
        return None
    variances, _ = found = _spectrum(inverse_half @ middle @ inverse_half)
    error = math.sqrt(size / moves)
    pays = variances[-1] / variances[0] > _LEAST_GAIN * (1 + error) / (1 - error)
    return _power(found, 0.5) if pays else None


class Correlations:
    """Keeps a window's draws, from which come the diagonal mass and the widest direction too.

    Attributes:
        draws: the weights and gradients of all chains, as plain values, for each transition.
        root: ``(chains, weights, weights)``, symmetric, or None. With ``D`` the diagonal inverse
            mass, the whole one is ``D ** 0.5 @ root @ root @ D ** 0.5``.
    """

    def __init__(self, blocks: Sequence[Block], chains: int, pooled: bool) -> None:
        self._blocks, self._chains, self._pooled = blocks, chains, pooled
        self._sizes = [block.weight.numel() // chains for block in blocks]
        self.size = sum(self._sizes)
        self.draws: tuple[tuple[float, ...], ...] = ()
        self.root: Tensor | None = None

    def set_root(self, root: Tensor | None) -> None:
        dtype = self._blocks[0].weight.dtype
        shape = self._chains, self.size, self.size
        self.root = None if root is None else root.to(dtype).reshape(shape).contiguous().clone()

    @torch.no_grad()
    def observe(self, grads: Sequence[Tensor]) -> None:
        both = geometry.joined([*(block.weight for block in self._blocks), *grads], self._chains)
        self.draws += (tuple(both.view(-1).tolist()),)

    def widest_variances(self) -> list[float]:
        """In units of the mass. Each half of the draws is measured along the other's widest
        direction, so that many dimensions do not inflate the estimate."""
        if len(self.draws) < 4:
            return [0.0] * self._chains
        whitened = (self._centred()[0] / self._units()[:, None]).nan_to_num(0, 0, 0)
        if self.root is not None:
            whitened = torch.linalg.solve(self.root.double(), whitened, left=False)
        whitened = self._pool(whitened)
        halves = whitened.tensor_split(2, dim=1)
        widest = [torch.linalg.eigh(half.mT @ half)[1][..., -1:] for half in halves]
        along = torch.cat([halves[0] @ widest[1], halves[1] @ widest[0]], 1)
        return along.square().mean((1, 2)).expand(self._chains).tolist()

    @torch.no_grad()
    def estimate_mass(self, grad_scale: float, information: Array) -> list[bool]:
        """Returns which chains now have a new dense mass."""
        if len(self.draws) < 2:
            return [False] * self._chains
        centred = self._centred()
        moves = self._pool(centred[0].diff(dim=1).any(2)).sum(1).tolist()
        if self.root is not None and min(moves) < _DRAWS_PER_WEIGHT * self.size:
            return [False] * self._chains
        weights, grads = map(self._pool, centred)
        if self._pooled:
            information = information.mean(1, keepdims=True).repeat(self._chains, 1)
        for key, values in (("variance", weights), ("grad_variance", grads)):
            variances = values.square().mean(1).expand(self._chains, -1).split(self._sizes, 1)
            for block, variance in zip(self._blocks, variances, strict=True):
                block.state[key].copy_(variance.reshape(block.weight.shape))
        geometry.estimate_mass(self._blocks, grad_scale, information, {})

        priors = torch.from_numpy(np.repeat(information, self._sizes, axis=0).T)
        roots = [
            _root(x / unit, grad_scale * g * unit, prior * unit**2, moved)
            if moved >= _DRAWS_PER_WEIGHT * self.size
            else None
            for x, g, unit, prior, moved in zip(
                weights, grads, self._units(), priors, moves, strict=False
            )
        ] * (self._chains // len(moves))
        dense = [root is not None for root in roots]
        identity = torch.eye(self.size, dtype=torch.float64)
        whole = torch.stack([identity if root is None else root for root in roots])
        self.set_root((whole + whole.mT) / 2 if any(dense) else None)
        return dense

    def _centred(self) -> tuple[Tensor, ...]:
        """Weights and gradients, each ``(chains, draws, weights)``."""
        draws = torch.from_numpy(np.array(self.draws)).view(len(self.draws), self._chains, 2, -1)
        return (draws - draws.mean(0)).transpose(0, 1).unbind(2)

    def _pool(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1)[None] if self._pooled else values

    def _units(self) -> Tensor:
        masses = [block.state["inv_mass"] for block in self._blocks]
        return geometry.joined(masses, self._chains).double().sqrt()
