"""What warm-up learns of the posterior's shape: a diagonal mass, and its widest direction.

Everything here runs on the weights' device and never waits for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softleap.mcmc.hyperparameters import Array
from softleap.priors import Prior, SpikeSlab

_MOMENTS = ("mean", "variance", "grad_mean", "grad_variance")
STATE_KEYS = ("inv_mass", "direction", *_MOMENTS)


@dataclass(frozen=True)
class Block:
    """One sampled tensor. With several chains, it and its state have a leading chain dimension."""

    name: str
    weight: Tensor
    prior: Prior
    hyper_scale: float
    state: dict[str, Tensor]
    rarity: float = 1.0  # an inferred inclusion has the prior Beta(1, rarity)
    alike: tuple[int, ...] = ()  # dimensions along which elements trade roles, as hidden units do


def initial_state(weight: Tensor) -> dict[str, Tensor]:
    return {key: torch.full_like(weight, float(key == "inv_mass")) for key in STATE_KEYS}


def joined(tensors: Sequence[Tensor], chains: int) -> Tensor:
    """A copy, with a row for each chain."""
    return torch.cat([tensor.reshape(chains, -1) for tensor in tensors], 1)


def _by_chain(values: Tensor, like: Tensor) -> Tensor:
    """One value per chain, shaped to broadcast against ``like``."""
    return values.reshape([len(values)] + [1] * (like.ndim - 1) if len(values) > 1 else [])


def _sum_by_chain(tensors: Sequence[Tensor], chains: int) -> Tensor:
    first, *others = (t.reshape(chains, -1).sum(1) for t in tensors)
    return sum(others, first)


def _accumulate(value: Tensor, mean: Tensor, variance: Tensor, count: int) -> Tensor:
    """Welford's update. Returns the deviation from the earlier values' mean."""
    deviation = value - mean
    mean.add_(deviation, alpha=1 / count)
    variance.addcmul_(deviation, deviation, value=1 / count).mul_(1 - 1 / count)
    return deviation


@torch.no_grad()
def observe(blocks: Sequence[Block], grads: Sequence[Tensor], count: int, chains: int) -> Tensor:
    """Add a window's ``count``-th draw. Returns its squared deviation along the widest direction.

    The direction comes from Oja's rule, in units of the mass. A draw is measured along it before
    it is learned from, so that many dimensions do not inflate the estimate.
    """
    deviations, directions = [], [block.state["direction"] for block in blocks]
    for block, grad in zip(blocks, grads, strict=True):
        state = block.state
        _accumulate(grad, state["grad_mean"], state["grad_variance"], count)
        deviation = _accumulate(block.weight, state["mean"], state["variance"], count)
        deviations.append(deviation.mul_(state["inv_mass"].rsqrt()))
    if count == 1:
        return blocks[0].weight.new_zeros(chains)

    length = _sum_by_chain([d * d for d in directions], chains).sqrt_()
    along = _sum_by_chain([d * z for d, z in zip(directions, deviations, strict=True)], chains)
    along = along / length  # NaN while there is no direction yet
    pull = along.nan_to_num(nan=1.0, posinf=1.0, neginf=1.0)
    # The first draw's weight of 1 forgets the last window, whose mass gave other units.
    rate = 2 / count
    for direction, deviation in zip(directions, deviations, strict=True):
        direction.lerp_(deviation.mul_(_by_chain(pull, deviation)).nan_to_num_(0, 0, 0), rate)
    return along.square() * (1 - 1 / count)


def crossing_time(blocks: Sequence[Block], threshold: Array, chains: int) -> Tensor:
    """How long a typical latent takes from the middle of the dead zone to its edge; 0 if none."""
    logs = [
        (_like_weight(row, block) * block.state["inv_mass"].rsqrt()).log1p()
        for block, row in zip(blocks, threshold, strict=True)
    ]
    size = sum(b.weight.numel() for b in blocks if isinstance(b.prior, SpikeSlab)) / chains
    return (_sum_by_chain(logs, chains) / max(size, 1)).expm1()


def _set_mass(block: Block, inv_mass: Tensor) -> None:
    """Elements of which nothing is known keep their mass."""
    old = block.state["inv_mass"]
    old.copy_(torch.where(inv_mass.isfinite() & (inv_mass > 0), inv_mass, old))


def _like_weight(values: Array, block: Block) -> Tensor:
    return _by_chain(torch.from_numpy(values).to(block.weight, non_blocking=True), block.weight)


@torch.no_grad()
def guess_mass(
    blocks: Sequence[Block], grads: Sequence[Tensor], grad_scale: float, information: Array
) -> None:
    """A first mass from one gradient: crude, but in each element's own units."""
    for block, grad, prior in zip(blocks, grads, information, strict=True):
        _set_mass(block, 1 / ((grad_scale * grad).square() + _like_weight(prior, block)))
    forget(blocks)


def _shared(squares: Tensor, block: Block) -> Tensor:
    """A unit that is idle now may be busy later, and would diverge on the light mass that it has
    shown. So elements that are alike get one value, in which the large ones count most.
    """
    if not block.alike:
        return squares
    total = squares.sum(block.alike, keepdim=True).clamp_min(torch.finfo(squares.dtype).tiny)
    return (squares * (squares / total)).sum(block.alike, keepdim=True).expand_as(squares).clone()


@torch.no_grad()
def estimate_mass(
    blocks: Sequence[Block], grad_scale: float, information: Array, curvatures: Mapping[int, Tensor]
) -> None:
    """Set the inverse mass to ``sqrt(variance of the weight / variance of its force)``.

    That is the geometric mean of the marginal and the conditional variance. Unlike the marginal
    alone, it is near right after a few draws that have covered only a part of the posterior.
    """
    for row, (block, prior) in enumerate(zip(blocks, information, strict=True)):
        state = block.state
        variance, grad_variance = (_shared(state[k], block) for k in ("variance", "grad_variance"))
        moved = (variance > 0) | (grad_variance > 0)
        stiffness = grad_scale**2 * grad_variance + _like_weight(prior, block)
        if isinstance(block.prior, SpikeSlab):
            # A weight that rests at zero shows no spread, but must meet the slab at its width.
            stiffness += _shared((grad_scale * state["grad_mean"]).square(), block)
            if row in curvatures:
                stiffness = grad_scale * curvatures[row] + _like_weight(prior, block)
            floor = 1 / stiffness
        else:
            floor = (torch.finfo(variance.dtype).eps * block.weight).square()
        _set_mass(block, moved * variance.maximum(floor).sqrt() / stiffness.sqrt())


def forget(blocks: Sequence[Block]) -> None:
    for block in blocks:
        for key in _MOMENTS:
            block.state[key].zero_()
