"""``fit(..., method="minibatch")``: chains of the approximate sampler, one after another."""

from __future__ import annotations

import math
from dataclasses import asdict

import torch

from softleap._support import files
from softleap._support.files import section, under
from softleap.fitting.minibatch.chain import Chain, moving_tensors
from softleap.fitting.minibatch.extension import extended
from softleap.fitting.minibatch.plan import Plan, make_plan
from softleap.fitting.problem import Problem
from softleap.fitting.run import CannotContinueError, Options, Report, State
from softleap.model import models
from softleap.posterior.store import DrawStore

_TRACE_POINTS = 1000


class MinibatchSampler:
    def __init__(self, problem: Problem, options: Options, state: State | None) -> None:
        self._problem, self._options = problem, options
        # The stored plan, if there is one: rounding could change a fresh one.
        plan = self._plan = Plan(**state.plain["plan"]) if state else make_plan(problem, options)
        self._store = self._new_store()
        self._steps = [0] * plan.chains
        self._traces: list[list[float]] = [[] for _ in range(plan.chains)]
        self._parked: dict[int, State] = {}  # the other chains, for a later call to continue
        self._start = files.portable(moving_tensors(problem)) if plan.chains > 1 else {}
        self._chain = Chain(problem, plan, options, 0)
        if state is not None:
            self._resume(state)

    def _new_store(self) -> DrawStore:
        plan = self._plan
        return self._problem.new_store(plan.chains, plan.draws, plan.sparsity or 0.0)

    def _resume(self, state: State) -> None:
        tensors, plain = state
        self._start, self._steps = section(tensors, "start"), list(plain["steps"])
        self._traces = plain["traces"]
        self._parked = {
            int(number): State(section(tensors, f"chain/{number}"), own)
            for number, own in plain["chains"].items()
        }
        self._store.load_state_dict(section(tensors, "store"))
        longer = extended(self._plan, self._options.epochs, self._options.draws)
        if longer != self._plan:
            if self.step < self.steps or len(self._parked) < longer.chains:
                raise CannotContinueError(
                    f"it has {self._plan.epochs} epochs and {self._plan.draws} draws, and only a "
                    "finished run that kept all its chains can be made longer"
                )
            kept = slice(self._plan.draws - longer.kept_draws, None)
            earlier = self._store.part(list(range(longer.chains)), kept)
            self._plan = longer
            self._store = self._new_store()
            self._store.load_state_dict(earlier.state_dict())
        self._take_up(plain["live"])

    def _take_up(self, number: int) -> None:
        self._chain = Chain(self._problem, self._plan, self._options, number)
        if number in self._parked:
            self._chain.restore(self._parked.pop(number))
        else:
            models.assign(self._problem.model.module, files.restored(self._start))

    @property
    def step(self) -> int:
        return sum(self._steps)

    @property
    def steps(self) -> int:
        return self._plan.chains * self._plan.steps

    @property
    def phase(self) -> str:
        return "sampling" if self._chain.step > self._plan.warmup else "warm-up"

    @property
    def train_nll(self) -> float:
        return self._chain.nll

    @property
    def at_milestone(self) -> bool:
        return self._plan.is_milestone(self._chain.step)

    @property
    def may_stop(self) -> bool:
        plan, chain = self._plan, self._chain
        is_pruned = plan.sparsity is None or chain.step >= chain.end_of_pruning
        return is_pruned and chain.number == plan.chains - 1

    def advance(self) -> None:
        steps = self._plan.steps
        if self._chain.step >= steps:
            if self._options.checkpoint:
                self._parked[self._chain.number] = self._chain.state()
            self._take_up(next(n for n, done in enumerate(self._steps) if done < steps))
        chain, before = self._chain, self._chain.step
        try:
            chain.advance(self._store)
        finally:
            self._steps[chain.number] = chain.step
        if chain.step * _TRACE_POINTS // steps > before * _TRACE_POINTS // steps:
            self._traces[chain.number].append(chain.nll)

    def latest(self) -> DrawStore:
        return self._problem.store_of([(self._problem.model.weights, self._chain.sigma)])

    def report(self) -> Report:
        plan, points = self._plan, max(map(len, self._traces))
        padded = [line + [math.nan] * (points - len(line)) for line in self._traces]
        report = Report(self._store, "minibatch", plan.temperature, plan.sparsity)
        report.traces = {"nll": torch.tensor(padded, dtype=torch.float64)}
        report.refits_noise = plan.refits_noise
        report.settings = {
            "epochs": plan.epochs,
            "batch size": plan.batch_size,
            "lr": plan.lr,
            "warm-up": plan.warmup,
            "steps": plan.steps,
        }
        if plan.backbone_lrs:
            report.settings["least lr of trained layers"] = min(plan.backbone_lrs.values())
        if plan.sparsity is not None:
            report.settings["prune decay"] = plan.prune_decay
        if plan.slab_scale is not None:
            report.settings["slab scale"] = plan.slab_scale
        return report

    def state(self) -> State:
        plan, chains = self._plan, {**self._parked, self._chain.number: self._chain.state()}
        tensors = under("store", self._store.state_dict()) | under("start", self._start)
        for number, chain in chains.items():
            tensors |= under(f"chain/{number}", chain.tensors)
        plain = {
            "plan": asdict(plan),
            "reached": {"epochs": plan.epochs, "draws": plan.draws},
            "steps": self._steps,
            "traces": self._traces,
            "chains": {str(number): chain.plain for number, chain in chains.items()},
            "live": self._chain.number,
        }
        return State(tensors, plain)
