"""One exact transition of non-smooth HMC, for one chain or for several in lockstep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from softleap.optim import geometry, warmup
from softleap.optim.geometry import Block
from softleap.optim.hyperparameters import Array, Hyperparameters
from softleap.optim.phase_space import PhaseSpace

DIVERGENCE = 1000.0  # an energy error beyond which the integrator has plainly blown up
_STEP_JITTER = 0.2
_LENGTH_JITTER = 0.5
_ROUNDINGS = 64  # by which two sums of the same terms may differ


class Target(Protocol):
    """The negative log likelihood at the weights as they now are: a weighted sum of terms."""

    term_weights: Array  # (chains, terms)
    grad_scale: float  # turns the gradients given into those of that sum

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        """The terms and the gradients. Both need last only until the next call."""

    def gradient(self) -> list[Tensor]: ...


@dataclass(frozen=True)
class Settings:
    step_size: float | None = None
    leapfrog_steps: int | None = None
    max_leapfrog_steps: int = 1024
    warmup: int = 500
    target_accept: float = 0.8
    force: str = "proximal"
    temperature: float = 1.0
    backend: str = "auto"


@dataclass(frozen=True)
class Outcome:
    """A transition's report. Arrays have one entry per chain."""

    accepted: NDArray[np.bool_]
    accept_prob: Array
    divergent: NDArray[np.bool_]
    energy: Array  # this and the next two describe the state that was kept
    terms: Array
    nonzero: Array  # (tensors, chains)
    start_terms: Array
    step_size: Array
    leapfrog_steps: int
    warming_up: bool
    rng: np.random.Generator  # for the caller's own Gibbs steps


