"""``fit(..., method="exact")``: a warm start, a warm-up, then draws of several chains."""

from __future__ import annotations

import math

import numpy as np
import torch

from softleap._support.files import section, under
from softleap._support.seeding import seeded
from softleap.fitting.exact import native
from softleap.fitting.exact.blocks import make_blocks, selector
from softleap.fitting.exact.length import Length
from softleap.fitting.exact.pace import Pace
from softleap.fitting.exact.plan import (
    DEFAULT_CHAINS,
    DEFAULT_DRAWS,
    MOST_DRAWS,
    STEP_LIMITS,
    is_single_layer,
    make_plan,
)
from softleap.fitting.exact.potential import NativePotential, ReplayedPotential, fastest_potential
from softleap.fitting.exact.recorder import Recorder
from softleap.fitting.exact.warm_start import warm_start
from softleap.fitting.finish import monitored
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options, Report, State
from softleap.fitting.scoring import Predictor
from softleap.mcmc.hyperparameters import Array
from softleap.mcmc.native import NativeTrajectory
from softleap.mcmc.transition import Chains, Settings
from softleap.posterior import diagnostics
from softleap.posterior.store import DrawStore

# A network's curvature drifts after warm-up, and a single layer's extra steps are nearly free.
_TARGET_ACCEPT, _SINGLE_LAYER_TARGET_ACCEPT = 0.85, 0.9
_GATED_TARGET_ACCEPT = 0.95  # a gate trades size with its weights, and their curvature follows
_CHEAP_SHARE = 0.15  # of the budget: for so little, a fit goes on to the default number of draws
_MILESTONES = 25
_SCORED_DRAWS = 8  # of each chain, at a milestone
_ADVANCE_SECONDS = 0.005  # of each chain's work, between looks at signals and progress


