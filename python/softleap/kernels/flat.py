"""The kernels on single buffers: contiguous float32 or float64 NumPy arrays or tensors."""

from __future__ import annotations

import math

from softleap.kernels import rules
from softleap.kernels.buffers import Buffer, check_range, run_flat
from softleap.kernels.force import Force, dead_zone, energy_coefficient, force_of
from softleap.kernels.rows import checked
from softleap.priors import Flat, Prior, as_prior

_FLAT = Flat()


def prior_settings(prior: Prior) -> tuple[Force, float, float, float]:
    """Force, scale, shape and threshold. Kernels infer nothing, so every value must be given."""
    prior = as_prior(prior)
    scale, inclusion = getattr(prior, "scale", 1.0), getattr(prior, "inclusion", 1.0)
    if scale is None or inclusion is None:
        raise ValueError(f"a kernel infers no hyperparameters: give them all in {prior}")
    return force_of(prior), scale, getattr(prior, "shape", 1.0), dead_zone(scale, inclusion)


def check_latent(force: Force, latent: Buffer | None) -> None:
    if (force == Force.SPIKE_SLAB) != (latent is not None):
        raise ValueError("a latent buffer goes with a SpikeSlab prior, and with no other")


def ihl_adam_(
    param: Buffer,
    grad: Buffer,
    exp_avg: Buffer,
    exp_avg_sq: Buffer,
    max_exp_avg_sq: Buffer | None = None,
    *,
    step: int,
    alpha: float,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    delta: float = 1e-8,
    backend: str = "auto",
) -> None:
    """IHL-Adam's update number ``step``, counted from 1, at order ``alpha``."""
    check_range(0, lr=lr, eps=eps, weight_decay=weight_decay)
    check_range(0, 1, beta1=betas[0], beta2=betas[1])
    check_range(1, step=step)
    if not (0 < alpha <= 1 and 0 < delta < math.inf):
        raise ValueError(f"alpha must be in (0, 1] and delta positive, not {alpha} and {delta}")
    settings = (lr, *betas, eps, weight_decay, decoupled_weight_decay, maximize, alpha, delta, 0)
    buffers = (param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq)
    run_flat(rules.IHL_ADAM, buffers, settings, backend, step=step)


def soft_threshold_(values: Buffer, threshold: float, *, backend: str = "auto") -> None:
    """``values = sign(values) * max(|values| - threshold, 0)``."""
    check_range(0, threshold=threshold)
    run_flat(rules.SOFT_THRESHOLD, (values,), (threshold,), backend)


def lift_(
    latent: Buffer,
    weight: Buffer,
    prior: Prior,
    *,
    seed: int,
    step: int = 0,
    key: int = 0,
    backend: str = "auto",
) -> None:
    """Draws the latent whose soft threshold is ``weight``, under a ``SpikeSlab`` prior."""
    force, _, _, threshold = prior_settings(prior)
    check_latent(force, latent)
    run_flat(rules.LIFT, (latent, weight), (threshold,), backend, seed=seed, step=step, key=key)


def draw_momentum_(
    momentum: Buffer,
    inv_mass: Buffer | None = None,
    *,
    seed: int,
    step: int = 0,
    key: int = 0,
    backend: str = "auto",
) -> float:
    """Draws ``momentum ~ N(0, 1 / inv_mass)`` and returns its kinetic energy.

    The draw is a function of ``(seed, step, key)``: give each buffer its own ``key``.
    """
    buffers = (momentum, inv_mass)
    return run_flat(rules.DRAW_MOMENTUM, buffers, (), backend, seed=seed, step=step, key=key)[0]


def leapfrog_(
    weight: Buffer,
    grad: Buffer,
    momentum: Buffer,
    inv_mass: Buffer | None = None,
    latent: Buffer | None = None,
    *,
    kick: float,
    drift: float,
    prior: Prior = _FLAT,
    gamma: float = 0.0,
    backend: str = "auto",
) -> None:
    """``momentum -= kick * force``, then ``weight += drift * inv_mass * momentum``.

    ``grad`` is the likelihood's gradient. The force adds the prior's proximal term with step
    ``gamma * inv_mass``, which at 0 is its slope. Under ``SpikeSlab`` it is ``latent`` that
    moves, and ``weight`` is its soft threshold. A trajectory with step size ``h`` has
    ``(kick, drift)`` of ``(h/2, h)``, then ``(h, h)``, and ``(h/2, 0)`` last.
    """
    check_range(0, size_of_kick=abs(kick), size_of_drift=abs(drift), gamma=gamma)
    terms = prior_settings(prior)
    check_latent(terms[0], latent)
    buffers = (weight, grad, momentum, inv_mass, latent)
    run_flat(rules.LEAPFROG, buffers, (kick, drift, 1.0, gamma, *terms), backend)


def energy(
    weight: Buffer,
    momentum: Buffer | None = None,
    inv_mass: Buffer | None = None,
    *,
    prior: Prior = _FLAT,
    backend: str = "auto",
) -> float:
    """The prior's energy plus the kinetic energy, summed in float64."""
    terms = prior_settings(prior)[:3]
    kinetic, statistic, _ = run_flat(rules.ENERGY, (weight, momentum, inv_mass), terms, backend)
    return kinetic + float(energy_coefficient(*terms)) * statistic


def keep_or_restore_(live: Buffer, saved: Buffer, accept: bool, *, backend: str = "auto") -> None:
    """Copies ``live`` to ``saved`` if ``accept``, and ``saved`` to ``live`` if not."""
    run_flat(rules.KEEP_OR_RESTORE, (live, saved), (accept,), backend)


def metropolis_(
    weight: Buffer,
    saved: Buffer,
    momentum: Buffer,
    inv_mass: Buffer | None = None,
    *,
    loss: float,
    start_energy: float,
    uniform: float,
    prior: Prior = _FLAT,
    backend: str = "auto",
) -> bool:
    """Keeps ``weight`` in ``saved``, or restores it from there; returns whether it was kept.

    ``loss`` is the negative log likelihood at ``weight``, ``start_energy`` the loss plus
    :func:`energy` at the trajectory's start, and ``uniform`` a draw from [0, 1). An energy that
    is not finite is a rejection.
    """
    check_range(0, 1, uniform=uniform)
    checked((0, 1), weight=weight, saved=saved, momentum=momentum, inv_mass=inv_mass)
    end = float(loss) + energy(weight, momentum, inv_mass, prior=prior, backend=backend)
    accept = math.isfinite(end) and bool(uniform < math.exp(min(float(start_energy) - end, 0.0)))
    keep_or_restore_(weight, saved, accept, backend=backend)
    return accept
