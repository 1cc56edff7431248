"""The native loss and gradient of a stack of dense layers, against autograd."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import softleap as sl
from softleap.kernels.network import FUNCTIONS, LIKELIHOODS, Dense, Network, Rows
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.native import NativeTarget, NativeTrajectory
from softleap.mcmc.transition import Chains, Settings

SETTINGS = {"clamp": (-0.5, 0.7), "leaky_relu": (0.2,), "elu": (0.8,), "softplus": (2.0, 3.0)}
TORCH = {
    "none": lambda x, *_: x,
    "clamp": functional.hardtanh,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class Case:
    def __init__(self, widths, count, function, likelihood, dtype, gated=False, bias=True):
        generator = torch.Generator().manual_seed(count)

        def normal(*shape):
            return torch.randn(shape, generator=generator, dtype=dtype)

        layers, self.weights = [], []
        for inputs, outputs in pairwise(widths):
            place = len(self.weights)
            self.weights += [normal(3, outputs, inputs) / inputs**0.5, normal(3, outputs)]
            activation = function, SETTINGS.get(function, ())
            layers.append(Dense(inputs, outputs, place, place + 1 if bias else None, *activation))
        layers[-1] = layers[-1]._replace(function="none")
        self.network = Network(layers)
        if gated:
            gate_of = [column // 2 for column in range(widths[0])]
            self.network = Network(layers, gates=len(self.weights), gate_of=gate_of)
            self.weights.append(normal(3, gate_of[-1] + 1).relu())
        targets = normal(count, widths[-1])
        if likelihood != "gaussian":
            limit = 0 if likelihood == "bernoulli" else targets.amax(1, keepdim=True)
            targets = (targets >= limit).to(dtype)
        self.rows = Rows(likelihood, normal(count, widths[0]), targets, normal(count).abs())
        self.target = NativeTarget(self.network, self.rows, self.weights)
        self.target.term_weights[...] = normal(*self.target.term_weights.shape).abs() + 0.5

    def by_autograd(self):
        weights = [weight.double().clone().requires_grad_() for weight in self.weights]
        likelihood, *tables = self.rows
        x, y, counted = (table.double() for table in tables)
        if self.network.gates is not None:
            x = x * weights[self.network.gates][:, None, self.network.gate_of]
        for layer in self.network.layers:
            x = x @ weights[layer.weight].mT
            x = x if layer.bias is None else x + weights[layer.bias][:, None]
            function = TORCH.get(layer.function) or getattr(functional, layer.function)
            x = function(x, *layer.settings)
        if likelihood == "gaussian":
            losses = (x - y).square()
        else:
            bernoulli = likelihood == "bernoulli"
            losses = (
                functional.softplus(x, threshold=50) - x * y if bernoulli else -x.log_softmax(2) * y
            )
            losses = losses.sum(2, keepdim=True)
        terms = (losses * counted[:, None]).sum(1)
        seeds = torch.from_numpy(self.target.term_weights)
        return terms.detach(), torch.autograd.grad(terms, weights, seeds, materialize_grads=True)

    def check(self):
        (terms, grads), (true_terms, true_grads) = self.target.evaluate(), self.by_autograd()
        tolerance = 300 * torch.finfo(self.weights[0].dtype).eps
        size = max(len(self.rows.inputs), *(float(grad.abs().max()) for grad in true_grads))
        torch.testing.assert_close(terms, true_terms, rtol=tolerance, atol=tolerance * size)
        for grad, true in zip(grads, true_grads, strict=True):
            torch.testing.assert_close(grad.double(), true, rtol=0, atol=tolerance * size)

    def chains(self, prior, native=True, **settings):
        blocks = [Block("", w, prior, 1.0, initial_state(w)) for w in self.weights]
        trajectory = NativeTrajectory(self.target, blocks) if native else None
        terms = self.target.term_weights.shape[1]
        return Chains(blocks, Settings(**settings), 0, 3, terms, trajectory)

    def run(self, chains, count):
        outcomes = [chains.transition(self.target) for _ in range(count)]
        return outcomes, torch.cat([weight.flatten() for weight in self.weights])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_activation_and_likelihood_matches_autograd(isa, dtype):
    for place, function in enumerate(FUNCTIONS):
        Case((7, 11, 3), 150, function, LIKELIHOODS[place % 3], dtype).check()


@given(
    st.lists(st.integers(1, 21), min_size=2, max_size=4),
    st.integers(1, 300),
    st.sampled_from(["relu", "tanh"]),
    st.sampled_from(LIKELIHOODS),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_matches_autograd(isa, widths, count, function, likelihood, dtype, gated, bias):
    Case(widths, count, function, likelihood, dtype, gated, bias).check()


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_saturated_outputs_match_autograd(likelihood):
    case = Case((4, 5, 3), 40, "silu", likelihood, torch.float64)
    case.weights[0] *= 1000
    case.check()


@pytest.mark.parametrize(
    "prior",
    [sl.Flat(), sl.Normal(), sl.Laplace(), sl.DoublePareto(1, 2), sl.SpikeSlab(inclusion=1)],
    ids=str,
)
@pytest.mark.parametrize("dense", [False, True], ids=["diagonal", "dense"])
def test_a_native_trajectory_takes_the_steps_of_the_plain_one(prior, dense):
    ends = []
    for native in (True, False):
        case = Case((3, 4, 2), 30, "tanh", "gaussian", torch.float64, gated=True)
        chains = case.chains(prior, native, warmup=0, temperature=0.7, leapfrog_steps=5)
        if dense and not isinstance(prior, sl.SpikeSlab):
            chains.correlations.set_root((torch.eye(28) + 0.02).expand(3, -1, -1))
        outcomes, end = case.run(chains, 6)
        assert np.sum([outcome.accepted for outcome in outcomes]) > 3
        ends.append((end, [outcome.energy for outcome in outcomes]))
    torch.testing.assert_close(*ends, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("widths", [(40, 2), (9, 20, 2)], ids=["linear", "network"])
def test_draws_do_not_depend_on_the_threads(threads, widths):
    ends = []
    for count in (1, 2):
        threads(count)
        case = Case(widths, 2000, "relu", "categorical", torch.float32)
        ends.append(case.run(case.chains(sl.SpikeSlab(), warmup=8), 10)[1])
    assert torch.equal(*ends)


@pytest.mark.parametrize(
    "network",
    [
        Network([Dense(4, 1, 0)]),
        Network([Dense(3, 1, 5)]),
        Network([Dense(3, 1, 0, bias=0)]),
        Network([Dense(3, 1, 0, function="tanh")]),
        Network([Dense(3, 1, 0)], gates=0, gate_of=[0, 1]),
        Network([Dense(3, 1, 0)], gates=0, gate_of=[0, 1, 3]),
        Network([]),
    ],
)
def test_a_description_that_does_not_fit_is_refused(network):
    rows = Rows("gaussian", torch.zeros(5, 3), torch.zeros(5, 1))
    with pytest.raises(ValueError, match="does not fit"):
        NativeTarget(network, rows, [torch.zeros(2, 1, 3)])
