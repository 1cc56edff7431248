"""One exact transition of non-smooth HMC, for one chain or for several in lockstep."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from softleap.mcmc import geometry, warmup
from softleap.mcmc.geometry import Block
from softleap.mcmc.hyperparameters import Array, Hyperparameters
from softleap.mcmc.phase_space import PhaseSpace, Readout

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


class Outcome(NamedTuple):
    """A transition's report. Most fields have one entry per chain."""

    accepted: list[bool]
    accept_prob: list[float]
    divergent: list[bool]
    energy: list[float]  # this and the next two describe the state that was kept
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

    def __init__(
        self, blocks: Sequence[Block], settings: Settings, seed: int, count: int = 1, terms: int = 1
    ) -> None:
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
        self._readout = Readout(len(blocks), count, terms, blocks[0].weight.device)
        self._space = PhaseSpace(blocks, count, settings.backend, self._frozen, self._readout)
        self._rng = np.random.Generator(np.random.Philox(key=seed))
        self._rng_state: Any = self._rng.bit_generator.state

    def transition(self, target: Target, verify: bool = False) -> Outcome:
        """Propose, decide, redraw the hyperparameters and adapt.

        An exception leaves the weights as they were. ``verify`` spends one more evaluation to
        refuse a target that is not deterministic.
        """
        self.attempts += 1
        # Like the kernels' noise, the host's is a function of the seed and a counter.
        self._rng_state["state"]["counter"][-1] = self.attempts
        rng, readout = self._rng, self._readout
        rng.bit_generator.state = self._rng_state
        stretch, length, rounding, *uniforms = rng.random(3 + self.count).tolist()
        # A fixed length would resonate with some direction's period.
        nominal = self.step_size
        step_size = nominal * (1 + _STEP_JITTER * (2 * stretch - 1))
        steps = int(self.mean_steps * (1 + _LENGTH_JITTER * (2 * length - 1)) + rounding)
        steps = self.settings.leapfrog_steps or max(steps, 1)

        self._space.save()
        try:
            self._propose(target, step_size, steps, verify)
            before, after = self._energies(target)
            errors = list(map(_energy_error, before, after))
            accept_prob = [math.exp(-max(error, 0.0)) for error in errors]
            accepted = list(map(operator.lt, uniforms, accept_prob))
        except BaseException:
            self._space.restore([False] * self.count)
            raise
        (start_terms, terms), sums = readout.terms.copy(), readout.sums[1].copy()
        if not all(accepted):
            self._space.restore(accepted)
            for chain in range(self.count):
                if not accepted[chain]:
                    terms[chain], sums[:, chain] = start_terms[chain], readout.sums[0, :, chain]
                    after[chain] = before[chain]

        statistic, nonzero = sums[..., 1], sums[..., 2]
        self.hyper.draw(rng, statistic, nonzero, self.settings.temperature)
        warming_up = self.transitions < self.settings.warmup
        if warming_up:
            self._adapt(accept_prob, target.grad_scale)
        self.transitions += 1
        return Outcome(
            accepted=accepted,
            accept_prob=accept_prob,
            divergent=[error > DIVERGENCE for error in errors],
            energy=after,
            terms=terms,
            nonzero=nonzero,
            start_terms=start_terms,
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

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that the next transition depends on: tensors (not copies), and values for JSON."""
        tensors = {
            f"{row}.{key}": value
            for row, block in enumerate(self.blocks)
            for key, value in {"weight": block.weight, **block.state}.items()
        }
        plain = {
            "seed": self.seed,
            "attempts": self.attempts,
            "transitions": self.transitions,
            "mean_steps": self.mean_steps,
            "tunings": [asdict(tuning) for tuning in self.tunings],
            "scale": self.hyper.scale.tolist(),
            "inclusion": self.hyper.inclusion.tolist(),
        }
        return tensors, plain

    @torch.no_grad()
    def load_state_dict(self, tensors: Mapping[str, Tensor], plain: Mapping[str, Any]) -> None:
        """Go on, to the same bits, from the ``state_dict`` of chains that were built alike."""
        own = self.state_dict()[0]
        for key, value in own.items():
            if key not in tensors or tensors[key].shape != value.shape:
                raise ValueError(f"the state is of other chains: its {key!r} does not fit")
        for key, value in own.items():
            value.copy_(tensors[key])
        self.seed, self.mean_steps = plain["seed"], plain["mean_steps"]
        self.attempts, self.transitions = plain["attempts"], plain["transitions"]
        self.tunings = [warmup.Tuning(**tuning) for tuning in plain["tunings"]]
        self.hyper.scale[...], self.hyper.inclusion[...] = plain["scale"], plain["inclusion"]
        self._rng_state = np.random.Philox(key=self.seed).state

    def _propose(self, target: Target, step_size: Array, steps: int, verify: bool) -> None:
        """Run a trajectory, and bring the readout to the host."""
        space, readout = self._space, self._readout
        if verify:
            readout.device_repeat.copy_(target.evaluate()[0])
        terms, grads = target.evaluate()
        readout.device_terms[0].copy_(terms)
        self._learn_from(grads, target.grad_scale)
        space.begin(self.hyper, self.seed, self.attempts)
        space.integrate(
            grads, target.gradient, steps, step_size, target.grad_scale, self.settings.temperature
        )
        terms, grads = target.evaluate()
        readout.device_terms[1].copy_(terms)
        space.finish(grads)
        readout.fetch()
        if verify:
            precision = max(torch.finfo(grad.dtype).eps for grad in grads)
            _require_same(readout.repeat, readout.terms[0], precision)

    def _energies(self, target: Target) -> list[list[float]]:
        """Each chain's Hamiltonian before and after the trajectory, with the true kinked prior."""
        readout = self._readout
        with np.errstate(all="ignore"):
            potential = (readout.terms * target.term_weights).sum(2)
            potential += (readout.statistic * self.hyper.coefficient).sum(1)
            total = potential / self.settings.temperature + readout.kinetic.sum(1)
        energies: list[list[float]] = total.tolist()
        return energies

    def _learn_from(self, grads: list[Tensor], grad_scale: float) -> None:
        settings = self.settings
        if self.transitions == 0 and self._frozen:
            self._space.set_anchor(grads, grad_scale, self.hyper)
        if self.transitions == 0 and self._adapts_mass:
            geometry.guess_mass(self.blocks, grads, *self._tempered(grad_scale))
        if self.transitions >= settings.warmup:
            return
        window = warmup.window(self.transitions, settings.warmup)
        count = self.transitions - window.start + 1
        self._readout.device_deviation.copy_(
            geometry.observe(self.blocks, grads, count, self.count)
        )
        if count == len(window):
            crossing = geometry.crossing_time(self.blocks, self.hyper.threshold, self.count)
            self._readout.device_crossing.copy_(crossing)

    def _tempered(self, grad_scale: float) -> tuple[float, Array]:
        temperature = self.settings.temperature
        return grad_scale / temperature, self.hyper.information(temperature)

    def _adapt(self, accept_prob: list[float], grad_scale: float) -> None:
        settings = self.settings
        window = warmup.window(self.transitions, settings.warmup)
        count = self.transitions - window.start + 1
        deviations = self._readout.deviation.tolist()
        for tuning, accept, along in zip(self.tunings, accept_prob, deviations, strict=True):
            tuning.adapt_width(along, count)
            if settings.step_size is None:
                tuning.adapt_step_size(settings.target_accept - accept, count, len(window))
        if count < len(window):
            return
        variances = [tuning.widest_variance for tuning in self.tunings]
        steps = warmup.adapted_leapfrog_steps(
            variances, self._readout.crossing.tolist(), self.step_size.tolist(), self.mean_steps
        )
        self.mean_steps = min(steps, self._most_steps)
        if self._adapts_mass and window.stop < settings.warmup:
            geometry.estimate_mass(self.blocks, *self._tempered(grad_scale))
        geometry.forget(self.blocks)


def _energy_error(before: float, after: float) -> float:
    return after - before if math.isfinite(after) and not math.isnan(before) else math.inf


def _require_same(first: Array, second: Array, precision: float) -> None:
    if not np.allclose(first, second, rtol=_ROUNDINGS * precision, atol=0, equal_nan=True):
        raise ValueError(
            f"the loss is not deterministic: the same weights gave {first.sum():.8g} and then "
            f"{second.sum():.8g}. An exact sampler needs all the data in every call and no "
            "dropout (call model.eval()); for minibatches use StochasticNSHMC"
        )