class ExactSampler:
    """Unless ``draws`` is given, it goes on until the chains have mixed or its budget is spent."""

    def __init__(self, problem: Problem, options: Options, state: State | None) -> None:
        count = options.chains or DEFAULT_CHAINS
        if options.draws:
            problem.new_store(count, options.draws)  # refused now, if at all
        self._problem = problem = problem.with_fixed_data()
        self._options, self._network = options, native.describe(problem)
        network = self._network
        weights = [torch.stack([w.detach()] * count).contiguous() for w in problem.model.weights]
        may_be_native = native.runs_natively(problem, network, options.backend)
        self._potential = potential = fastest_potential(
            problem, weights, network if may_be_native else None
        )
        self._weights = potential.weights
        self._is_native = isinstance(potential, NativePotential)
        self._plan = plan = make_plan(
            problem, network if self._is_native else None, isinstance(potential, ReplayedPotential)
        )
        self._gates = selector(problem, network) if plan.gated_cost else None

        room = options.draws or problem.affordable_draws(count, MOST_DRAWS)
        self._goal = options.draws or min(plan.first_draws, room)
        self._thinning = 1 if options.draws else plan.first_draws // self._goal
        usual = min(max(options.draws, 150), plan.warmup) if options.draws else plan.warmup
        warmup, self._spent, self._closed = options.warmup or usual, 0.0, 0.0
        if state is not None:
            warmup, self._thinning = state.plain["warmup"], state.plain["thinning"]
            self._goal = options.draws or state.plain["reached"]["draws"]
            self._spent, self._closed = state.plain["spent"], state.plain["closed"]
        self.train_nll = math.nan

        single = is_single_layer(problem)
        accept = _SINGLE_LAYER_TARGET_ACCEPT if single else _TARGET_ACCEPT
        if network is not None and network.gates is not None:
            accept = _GATED_TARGET_ACCEPT
        self._settings = Settings(
            backend=options.backend,
            warmup=warmup,
            target_accept=options.target_accept or accept,
            max_leapfrog_steps=plan.most_steps,
            temperature=options.temperature or 1.0,
            pooled=single,
        )
        blocks, trajectory = make_blocks(problem, network, self._weights), None
        if isinstance(potential, NativePotential):
            trajectory = NativeTrajectory(potential.target, blocks)
        self._sigma = np.tile(problem.noise.start, (count, 1))
        terms = self._sigma.shape[1]
        self._chains = Chains(blocks, self._settings, options.seed, count, terms, trajectory)
        self._pace = Pace(problem, self._chains, self._sigma)
        is_very_cheap = self._is_native and not single and plan.most_steps == STEP_LIMITS[1]
        self._length = Length(problem, self._chains, is_very_cheap and not options.draws)
        store = problem.new_store(count, room)
        if state is not None:
            store.load_state_dict(section(state.tensors, "store"))
        self._recorder = Recorder(problem, store, self._weights, self._goal * self._thinning)
        self._milestone = math.ceil((warmup + plan.first_draws) / _MILESTONES)
        if options.draws:
            self._milestone = math.ceil(self.steps / _MILESTONES)
        if state is not None:
            self._chains.load_state_dict(section(state.tensors, "chains"), state.plain["chains"])
            self._recorder.restore(state.plain["recorder"])
            self._length.restore(state.plain["length"])
            self._pace.restore(state.plain["pace"])
            self._sigma[...] = state.plain["sigma"]
            self._potential.set_noise(self._sigma)

    @property
    def steps(self) -> int:
        return self._settings.warmup + self._goal * self._thinning

    @property
    def step(self) -> int:
        return self._chains.transitions

    @property
    def phase(self) -> str:
        return "sampling" if self.step > self._settings.warmup else "warm-up"

    @property
    def at_milestone(self) -> bool:
        return self.step == self.steps or self.step % self._milestone == 0

    @property
    def may_stop(self) -> bool:
        return self.phase == "sampling"

    def advance(self) -> None:
        if not self.step:
            with seeded(self._options.seed, self._problem.model.device):
                warm_start(self._potential, self._network, self._settings.backend)
        end = min(self.steps, (self.step // self._milestone + 1) * self._milestone)
        stretch = _ADVANCE_SECONDS / self._plan.cost(self._chains.mean_steps)
        for _ in range(min(end - self.step, math.ceil(stretch))):
            terms = self._transition()
        nll = self._problem.noise.nll(terms, self._sigma).mean()
        self.train_nll = float(nll) / self._problem.data.size
        if self.step == self.steps and not self._options.draws:
            self._goal = self._next_goal()

    def _transition(self) -> Array:
        done, settings, noise = self.step, self._settings, self._problem.noise
        verify = not self._is_native and done in (0, settings.warmup)
        outcome = self._chains.transition(self._potential, verify)
        if (gates := self._gates) is not None:
            self._closed = 1 - float(outcome.nonzero[gates].sum()) / self._weights[gates].numel()
        self._spent += self._plan.cost(outcome.leapfrog_steps, self._closed)
        if noise.is_inferred:
            sigma = noise.redrawn(self._sigma, outcome.terms, outcome.rng, settings.temperature)
            # A warm start may interpolate the data, and a noise near 0 recovers very slowly.
            floor = 0.1 * (1 - 5 * done / settings.warmup)
            self._sigma = np.maximum(sigma, floor * noise.start) if floor > 0 else sigma
            self._potential.set_noise(self._sigma)
        self._pace.follow(self._sigma)
        self._length.observe()
        if not outcome.warming_up:
            keep = (done - settings.warmup + 1) % self._thinning == 0
            self._recorder.observe(outcome, self._sigma, keep)
        return outcome.terms

    def _next_goal(self) -> int:
        """The draws to reach before the next look at the diagnostics; the same ones to stop."""
        plan, goal, store = self._plan, self._goal, self._recorder.flush()
        each, most = self._draw_cost(), self._most_draws()
        if goal < DEFAULT_DRAWS <= most and DEFAULT_DRAWS * each <= _CHEAP_SHARE * plan.budget:
            return DEFAULT_DRAWS
        if most < 1.1 * goal:
            return goal
        with torch.no_grad(), seeded(self._options.seed, self._problem.model.device):
            ensemble = Predictor(self._problem).ensemble(store.rectangle()[0])
            has_mixed = diagnostics.has_mixed(monitored(self._problem, ensemble))
        if has_mixed:
            return goal
        self._length.lengthen()
        return min(2 * goal, self._most_draws())

    def _draw_cost(self) -> float:
        return self._thinning * self._plan.cost(self._chains.mean_steps, self._closed)

    def _most_draws(self) -> int:
        more = max(self._plan.budget - self._spent, 0) / self._draw_cost()
        return min(self._recorder.store.capacity, self._goal + int(more))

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
            "reached": {"draws": self._goal},
            "spent": self._spent,
            "closed": self._closed,
            "warmup": self._settings.warmup,
            "thinning": self._thinning,
            "chains": chains,
            "recorder": self._recorder.to_plain(),
            "length": self._length.to_plain(),
            "pace": self._pace.to_plain(),
            "sigma": self._sigma.tolist(),
        }
        return State(under("chains", tensors) | under("store", store.state_dict()), plain)
