"""One chain of the minibatch sampler, advanced a block of steps at a time."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap._support import files
from softleap._support.seeding import is_alone, seeded
from softleap._support.torch_private import foreach_mul_, foreach_norm
from softleap.data.batch import Batch
from softleap.fitting.minibatch.dial import Dial
from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.minibatch.referee import Referee
from softleap.fitting.minibatch.steering import Steering
from softleap.fitting.minibatch.switches import switch_gates
from softleap.fitting.minibatch.zeros import KeptZeros
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options, State
from softleap.mcmc.hyperparameters import Array
from softleap.model import models, trained
from softleap.model.intake import Data
from softleap.model.sampled import Sampled
from softleap.optim.stochastic_nshmc import PRUNE_EVERY, StochasticNSHMC
from softleap.posterior.store import DrawStore
from softleap.priors import SpikeSlab

_LARGEST_SPIKE = 3.0  # of a pruned layer's gradient, over its running size
_NOISE, _EPOCH, _BLOCK, _LAST_EPOCHS, _START, _JUDGED, _SWITCH = range(7)  # what a seed is for
_SHORT_RUN_PRUNINGS = 32


def _clip(grads: list[Any], limits: Tensor | None) -> None:
    if limits is None:
        return
    if not limits.is_cpu:  # reading a norm would wait for the device
        shares = (limits / torch.stack(foreach_norm(grads))).clamp_max_(1)
        foreach_mul_(grads, shares.unbind())
        return
    for grad, limit in zip(grads, limits.tolist(), strict=True):
        values = grad.as_strided((grad.numel(),), (1,))  # autograd leaves no gaps
        if (norm := math.sqrt(values.dot(values))) > limit:
            grad.mul_(limit / norm)


def moving_tensors(problem: Problem) -> dict[str, Tensor]:
    """All of the model that a chain can change."""
    named = models.tensors_of(problem.model.module).items()
    return {n: t for n, t in named if t.requires_grad or not isinstance(t, torch.nn.Parameter)}


class Chain:
    """The weights are those of ``problem.model``.

    Every random stream is keyed by the step, so a chain can resume between any two blocks.
    """

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        options: Options,
        number: int,
        referee: Referee | None = None,
        zeros: KeptZeros | None = None,
    ) -> None:
        """Only a chain with a referee turns its dial."""
        self.problem, self.plan, self.number = problem, plan, number
        self._seed, self._zeros = options.seed, zeros
        self.dial = Dial(plan, plan.first_dial)
        self.weights = problem.model.weights
        self._steering = Steering(referee, plan, self.weights) if referee else None
        self.sampler = StochasticNSHMC(
            [self._group(sampled) for sampled in problem.model.sampled],
            betas=plan.betas,
            num_data=problem.data.size,
            temperature=self.dial.temperature,
            warmup=plan.warmup,
            seed=self._seed_for(_NOISE, 0),
            ramp=plan.ramp,
            prune_vectors=True,
            regrowth=plan.regrowth,
            process_group=False,
            backend=options.backend,
        )
        self.sigma = np.array(plan.first_sigma)
        self.terms = np.zeros_like(self.sigma)  # the last block's, for one row
        self.misfit, self.nll, self.held_out_nll = 1.0, math.nan, math.nan
        self._batches: Iterator[Batch] | None = None
        self._keep_adapting()

    def start_afresh(self) -> None:
        """From another draw of the weights that are not trained, to find another mode."""
        sampled, generator = self.problem.model.sampled, torch.Generator()
        fresh = (s.value for s in sampled if s.name not in self.plan.trained_lrs)
        trained.redraw(fresh, generator.manual_seed(self._seed_for(_START, 0)))

    def _keep_adapting(self) -> None:
        """Weights that keep leaving and coming back need a preconditioner that follows them."""
        for group in self.sampler.param_groups:
            group["warmup"] = self.plan.steps if self.plan.anneals_to_the_end else self.plan.warmup

    def state(self) -> State:
        sampler = copy.deepcopy(self.sampler.state_dict())
        tensors = files.under("model", files.portable(moving_tensors(self.problem)))
        for place, state in sampler["state"].items():
            tensors |= files.under(str(place), state)
        for place, average in enumerate(self._steering.average if self._steering else ()):
            tensors[f"average/{place}"] = average.detach().to("cpu", copy=True).contiguous()
        plain = {"groups": sampler["param_groups"], "misfit": self.misfit, "dial": self.dial.value}
        plain["held_out_nll"] = None if math.isnan(self.held_out_nll) else self.held_out_nll
        return State(tensors, {**plain, "sigma": self.sigma.tolist()})

    def restore(self, state: State) -> None:
        own = {
            place: files.section(state.tensors, str(place)) for place in range(len(self.weights))
        }
        self.sampler.load_state_dict({"state": own, "param_groups": state.plain["groups"]})
        self.misfit, self.sigma = (
            state.plain["misfit"],
            np.array(state.plain["sigma"] or self.sigma),
        )
        if self._steering and (average := files.section(state.tensors, "average")):
            pairs = enumerate(self.weights)
            self._steering.average = [torch.empty_like(w).copy_(average[str(i)]) for i, w in pairs]
        self.dial = Dial(self.plan, state.plain["dial"])
        self.held_out_nll = state.plain.get("held_out_nll") or math.nan
        values = files.restored(files.section(state.tensors, "model"))
        models.assign(self.problem.model.module, values)
        self._keep_adapting()

    @property
    def end_of_pruning(self) -> int:
        return int(self.sampler.param_groups[0]["ramp"][1])

    def _group(self, sampled: Sampled) -> dict[str, Any]:
        return {
            "params": [(sampled.name, sampled.value)],
            "prior": sampled.prior,
            "cost": sampled.cost,
            "sparsity": self.plan.sparsity if isinstance(sampled.prior, SpikeSlab) else None,
            "hyper_scale": sampled.hyper_scale,
            **(self.dial.options_of(sampled) if self.plan.is_tuned else {}),
        }

    @property
    def step(self) -> int:
        return int(self.sampler.param_groups[0]["steps"])

    def _seed_for(self, purpose: int, count: int) -> int:
        entropy = np.random.SeedSequence((self._seed, self.number, purpose, count))
        return int(entropy.generate_state(1, np.uint64)[0]) >> 1

    def _stream(self, start: int) -> Iterator[Batch]:
        problem, turn = self.problem, self.plan.return_step
        if turn is None or problem.whole is None:
            return self._epochs(problem.data, _EPOCH, start)
        first = itertools.islice(self._epochs(problem.data, _EPOCH, start), max(turn - start, 0))
        return itertools.chain(
            first, self._epochs(problem.whole, _LAST_EPOCHS, max(start - turn, 0))
        )

    def _epochs(self, data: Data, purpose: int, start: int) -> Iterator[Batch]:
        size = self.plan.batch_size
        first_epoch, done = divmod(start, data.batch_count(size))
        for epoch in itertools.count(first_epoch):
            seed = self._seed_for(purpose, epoch)
            batches = data.batches(size, seed)
            if data.source.random:
                # Workers take their seeds at the first batch, and skipping must use up no others.
                with seeded(seed, self.problem.model.device, reads_data=True):
                    for batch in itertools.islice(batches, max(done, 1)):
                        first = [batch][done:]
                yield from first
            else:
                batches = itertools.islice(batches, done, None)
            yield from batches
            done = 0

    def advance(self, store: DrawStore | None) -> None:
        """Takes one block of steps, and stores the draws that fall due."""
        problem, plan, start = self.problem, self.plan, self.step
        self._batches = self._batches or self._stream(start)
        column_weights = self._weigh_columns()
        pruned, limits = self._gradient_limits()
        peaks = [self.dial.lr_of(sampled) for sampled in problem.model.sampled]
        terms, rows = [], 0
        model, is_augmented = problem.model, problem.data.source.random
        seeding = seeded(self._seed_for(_BLOCK, start), model.device, reads_data=is_augmented)
        # Beside other threads, seeding costs something for every operation.
        with seeding if model.is_random or is_augmented or is_alone() else nullcontext():
            for step in range(start, plan.block_end(start)):
                batch = next(self._batches)
                terms.append(self._backward(batch, column_weights))
                rows += len(batch.target)
                _clip([weight.grad for weight in pruned], limits)
                self._move(step, peaks)
                if store and step + 1 >= plan.draw_step(store.counts[self.number]):
                    self._keep_draw(store)
            self._observe(torch.stack(terms).sum(0).cpu().double().numpy() / rows)
            self._steer(start)
            # The first half of warm-up is for every feature to show its worth.
            may_switch = (
                problem.rescaling.gates and plan.temperature and 2 * self.step > plan.warmup
            )
            if may_switch and plan.is_milestone(self.step):
                rng = np.random.default_rng(self._seed_for(_SWITCH, self.step))
                switch_gates(problem, self.sampler.param_groups[-1], self.sigma, rng)

    def _move(self, step: int, peaks: list[float]) -> None:
        plan, sampler = self.plan, self.sampler
        share, max_heat = (
            plan.lr_share(step),
            plan.max_heat(step, self.problem.data.size, self.misfit),
        )
        for group, peak in zip(sampler.param_groups, peaks, strict=True):
            group["lr"], group["max_heat"] = peak * share, max_heat
        if self._zeros:
            self._zeros.of_gradients()
        sampler.step()
        if self._zeros:
            self._zeros.of_weights(sampler.state)
        often = plan.steps // _SHORT_RUN_PRUNINGS + 1
        if plan.sparsity and often < PRUNE_EVERY / 2 and (step + 1) % often == 0:
            sampler.prune()

    def _steer(self, start: int) -> None:
        """Turns the dial by what the held-out rows say, which also give a regression its noise."""
        noise, size = self.problem.noise, self.problem.data.size
        seed = self._seed_for(_JUDGED, start)
        steering = self._steering
        verdict = steering.verdict(start, self.step, seed, self.terms) if steering else None
        if verdict is None:
            return
        self.sigma = noise.redrawn(self.sigma, verdict.terms * size, np.random.default_rng(0), 0)
        self.held_out_nll = float(noise.nll(verdict.terms * size, self.sigma)) / size
        self.dial = self.dial.turned(verdict.overfit)
        for group, sampled in zip(
            self.sampler.param_groups, self.problem.model.sampled, strict=True
        ):
            group.update(self.dial.options_of(sampled))

    def _gradient_limits(self) -> tuple[list[Tensor], Tensor | None]:
        """A spike in the gradient raises every score at once. That revives pruned weights, which
        feeds the spike, so layers that are being pruned have their gradients clipped."""
        pruned = [g["params"][0] for g in self.sampler.param_groups if g["cutoffs"][0] > 0]
        if not pruned:
            return [], None
        sizes = torch.stack(foreach_norm([self.sampler.state[w]["grad_rms"] for w in pruned]))
        return pruned, torch.where(sizes > 0, _LARGEST_SPIKE * sizes, math.inf)

    def _weigh_columns(self) -> Tensor:
        """Gaussian noise counts as more or less data, so the gradients keep their scale."""
        typical = math.exp(np.log(self.sigma).mean())
        for group in self.sampler.param_groups:
            group["num_data"] = self.problem.data.size / typical**2
        return self.weights[0].new_tensor(self.problem.noise.term_weights(self.sigma / typical))

    def _backward(self, batch: Batch, column_weights: Tensor) -> Tensor:
        """Leaves the mean loss's gradients. Returns the likelihood's terms."""
        for weight in self.weights:
            weight.grad = None
        terms = self.problem.terms(batch)
        terms.backward(column_weights / len(batch.target))
        for weight in self.weights:
            if weight.grad is None:  # unused by this batch, but its prior still acts
                weight.grad = torch.zeros_like(weight)
            elif weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        return terms.detach()

    def _observe(self, per_row: Array) -> None:
        noise, size = self.problem.noise, self.problem.data.size
        self._require(bool(np.isfinite(per_row).all()))
        self.terms = per_row
        if noise.is_inferred and not self._steering:
            rng = np.random.default_rng(self._seed_for(_NOISE, self.step))
            self.sigma = noise.redrawn(self.sigma, per_row * size, rng, self.dial.temperature)
        self.misfit = abs(float(per_row @ noise.term_weights(self.sigma)))
        self.nll = float(noise.nll(per_row * size, self.sigma)) / size

    def _keep_draw(self, store: DrawStore) -> None:
        with torch.no_grad():
            self._require(bool(torch.stack([w.sum() for w in self.weights]).isfinite().all()))
        self.sampler.prune()
        store.append(self.number, self.weights, torch.from_numpy(self.sigma))

    def _require(self, finite: bool) -> None:
        if not finite:
            raise FloatingPointError(
                f"the minibatch sampler diverged: the loss or the weights were not finite by step "
                f"{self.step} of {self.plan.steps}. Give an lr below {self.plan.lr:g}, and check "
                "that the inputs are standardised and that the model cannot overflow"
            )
