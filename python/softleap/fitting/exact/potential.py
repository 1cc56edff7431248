"""The negative log likelihood of all the data and its gradient, for several chains at once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap._support.overflow import surviving_overflow
from softleap._support.torch_private import foreach_copy_, foreach_zero_
from softleap.fitting.exact import native
from softleap.fitting.exact.layout import FastLayers, StridedSoftmax
from softleap.fitting.exact.replay import Recording
from softleap.fitting.problem import Problem
from softleap.kernels.network import Network
from softleap.mcmc.hyperparameters import Array
from softleap.mcmc.native import NativeTarget

# Past this size of all chains' activations, arithmetic outweighs what a replay saves.
_REPLAY_BYTES = {"cpu": 8 << 20}
_ACCELERATOR_REPLAY_BYTES = 256 << 20


class Potential:
    """Runs the model for one chain and one chunk after another: any model, any size of data.

    ``weights`` have a leading chain dimension. The terms are each column's squared errors for the
    Gaussian likelihood, so that its noise can be redrawn from them, and otherwise the one loss.
    """

    name = "one after another"
    grad_scale = 1.0

    def __init__(self, problem: Problem, weights: list[Tensor]) -> None:
        self.problem, self.weights = problem, weights
        self.term_weights: Array = np.ones((len(weights[0]), len(problem.noise.start)))
        self._seeds = weights[0].new_ones(self.term_weights.shape)  # of the backward pass
        self._terms = torch.zeros_like(self._seeds, dtype=torch.float64)
        self._grads = [torch.zeros_like(weight) for weight in weights]
        self._has_run = False
        self.set_noise(problem.noise.start)

    def set_noise(self, sigma: Array) -> None:
        self.term_weights[...] = self.problem.noise.term_weights(sigma)
        self._seeds.copy_(torch.from_numpy(self.term_weights), non_blocking=True)

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        params, device = self.problem.model.weights, self.problem.model.device
        foreach_zero_([self._terms, *self._grads])
        for batch in self.problem.data.chunks():
            for chain, seeds in enumerate(self._seeds):
                with torch.no_grad():
                    foreach_copy_(params, [weight[chain] for weight in self.weights])
                try:
                    with surviving_overflow(device):
                        terms = self.problem.terms(batch)
                except (ValueError, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                    if not self._has_run:
                        raise
                    # torch.distributions raises where a diverging trajectory would get NaN.
                    self._terms[chain] = torch.nan
                    continue
                grads = torch.autograd.grad(terms, params, seeds, allow_unused=True)
                self._terms[chain] += terms.detach()
                for total, grad in zip(self._grads, grads, strict=True):
                    if grad is not None:
                        total[chain].add_(grad)
        self._has_run = True
        return self._terms, self._grads

    def gradient(self) -> list[Tensor]:
        return self.evaluate()[1]


class ReplayedPotential(Potential):
    """All chains in one batch through ``vmap``, recorded once and then replayed."""

    name = "batched"

    def __init__(
        self, problem: Problem, weights: list[Tensor], layers: AbstractContextManager[Any]
    ) -> None:
        super().__init__(problem, weights)

        def one_chain(values: Sequence[Tensor]) -> Tensor:
            first, *others = (
                problem.likelihood.terms(problem.model.at(values, batch.inputs), batch)
                for batch in problem.data.chunks()
            )
            return sum(others, first)

        varying = [*weights, self._seeds] if problem.noise.is_inferred else weights
        with Recording(varying) as recording, StridedSoftmax():  # type: ignore[no-untyped-call]
            leaves = [weight.detach().requires_grad_() for weight in weights]
            with layers, surviving_overflow(problem.model.device):
                terms = torch.vmap(one_chain)(leaves)
            grads = torch.autograd.grad(terms, leaves, self._seeds, materialize_grads=True)
            self._terms, self._grads = terms.detach(), [grad.contiguous() for grad in grads]
        self._for_gradient = recording.program(self._grads)
        self._for_both = recording.program([self._terms, *self._grads])

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        for call in self._for_both:
            call()
        return self._terms, self._grads

    def gradient(self) -> list[Tensor]:
        for call in self._for_gradient:
            call()
        return self._grads


class NativePotential(Potential):
    """A stack of dense layers, in C++. The weights of a summarised regression become float64."""

    name = "native"

    def __init__(self, problem: Problem, weights: list[Tensor], network: Network) -> None:
        if native.summary_rows(problem, network):
            weights = [weight.double() for weight in weights]
        super().__init__(problem, weights)
        self.target = NativeTarget(network, native.rows_of(problem, network), weights)
        if self.target.term_weights.shape != self.term_weights.shape:
            raise RuntimeError("the outputs share one noise")
        self.target.term_weights = self.term_weights

    def set_noise(self, sigma: Array) -> None:
        self.term_weights[...] = self.problem.noise.term_weights(sigma)

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        return self.target.evaluate()


def _agree(fast: Potential, plain: Potential) -> bool:
    """Compared away from the weights of a recording, which anything would reproduce."""
    generator = torch.Generator(plain.problem.model.device).manual_seed(0)
    saved = [weight.clone() for weight in plain.weights]
    try:
        for weight, twin in zip(plain.weights, fast.weights, strict=True):
            factors = torch.empty_like(weight).uniform_(0.5, 1.5, generator=generator)
            twin.copy_(weight.mul_(factors).add_(factors, alpha=0.01))
        (terms, grads), (true_terms, true_grads) = fast.evaluate(), plain.evaluate()
    finally:
        for weights in (plain.weights, fast.weights):
            foreach_copy_(weights, saved)
    tolerance = torch.finfo(saved[0].dtype).eps ** 0.5
    error = torch.stack([(a - b).abs().max() for a, b in zip(grads, true_grads, strict=True)]).max()
    largest = torch.stack([grad.abs().max() for grad in true_grads]).max()
    same_terms = torch.allclose(terms.double(), true_terms, rtol=tolerance, atol=tolerance)
    return same_terms and bool(error <= tolerance * largest)


def may_batch(problem: Problem, chains: int) -> bool:
    limit = _REPLAY_BYTES.get(problem.model.device.type, _ACCELERATOR_REPLAY_BYTES)
    activations = chains * problem.data.size * problem.model.row_bytes
    return bool(problem.data.resident) and activations <= limit


def fastest_potential(
    problem: Problem, weights: list[Tensor], network: Network | None = None
) -> Potential:
    """Chosen by size, never by a timing, so that a seed always gives the same draws.

    ``network`` describes the model, if it may run natively.
    """
    plain = Potential(problem, weights)
    plain.evaluate()  # the model's own errors surface here, and not as a failure to batch
    makers: list[Callable[[], Potential]] = []
    if network is not None:
        makers.append(partial(NativePotential, problem, weights, network))
    if may_batch(problem, len(weights[0])):
        # A model that calls view() on a linear layer's output needs torch's own layout.
        layouts = FastLayers(), nullcontext()
        makers += [partial(ReplayedPotential, problem, weights, layers) for layers in layouts]
    for make in makers:
        try:
            with warnings.catch_warnings():
                # vmap's loop over an operator that it cannot batch is slower than ours.
                warnings.filterwarnings("error", "There is a performance drop")
                fast = make()
            if _agree(fast, plain):
                return fast
        except Exception:  # whatever it is, the model is known to run the plain way
            continue
    return plain
