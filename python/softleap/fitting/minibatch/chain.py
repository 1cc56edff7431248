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
from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options, State
from softleap.mcmc.hyperparameters import Array
from softleap.model import models
from softleap.model.sampled import Sampled
from softleap.optim.stochastic_nshmc import StochasticNSHMC
from softleap.posterior.store import DrawStore
from softleap.priors import SpikeSlab

_LARGEST_SPIKE = 3.0  # of a pruned layer's gradient, over its running size
_NOISE, _EPOCH, _BLOCK = range(3)  # what a seed is for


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

    def __init__(self, problem: Problem, plan: Plan, options: Options, number: int) -> None:
        self.problem, self.plan, self.number = problem, plan, number
        self._seed = options.seed
        self.weights = problem.model.weights
        self.sampler = StochasticNSHMC(
            [self._group(sampled) for sampled in problem.model.sampled],
            betas=plan.betas,
            num_data=problem.data.size,
            temperature=plan.temperature,
            warmup=plan.warmup,
            seed=self._seed_for(_NOISE, 0),
            ramp=plan.ramp,
            prune_vectors=True,
            regrowth=plan.regrowth,
            prune_decay=plan.prune_decay,
            process_group=False,
            backend=options.backend,
        )
        self.sigma = np.array(plan.first_sigma or problem.noise.start)
        self._peak_lrs = [plan.backbone_lrs.get(s.name, plan.lr) for s in problem.model.sampled]
        self.misfit, self.nll = 1.0, math.nan
        self._batches: Iterator[Batch] | None = None
        self._keep_adapting()

    def _keep_adapting(self) -> None:
        """Weights that keep leaving and coming back need a preconditioner that follows them."""
        for group in self.sampler.param_groups:
            group["warmup"] = self.plan.steps if self.plan.anneals_to_the_end else self.plan.warmup

    def state(self) -> State:
        sampler = copy.deepcopy(self.sampler.state_dict())
        tensors = files.under("model", files.portable(moving_tensors(self.problem)))
        for place, state in sampler["state"].items():
            tensors |= files.under(str(place), state)
        plain = {"groups": sampler["param_groups"], "misfit": self.misfit}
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
        values = files.restored(files.section(state.tensors, "model"))
        models.assign(self.problem.model.module, values)
        self._keep_adapting()

    @property
    def end_of_pruning(self) -> int:
        return int(self.sampler.param_groups[0]["ramp"][1])

    def _group(self, sampled: Sampled) -> dict[str, Any]:
        prior, sparsity = sampled.prior, None
        if isinstance(prior, SpikeSlab) and self.plan.sparsity is not None:
            prior, sparsity = SpikeSlab(prior.scale or self.plan.slab_scale), self.plan.sparsity
        return {
            "params": [(sampled.name, sampled.value)],
            "prior": prior,
            "sparsity": sparsity,
            "hyper_scale": sampled.hyper_scale,
        }

    @property
    def step(self) -> int:
        return int(self.sampler.param_groups[0]["steps"])

    def _seed_for(self, purpose: int, count: int) -> int:
        entropy = np.random.SeedSequence((self._seed, self.number, purpose, count))
        return int(entropy.generate_state(1, np.uint64)[0]) >> 1

    def _stream(self, start: int) -> Iterator[Batch]:
        problem, size = self.problem, self.plan.batch_size
        first_epoch, done = divmod(start, problem.data.batch_count(size))
        for epoch in range(first_epoch, self.plan.epochs):
            seed = self._seed_for(_EPOCH, epoch)
            batches = problem.data.batches(size, seed)
            if problem.data.source.random:
                # Workers take their seeds at the first batch, and skipping must use up no others.
                with seeded(seed, problem.model.device, reads_data=True):
                    for batch in itertools.islice(batches, max(done, 1)):
                        first = [batch][done:]
                yield from first
            else:
                batches = itertools.islice(batches, done, None)
            yield from batches
            done = 0

    def advance(self, store: DrawStore) -> None:
        """Takes one block of steps, and stores the draws that fall due."""
        problem, plan, start = self.problem, self.plan, self.step
        self._batches = self._batches or self._stream(start)
        column_weights = self._weigh_columns()
        pruned, limits = self._gradient_limits()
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
                share = plan.lr_share(step)
                max_heat = plan.max_heat(step, problem.data.size, self.misfit)
                for group, peak in zip(self.sampler.param_groups, self._peak_lrs, strict=True):
                    group["lr"], group["max_heat"] = peak * share, max_heat
                self.sampler.step()
                if step + 1 >= plan.draw_step(store.counts[self.number]):
                    self._keep_draw(store)
        self._observe(torch.stack(terms).sum(0).cpu().double().numpy() / rows)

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
        if noise.is_inferred:
            rng = np.random.default_rng(self._seed_for(_NOISE, self.step))
            self.sigma = noise.redrawn(self.sigma, per_row * size, rng, self.plan.temperature)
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
