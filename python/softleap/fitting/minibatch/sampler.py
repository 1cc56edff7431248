"""``fit(..., method="minibatch")``: chains of the approximate sampler, one after another."""

from __future__ import annotations

import copy
import math
import statistics
from dataclasses import asdict

import torch

from softleap._support import files
from softleap._support.files import section, under
from softleap.fitting.minibatch.chain import Chain, moving_tensors
from softleap.fitting.minibatch.dial import Dial
from softleap.fitting.minibatch.extension import extended
from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.minibatch.planning import make_plan
from softleap.fitting.minibatch.referee import Referee
from softleap.fitting.minibatch.zeros import KeptZeros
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
        self._dials = [plan.first_dial] * plan.chains
        self._earlier: DrawStore | None = None  # the fair draws of a run that was then continued
        self._referee = (
            Referee(problem, options.seed) if plan.is_tuned and problem.held_out else None
        )
        self._zeros = KeptZeros(problem.model) if options.keep_zeros else None
        self._chain = self._new_chain(0)
        if state is not None:
            self._resume(state)

    def _new_chain(self, number: int) -> Chain:
        return Chain(self._problem, self._plan, self._options, number, self._referee, self._zeros)

    def _new_store(self) -> DrawStore:
        plan = self._plan
        return self._problem.new_store(plan.chains, plan.draws, plan.sparsity or 0.0)

    def _resume(self, state: State) -> None:
        tensors, plain = state
        self._start, self._steps = section(tensors, "start"), list(plain["steps"])
        self._traces, self._dials = plain["traces"], plain["dials"]
        if earlier_state := section(tensors, "earlier"):
            self._earlier = DrawStore.from_state(
                self._store.slots, earlier_state, self._store.dtype
            )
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
            chains = list(range(longer.chains))
            if self._earlier is None and longer.fair_draws:
                self._earlier = copy.deepcopy(self._store.part(chains, slice(longer.fair_draws)))
            earlier = self._store.part(chains, kept)
            self._plan = longer
            self._store = self._new_store()
            self._store.load_state_dict(earlier.state_dict())
        self._take_up(plain["live"])

    def _take_up(self, number: int) -> None:
        self._chain = self._new_chain(number)
        if number in self._parked:
            self._chain.restore(self._parked.pop(number))
        else:
            models.assign(self._problem.model.module, files.restored(self._start))
            self._chain.start_afresh()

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
    def held_out_nll(self) -> float:
        """As the dial last read it, on some of the rows."""
        return self._chain.held_out_nll

    @property
    def has_all_rows(self) -> bool:
        """Whether the present weights have been trained on the held-out rows too."""
        return self._plan.has_all_rows(self._chain.step - 1)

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
            self._steps[chain.number], self._dials[chain.number] = chain.step, chain.dial.value
        if self._options.patience and self.may_stop:  # any network that is scored may be the result
            chain.sampler.prune()
        if chain.step * _TRACE_POINTS // steps > before * _TRACE_POINTS // steps:
            self._traces[chain.number].append(chain.nll)

    def latest(self) -> DrawStore:
        return self._problem.store_of([(self._problem.model.weights, self._chain.sigma)])

    def report(self) -> Report:
        plan, points = self._plan, max(map(len, self._traces))
        padded = [line + [math.nan] * (points - len(line)) for line in self._traces]
        begun = [value for value, done in zip(self._dials, self._steps, strict=True) if done]
        dial = Dial(plan, statistics.geometric_mean(begun or self._dials))
        report = Report(self._store, "minibatch", dial.temperature, plan.sparsity)
        report.traces = {"nll": torch.tensor(padded, dtype=torch.float64)}
        if plan.anneals_to_the_end and self.step == self.steps and not plan.cooling:
            steps = ((point + 0.5) * plan.steps / points for point in range(points))
            report.pace = torch.tensor([plan.lr_share(int(step)) for step in steps])
        report.refits_noise, report.is_tuned = plan.refits_noise, plan.is_tuned
        report.fair_draws, report.earlier = plan.fair_draws, self._earlier
        report.settings = {
            "epochs": plan.epochs,
            "batch size": plan.batch_size,
            "lr": plan.lr,
            "warm-up": plan.warmup,
            "steps": plan.steps,
        }
        if plan.trained_lrs:
            report.settings["pretrained tensors"] = len(plan.trained_lrs)
            report.settings["least lr of trained layers"] = min(plan.trained_lrs.values())
        if plan.is_tuned:
            report.settings |= dial.describe(self._problem.model.sampled)
        if plan.return_step is not None:
            report.settings["all rows from step"] = plan.return_step
        return report

    def state(self) -> State:
        plan, chains = self._plan, {**self._parked, self._chain.number: self._chain.state()}
        tensors = under("store", self._store.state_dict()) | under("start", self._start)
        tensors |= under("earlier", self._earlier.state_dict() if self._earlier else {})
        for number, chain in chains.items():
            tensors |= under(f"chain/{number}", chain.tensors)
        plain = {
            "plan": asdict(plan),
            "reached": {"epochs": plan.epochs, "draws": plan.draws},
            "steps": self._steps,
            "traces": self._traces,
            "dials": self._dials,
            "chains": {str(number): chain.plain for number, chain in chains.items()},
            "live": self._chain.number,
        }
        return State(tensors, plain)
