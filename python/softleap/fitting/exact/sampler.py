"""``fit(..., method="exact")``: a warm start, a warm-up, then draws of several chains."""

from __future__ import annotations

import math

import numpy as np
import torch

from softleap._support.files import section, under
from softleap._support.seeding import seeded
from softleap.fitting.exact.potential import fastest_potential
from softleap.fitting.exact.recorder import Recorder
from softleap.fitting.exact.warm_start import warm_start
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options, Report, State
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.transition import Chains, Settings
from softleap.posterior.store import DrawStore

DEFAULT_CHAINS = 4
DEFAULT_DRAWS = 1000
# The work of one forward pass over the data, up to which "auto" samples exactly.
COST_LIMIT = 6e6
# A single layer needs about a tenth of a network's gradients per draw.
_SINGLE_LAYER_ALLOWANCE = 10
_WORK_PER_BYTE = 4
_WORK_PER_TRAJECTORY = 1e8  # in multiply-adds of one chain's forward passes
_WORK_PER_TENSOR = 5e4  # the fixed cost of a layer's operations, in the same unit
_MILESTONES = 25
_SCORED_DRAWS = 8  # of each chain, at a milestone


def _work(problem: Problem) -> float:
    """Of one forward pass over all the data, in multiply-adds. In narrow layers, moving the
    activations takes longer than the arithmetic."""
    return problem.data.size * (problem.model.row_cost + _WORK_PER_BYTE * problem.model.row_bytes)


def is_affordable(problem: Problem) -> bool:
    allowance = _SINGLE_LAYER_ALLOWANCE if len(problem.model.sampled) <= 2 else 1
    source = problem.data.source
    return _work(problem) <= allowance * COST_LIMIT and not (source.random or source.is_ragged)


def _settings(problem: Problem, options: Options, warmup: int) -> Settings:
    # A network always has a direction too slow to cross, so its trajectories take all they are
    # allowed. Cheap gradients are allowed more, which ill-conditioned regressions need.
    work = _work(problem) + _WORK_PER_TENSOR * len(problem.model.sampled)
    return Settings(
        backend=options.backend,
        warmup=warmup,
        target_accept=options.target_accept or Settings.target_accept,
        max_leapfrog_steps=int(np.clip(_WORK_PER_TRAJECTORY / work, 128, 1024)),
        temperature=options.temperature or 1.0,
    )


class ExactSampler:
    def __init__(self, problem: Problem, options: Options, state: State | None) -> None:
        count = options.chains or DEFAULT_CHAINS
        transitions = options.draws or DEFAULT_DRAWS
        draws = options.draws or problem.affordable_draws(count, transitions)
        self._thinning = transitions // draws
        warmup = options.warmup or min(max(transitions, 150), 500)
        if state is not None:
            warmup, self._thinning = state.plain["warmup"], state.plain["thinning"]
        store = problem.new_store(count, draws)
        self._problem = problem = problem.with_fixed_data()
        self._options, self._settings = options, _settings(problem, options, warmup)
        self.steps, self.train_nll = warmup + draws * self._thinning, math.nan

        sampled = problem.model.sampled
        weights = [torch.stack([s.value.detach()] * count).contiguous() for s in sampled]
        self._potential = fastest_potential(problem, weights)
        self._weights = self._potential.weights
        blocks = [
            Block(s.name, weight, s.prior, s.hyper_scale, initial_state(weight))
            for s, weight in zip(sampled, self._weights, strict=True)
        ]
        self._sigma = np.tile(problem.noise.start, (count, 1))
        self._chains = Chains(blocks, self._settings, options.seed, count, self._sigma.shape[1])
        if state is not None:
            store.load_state_dict(section(state.tensors, "store"))
        self._recorder = Recorder(problem, store, self._weights, draws * self._thinning)
        if state is not None:
            self._chains.load_state_dict(section(state.tensors, "chains"), state.plain["chains"])
            self._recorder.restore(state.plain["recorder"])
            self._sigma[...] = state.plain["sigma"]
            self._potential.set_noise(self._sigma)

    @property
    def step(self) -> int:
        return self._chains.transitions

    @property
    def phase(self) -> str:
        return "sampling" if self.step > self._settings.warmup else "warm-up"

    @property
    def at_milestone(self) -> bool:
        return self.step == self.steps or self.step % math.ceil(self.steps / _MILESTONES) == 0

    @property
    def may_stop(self) -> bool:
        return self.phase == "sampling"

    def advance(self) -> None:
        done, settings, noise = self.step, self._settings, self._problem.noise
        if not done:
            with seeded(self._options.seed, self._problem.model.device):
                warm_start(self._potential, settings.backend)
        outcome = self._chains.transition(self._potential, verify=done in (0, settings.warmup))
        if noise.is_inferred:
            sigma = noise.redrawn(self._sigma, outcome.terms, outcome.rng, settings.temperature)
            # A warm start may interpolate the data, and a noise near 0 recovers very slowly.
            floor = 0.1 * (1 - 5 * done / settings.warmup)
            self._sigma = np.maximum(sigma, floor * noise.start) if floor > 0 else sigma
            self._potential.set_noise(self._sigma)
        if self._options.progress or self.at_milestone:
            nll = noise.nll(outcome.terms, self._sigma).mean()
            self.train_nll = float(nll) / self._problem.data.size
        if not outcome.warming_up:
            keep = (done - settings.warmup + 1) % self._thinning == 0
            self._recorder.observe(outcome, self._sigma, keep)

    def latest(self) -> DrawStore:
        if any((store := self._recorder.flush()).counts):
            return store.rectangle(last=_SCORED_DRAWS)[0]
        by_chain = zip(*self._weights, strict=True)
        return self._problem.store_of(list(zip(by_chain, self._sigma, strict=True)))

    def report(self) -> Report:
        report = self._recorder.report(self._settings.temperature)
        report.settings = {
            "warm-up": self._settings.warmup,
            "step size": float(np.median(self._chains.step_size)),
            "leapfrog steps": round(self._chains.mean_steps),
            "thinning": self._thinning,
            "chains run": self._potential.name,
        }
        return report

    def state(self) -> State:
        store, (tensors, chains) = self._recorder.flush(), self._chains.state_dict()
        plain = {
            "reached": {"draws": store.capacity},
            "warmup": self._settings.warmup,
            "thinning": self._thinning,
            "chains": chains,
            "recorder": self._recorder.to_plain(),
            "sigma": self._sigma.tolist(),
        }
        return State(under("chains", tensors) | under("store", store.state_dict()), plain)
