"""One chain of the minibatch sampler, advanced a block of steps at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap._support.seeding import seeded
from softleap._support.torch_private import foreach_mul_, foreach_norm
from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.problem import Problem, Sampled
from softleap.model.intake import Batch
from softleap.optim.stochastic_nshmc import StochasticNSHMC
from softleap.posterior.store import DrawStore
from softleap.priors import SpikeSlab

BLOCK_STEPS = 32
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


class Chain:
    """The weights are those of ``problem.model``.

    Every random stream is keyed by the step, so a chain can resume between any two blocks.
    """

    def __init__(self, problem: Problem, plan: Plan, seed: int, number: int) -> None:
        self.problem, self.plan, self.number = problem, plan, number
        self._seed = seed
        self.weights = [sampled.value for sampled in problem.sampled]
        self.sampler = StochasticNSHMC(
            [self._group(sampled) for sampled in problem.sampled],
            betas=plan.betas,
            num_data=problem.size,
            temperature=plan.temperature,
            # Weights that keep leaving and coming back need a preconditioner that follows them.
            warmup=plan.steps if plan.anneals_to_the_end else plan.warmup,
            seed=self._seed_for(_NOISE, 0),
            ramp=plan.ramp,
            prune_vectors=True,
            regrowth=plan.regrowth,
            prune_decay=plan.prune_decay,
            process_group=False,
            backend=problem.backend,
        )
        self.sigma = None if plan.first_sigma is None else np.array(plan.first_sigma)
        self._peak_lrs = [plan.backbone_lrs.get(s.name, plan.lr) for s in problem.sampled]
        self.misfit = 1.0
        self._batches: Iterator[Batch] | None = None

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
        first_epoch, done = divmod(start, problem.batch_count(size))
        for epoch in range(first_epoch, self.plan.epochs):
            seed = self._seed_for(_EPOCH, epoch)
            batches = problem.batches(size, seed)
            if problem.random_data:
                # Workers take their seeds at the first batch, and skipping must use up no others.
                with seeded(seed, problem.device):
                    for batch in itertools.islice(batches, max(done, 1)):
                        first = [batch][done:]
                yield from first
            else:
                batches = itertools.islice(batches, done, None)
            yield from batches
            done = 0

    def advance(self, store: DrawStore) -> float:
        """Takes one block of steps, and stores the draws that fall due. Returns the mean NLL."""
        problem, plan, start = self.problem, self.plan, self.step
        self._batches = self._batches or self._stream(start)
        column_weights = self._weigh_columns()
        pruned, limits = self._gradient_limits()
        terms, rows = [], 0
        with seeded(self._seed_for(_BLOCK, start), problem.device):
            for step in range(start, min(start + BLOCK_STEPS, plan.steps)):
                inputs, targets = next(self._batches)
                terms.append(self._backward(problem.model(*inputs), targets, column_weights))
                rows += len(targets)
                _clip([weight.grad for weight in pruned], limits)
                share = plan.lr_share(step)
                max_heat = plan.max_heat(step, problem.size, self.misfit)
                for group, peak in zip(self.sampler.param_groups, self._peak_lrs, strict=True):
                    group["lr"], group["max_heat"] = peak * share, max_heat
                self.sampler.step()
                if step + 1 == plan.draw_step(store.counts[self.number]):
                    self._keep_draw(store)
        return self._observe(torch.stack(terms).sum(0).cpu().double().numpy() / rows)

    def _gradient_limits(self) -> tuple[list[Tensor], Tensor | None]:
        """A spike in the gradient raises every score at once. That revives pruned weights, which
        feeds the spike, so layers that are being pruned have their gradients clipped."""
        pruned = [g["params"][0] for g in self.sampler.param_groups if g["cutoffs"][0] > 0]
        if not pruned:
            return [], None
        sizes = torch.stack(foreach_norm([self.sampler.state[w]["grad_rms"] for w in pruned]))
        return pruned, torch.where(sizes > 0, _LARGEST_SPIKE * sizes, math.inf)

    def _weigh_columns(self) -> Tensor | None:
        """Gaussian noise counts as more or less data, so the gradients keep their scale."""
        if self.sigma is None:
            return None
        typical = math.exp(np.log(self.sigma).mean())
        for group in self.sampler.param_groups:
            group["num_data"] = self.problem.size / typical**2
        return self.weights[0].new_tensor((typical / self.sigma) ** 2 / 2)

    def _backward(self, output: Any, targets: Tensor, column_weights: Tensor | None) -> Tensor:
        """Leaves the mean loss's gradients. Returns the summed NLL, or the squared errors."""
        for weight in self.weights:
            weight.grad = None
        if column_weights is None:
            terms = self.problem.nll(output, targets)
            terms.backward(torch.full_like(terms, 1 / len(targets)))
        else:
            terms = self.problem.squared_errors(output, targets)
            terms.backward(column_weights / len(targets))
        for weight in self.weights:
            if weight.grad is None:  # unused by this batch, but its prior still acts
                weight.grad = torch.zeros_like(weight)
            elif weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        return terms.detach()

    def _observe(self, per_row: Any) -> float:
        problem = self.problem
        self._require(bool(np.isfinite(per_row).all()))
        if self.sigma is None:
            self.misfit = abs(float(per_row.sum()))
            return float(per_row.sum())
        if problem.infers_noise:
            rng = np.random.default_rng(self._seed_for(_NOISE, self.step))
            self.sigma = problem.draw_noise(per_row * problem.size, rng, self.plan.temperature)
        normaliser = np.log(self.sigma * math.sqrt(2 * math.pi)) * problem.noise_count
        self.misfit = float((per_row / (2 * self.sigma**2)).sum())
        return self.misfit + float(normaliser.sum()) / problem.size

    def _keep_draw(self, store: DrawStore) -> None:
        with torch.no_grad():
            self._require(bool(torch.stack([w.sum() for w in self.weights]).isfinite().all()))
        self.sampler.prune()
        noise = None if self.sigma is None else torch.from_numpy(self.sigma)
        store.append(self.number, self.weights, noise if self.problem.infers_noise else None)

    def _require(self, finite: bool) -> None:
        if not finite:
            raise FloatingPointError(
                f"the minibatch sampler diverged: the loss or the weights were not finite by step "
                f"{self.step} of {self.plan.steps}. Give an lr below {self.plan.lr:g}, and check "
                "that the inputs are standardised and that the model cannot overflow"
            )
