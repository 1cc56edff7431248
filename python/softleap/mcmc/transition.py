"""One exact transition of non-smooth HMC, for one chain or for several in lockstep."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from softleap.mcmc import correlations, geometry, warmup
from softleap.mcmc.geometry import Block
from softleap.mcmc.hyperparameters import Array, Hyperparameters
from softleap.mcmc.phase_space import PhaseSpace
from softleap.mcmc.trajectory import Leap, Target, Trajectory
from softleap.priors import SpikeSlab

__all__ = ["Chains", "Outcome", "Settings", "Target"]

DIVERGENCE = 1000.0  # an energy error beyond which the integrator has plainly blown up
_STEP_JITTER = 0.2
_LENGTH_JITTER = 0.5
# Under a dense mass every direction is the widest, and rejections would leave all correlated.
_DENSE_STRETCH = 1.25
_ROUNDINGS = 64  # by which two sums of the same terms may differ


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
    pooled: bool = False  # all chains have one posterior with one mode, so they share a dense mass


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
        self,
        blocks: Sequence[Block],
        settings: Settings,
        seed: int,
        count: int = 1,
        terms: int = 1,
        trajectory: Trajectory | None = None,
    ) -> None:
        self.blocks, self.settings, self.seed, self.count = blocks, settings, seed, count
        sizes = [block.weight.numel() // count for block in blocks]
        priors, hyper_scales = [b.prior for b in blocks], [b.hyper_scale for b in blocks]
        self.hyper = Hyperparameters(priors, sizes, hyper_scales, count, [b.rarity for b in blocks])
        self.attempts = 0  # keys the noise
        self.transitions = 0  # completed since warm-up began
        self.tunings = [warmup.Tuning(0.25 / sum(sizes) ** 0.25) for _ in range(count)]
        self.most_steps = settings.max_leapfrog_steps / (1 + _LENGTH_JITTER)
        self.mean_steps = min(warmup.FIRST_LEAPFROG_STEPS, self.most_steps)
        self._frozen = settings.force == "frozen"
        # A given step size is in the weights' units, and the paper's algorithm has unit mass.
        self._adapts_mass = settings.step_size is None and not self._frozen
        self._space = trajectory or PhaseSpace(blocks, count, terms, settings.backend, self._frozen)
        self._readout = self._space.readout
        draws = warmup.longest_window(settings.warmup) * (count if settings.pooled else 1)
        self.correlations = correlations.Correlations(blocks, count, settings.pooled)
        # Zeros would hide the correlations, and a dense mass cannot move their latents.
        is_sparse = any(isinstance(prior, SpikeSlab) for prior in priors)
        self.takes_root = self._adapts_mass and not is_sparse
        self._may_be_dense = self.takes_root and correlations.suits(blocks, count, draws)
        self._rng = np.random.Generator(np.random.Philox(key=seed))
        self._rng_state: Any = self._rng.bit_generator.state

    def transition(self, target: Target, verify: bool = False) -> Outcome:
        """Propose, decide, redraw the hyperparameters and adapt.

        An exception leaves the weights as they were. ``verify`` spends one more evaluation to
        refuse a target that is not deterministic; it is for trajectories that switch no weight.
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

        settings, root = self.settings, self.correlations.root if self.takes_root else None
        warming_up = self.transitions < settings.warmup
        leap = Leap(self.seed, self.attempts, steps, step_size, settings.temperature, root)
        learns = warming_up or self.transitions == 0
        observe = (lambda grads: self._learn_from(grads, target.grad_scale)) if learns else None
        if verify:
            readout.device_repeat.copy_(target.evaluate()[0])
        self._space.propose(target, self.hyper, leap, observe)
        try:
            readout.fetch()
            if verify:
                precision = max(torch.finfo(block.weight.dtype).eps for block in self.blocks)
                _require_same(readout.repeat, readout.terms[0], precision)
            before, after = self._energies(target)
            errors = list(map(_energy_error, before, after))
            accept_prob = [math.exp(-max(error, 0.0)) for error in errors]
            accepted = list(map(operator.lt, uniforms, accept_prob))
        except BaseException:
            self._space.settle([False] * self.count)
            raise
        self._space.settle(accepted)
        (start_terms, terms), sums = readout.terms.copy(), readout.sums[1].copy()
        if not all(accepted):
            for chain in range(self.count):
                if not accepted[chain]:
                    terms[chain], sums[:, chain] = start_terms[chain], readout.sums[0, :, chain]
                    after[chain] = before[chain]

        statistic, nonzero = sums[..., 1], sums[..., 2]
        self.hyper.draw(rng, statistic, nonzero, self.settings.temperature)
        if warming_up:
            self._adapt(accept_prob, target)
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

    def scale_step_sizes(self, factors: Array) -> None:
        """Follow a quantity that trajectories hold fixed, such as the noise: give the ratio of
        its new value to its last. The step then depends on it alone, which keeps the chain exact.
        """
        for tuning, factor in zip(self.tunings, factors.tolist(), strict=True):
            if 0 < factor < math.inf:
                tuning.scale_step_size(factor)

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that the next transition depends on: tensors (not copies), and values for JSON."""
        tensors = {
            f"{row}.{key}": value
            for row, block in enumerate(self.blocks)
            for key, value in {"weight": block.weight, **block.state}.items()
        }
        dense = self.correlations
        if dense.draws:
            tensors["window"] = torch.tensor(dense.draws, dtype=torch.float64)
        if dense.root is not None:
            tensors["root"] = dense.root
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
        own = {k: v for k, v in self.state_dict()[0].items() if k not in ("window", "root")}
        for key, value in own.items():
            if key not in tensors or tensors[key].shape != value.shape:
                raise ValueError(f"the state is of other chains: its {key!r} does not fit")
        for key, value in own.items():
            value.copy_(tensors[key])
        self.correlations.set_root(tensors.get("root"))
        window = tensors["window"].tolist() if "window" in tensors else []
        self.correlations.draws = tuple(map(tuple, window))
        self.seed, self.mean_steps = plain["seed"], plain["mean_steps"]
        self.attempts, self.transitions = plain["attempts"], plain["transitions"]
        self.tunings = [warmup.Tuning(**tuning) for tuning in plain["tunings"]]
        self.hyper.scale[...], self.hyper.inclusion[...] = plain["scale"], plain["inclusion"]
        self._rng_state = np.random.Philox(key=self.seed).state

    def _energies(self, target: Target) -> list[list[float]]:
        """Each chain's Hamiltonian before and after the trajectory, with the true kinked prior."""
        readout = self._readout
        with np.errstate(all="ignore"):
            potential = np.vecdot(readout.terms, target.term_weights)
            potential += np.vecdot(readout.statistic.mT, self.hyper.coefficient.T)
            total = potential / self.settings.temperature + np.add.reduce(readout.kinetic, 1)
        energies: list[list[float]] = total.tolist()
        return energies

    def _learn_from(self, grads: list[Tensor], grad_scale: float) -> None:
        settings = self.settings
        if self.transitions == 0 and self._frozen and isinstance(self._space, PhaseSpace):
            self._space.set_anchor(grads, grad_scale, self.hyper)
        if self.transitions == 0 and self._adapts_mass:
            geometry.guess_mass(self.blocks, grads, *self._tempered(grad_scale))
        if self.transitions >= settings.warmup:
            return
        window = warmup.window(self.transitions, settings.warmup)
        count = self.transitions - window.start + 1
        if self._may_be_dense:
            self.correlations.observe(grads)
            return
        self._readout.device_deviation.copy_(
            geometry.observe(self.blocks, grads, count, self.count)
        )
        if count == len(window) and self._space.coasts:
            crossing = geometry.crossing_time(self.blocks, self.hyper.threshold, self.count)
            self._readout.device_crossing.copy_(crossing)

    def _tempered(self, grad_scale: float) -> tuple[float, Array]:
        temperature = self.settings.temperature
        return grad_scale / temperature, self.hyper.information(temperature)

    def _adapt(self, accept_prob: list[float], target: Target) -> None:
        settings = self.settings
        window = warmup.window(self.transitions, settings.warmup)
        count = self.transitions - window.start + 1
        deviations, last = self._readout.deviation.tolist(), window.stop == settings.warmup
        for tuning, accept, along in zip(self.tunings, accept_prob, deviations, strict=True):
            tuning.adapt_width(along, count)
            if settings.step_size is None:
                tuning.adapt_step_size(settings.target_accept - accept, count, len(window), last)
        if count < len(window):
            return
        variances = [tuning.widest_variance for tuning in self.tunings]
        if self._may_be_dense:
            variances = self.correlations.widest_variances()
            if self.correlations.root is not None:
                variances = [_DENSE_STRETCH**2 * variance for variance in variances]
        self._adapt_length(variances)
        if self._adapts_mass and not last:
            self._adapt_mass(target)
        geometry.forget(self.blocks)
        self.correlations.draws = ()

    def _adapt_length(self, variances: list[float]) -> None:
        steps = warmup.adapted_leapfrog_steps(
            variances, self._readout.crossing.tolist(), self.step_size.tolist(), self.mean_steps
        )
        self.mean_steps = min(steps, self.most_steps)

    def _adapt_mass(self, target: Target) -> None:
        tempered = self._tempered(target.grad_scale)
        if not self._may_be_dense:
            geometry.estimate_mass(self.blocks, *tempered, self._space.curvatures(target))
            return
        was_dense = self.correlations.root is not None
        if all(self.correlations.estimate_mass(*tempered)) and not was_dense:
            # All directions are now about 1 wide, and the long trajectories can end at once.
            for tuning in self.tunings:
                tuning.step_size = max(tuning.step_size, 0.5 / self.correlations.size**0.25)
            self._adapt_length([1.0] * self.count)


def _energy_error(before: float, after: float) -> float:
    return after - before if math.isfinite(after) and not math.isnan(before) else math.inf


def _require_same(first: Array, second: Array, precision: float) -> None:
    if not np.allclose(first, second, rtol=_ROUNDINGS * precision, atol=0, equal_nan=True):
        raise ValueError(
            f"the loss is not deterministic: the same weights gave {first.sum():.8g} and then "
            f"{second.sum():.8g}. An exact sampler needs all the data in every call and no "
            "dropout (call model.eval()); for minibatches use StochasticNSHMC"
        )
