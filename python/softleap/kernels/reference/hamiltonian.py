"""The pieces of one exact transition: draw a momentum, integrate, sum the energy, decide."""

from __future__ import annotations

from torch import Tensor

from softleap.kernels.force import Force
from softleap.kernels.reference.prior import slope, soft, steepness


def _kinetic(momentum: Tensor, inv_mass: Tensor | None) -> Tensor:
    return 0.5 * momentum * (momentum if inv_mass is None else momentum * inv_mass)


def draw_momentum(momentum: Tensor, inv_mass: Tensor | None, *, normal: Tensor) -> tuple[Tensor]:
    momentum.copy_(normal if inv_mass is None else normal / inv_mass.sqrt())
    return (_kinetic(momentum, inv_mass),)


def leapfrog(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    inv_mass: Tensor | None,
    latent: Tensor | None,
    *,
    kick: float,
    drift: float,
    grad_scale: float,
    gamma: float,
    force: float,
    scale: float,
    shape: float,
    threshold: float,
) -> None:
    """A kick then a drift, so that the two half kicks between gradients are one pass."""
    position = weight if latent is None else latent
    inv_mass = weight.new_ones(()) if inv_mass is None else inv_mass
    if force == Force.SPRING:
        push = 2 * position - grad  # grad holds the anchor
    elif gamma > 0 and force in (Force.LAPLACE, Force.DOUBLE_PARETO):
        # (w - soft(w - gamma * grad)) / gamma, in a form that does not cancel for small gamma.
        grad = grad_scale * grad
        bound = steepness(position, force, scale, shape)
        push = grad + (position / (gamma * inv_mass) - grad).clamp_(-bound, bound)
    else:
        push = grad_scale * grad + slope(position, force, scale, shape)
    if latent is not None:
        push.masked_fill_(latent.abs() <= threshold, 0)

    momentum.sub_(push, alpha=kick)
    position.addcmul_(inv_mass, momentum, value=drift)
    if latent is not None:
        weight.copy_(soft(latent, threshold))


def energy(
    weight: Tensor,
    momentum: Tensor | None,
    inv_mass: Tensor | None,
    *,
    force: float,
    scale: float,
    shape: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The prior's sum is left unscaled: it is also the statistic that a Gibbs step needs."""
    nothing = weight.new_zeros(())
    if force == Force.FLAT:
        statistic = nothing
    elif force == Force.NORMAL:
        statistic = 0.5 * weight * weight
    elif force == Force.DOUBLE_PARETO:
        statistic = (weight.abs() / (shape * scale)).log1p_()
    else:
        statistic = weight.abs()
    return nothing if momentum is None else _kinetic(momentum, inv_mass), statistic, weight != 0


def keep_or_restore(live: Tensor, saved: Tensor, *, accept: float) -> None:
    if accept:
        saved.copy_(live)
    else:
        live.copy_(saved)