class Chains:
    """Chains that move ``blocks`` in place. They keep no energy or gradient between transitions,
    so the weights, the data and the hyperparameters are all free to change there.
    """

    def __init__(self, blocks: Sequence[Block], settings: Settings, seed: int, count: int = 1):
        self.blocks, self.settings, self.seed, self.count = blocks, settings, seed, count
        sizes = [block.weight.numel() // count for block in blocks]
        priors, hyper_scales = [b.prior for b in blocks], [b.hyper_scale for b in blocks]
        self.hyper = Hyperparameters(priors, sizes, hyper_scales, count)
        self.attempts = 0  # keys the noise
        self.transitions = 0  # completed since warm-up began
        self.tunings = [warmup.Tuning(0.25 / sum(sizes) ** 0.25) for _ in range(count)]
        self._most_steps = settings.max_leapfrog_steps / (1 + _LENGTH_JITTER)
        self.mean_steps = min(warmup.FIRST_LEAPFROG_STEPS, self._most_steps)
        self._frozen = settings.force == "frozen"
        # A given step size is in the weights' units, and the paper's algorithm has unit mass.
        self._adapts_mass = settings.step_size is None and not self._frozen
        self._space = PhaseSpace(blocks, count, settings.backend, self._frozen)

    def transition(self, target: Target, verify: bool = False) -> Outcome:
        """Propose, decide, redraw the hyperparameters and adapt.

        An exception leaves the weights as they were. ``verify`` spends one more evaluation to
        refuse a target that is not deterministic.
        """
        self.attempts += 1
        rng = np.random.default_rng((self.seed, self.attempts))
        nominal = self.step_size
        step_size, steps = self._jittered_trajectory(nominal, rng)
        self._space.save()
        try:
            start, end, deviation = self._propose(target, step_size, steps, verify)
            with np.errstate(all="ignore"):
                before, after = self._energy(target, *start), self._energy(target, *end)
                error = np.where(np.isfinite(after) & ~np.isnan(before), after - before, np.inf)
                accept_prob = np.exp(-np.maximum(error, 0.0))
            accepted = rng.random(self.count) < accept_prob
        except BaseException:
            self._space.restore(np.zeros(self.count, dtype=bool))
            raise
        if not accepted.all():
            self._space.restore(accepted)

        terms, sums = (np.where(accepted[:, None], *kept) for kept in zip(end, start, strict=True))
        statistic, nonzero = sums[..., 1], sums[..., 2]
        if np.isfinite(statistic).all():
            self.hyper.draw(rng, statistic, nonzero, self.settings.temperature)
        warming_up = self.transitions < self.settings.warmup
        if warming_up:
            self._adapt(accept_prob, deviation, target.grad_scale)
        self.transitions += 1
        return Outcome(
            accepted=accepted,
            accept_prob=accept_prob,
            divergent=error > DIVERGENCE,
            energy=np.where(accepted, after, before),
            terms=terms,
            nonzero=nonzero,
            start_terms=start[0].copy(),
            step_size=nominal,
            leapfrog_steps=steps,
            warming_up=warming_up,
            rng=rng,
        )

    @property
    def step_size(self) -> Array:
        """Each chain's step size, before jitter."""
        given = self.settings.step_size
        return np.array([tuning.step_size if given is None else given for tuning in self.tunings])

    def _jittered_trajectory(self, nominal: Array, rng: np.random.Generator) -> tuple[Array, int]:
        """A fixed length would resonate with some direction's period."""
        stretch, length, rounding = rng.random(3).tolist()
        step_size = nominal * (1 + _STEP_JITTER * (2 * stretch - 1))
        steps = int(self.mean_steps * (1 + _LENGTH_JITTER * (2 * length - 1)) + rounding)
        return step_size, self.settings.leapfrog_steps or max(steps, 1)

    def _propose(
        self, target: Target, step_size: Array, steps: int, verify: bool
    ) -> tuple[tuple[Array, Array], tuple[Array, Array], Array]:
        """Run a trajectory. Returns the terms and sums at its two ends, and warm-up's reading."""
        space, settings = self._space, self.settings
        reports = [target.evaluate()[0].clone()] if verify else []
        terms, grads = target.evaluate()
        reports.append(terms.clone())
        deviation = self._learn_from(grads, target.grad_scale)

        space.begin(self.hyper, self.seed, self.attempts)
        space.integrate(
            grads, target.gradient, steps, step_size, target.grad_scale, settings.temperature
        )
        terms, grads = target.evaluate()
        sums = space.finish(grads)

        # All that the host needs crosses in one piece: its only wait for the device.
        parts = [sums.view(-1), *(t.reshape(-1) for t in (*reports, terms, *deviation))]
        host = torch.cat(parts).cpu().numpy()
        first, last = host[: sums.numel()].reshape(sums.shape)
        width, used = terms.numel(), sums.numel() + terms.numel() * (len(reports) + 1)
        *starts, end = host[sums.numel() : used].reshape(-1, self.count, width // self.count)
        if verify:
            _require_same(starts[0], starts[1], max(torch.finfo(t.dtype).eps for t in grads))
        return (starts[-1], first), (end, last), host[used:]

    def _energy(self, target: Target, terms: Array, sums: Array) -> Array:
        prior = (self.hyper.coefficient * sums[..., 1]).sum(0)
        potential = (terms * target.term_weights).sum(1) + prior
        total: Array = potential / self.settings.temperature + sums[..., 0].sum(0)
        return total

    def _learn_from(self, grads: list[Tensor], grad_scale: float) -> list[Tensor]:
        settings = self.settings
        if self.transitions == 0 and self._frozen:
            self._space.set_anchor(grads, grad_scale, self.hyper)
        if self.transitions == 0 and self._adapts_mass:
            geometry.guess_mass(self.blocks, grads, *self._tempered(grad_scale))
        if self.transitions >= settings.warmup:
            return []
        count = self.transitions - warmup.window(self.transitions, settings.warmup).start + 1
        return [geometry.observe(self.blocks, grads, count, self.count)]

    def _tempered(self, grad_scale: float) -> tuple[float, Array]:
        temperature = self.settings.temperature
        return grad_scale / temperature, self.hyper.information(temperature)

    def _adapt(self, accept_prob: Array, deviation: Array, grad_scale: float) -> None:
        settings = self.settings
        window = warmup.window(self.transitions, settings.warmup)
        count = self.transitions - window.start + 1
        for tuning, accept, along in zip(self.tunings, accept_prob, deviation, strict=True):
            tuning.adapt_width(float(along), count)
            if settings.step_size is None:
                tuning.adapt_step_size(settings.target_accept - float(accept), count, len(window))
        if count < len(window):
            return
        self.mean_steps = warmup.adapted_leapfrog_steps(
            [tuning.widest_variance for tuning in self.tunings],
            self.step_size.tolist(),
            self.mean_steps,
            self._most_steps,
        )
        if self._adapts_mass and window.stop < settings.warmup:
            geometry.estimate_mass(self.blocks, *self._tempered(grad_scale))
        geometry.forget(self.blocks)


def _require_same(first: Array, second: Array, precision: float) -> None:
    if not np.allclose(first, second, rtol=_ROUNDINGS * precision, atol=0, equal_nan=True):
        raise ValueError(
            f"the loss is not deterministic: the same weights gave {first.sum():.8g} and then "
            f"{second.sum():.8g}. An exact sampler needs all the data in every call and no "
            "dropout (call model.eval()); for minibatches use StochasticNSHMC"
        )
