"""The dense mass: exact, taken where it pays and nowhere else, and kept by checkpoints."""

import copy
import io
import json

import numpy as np
import pytest
import torch
from torch import nn

import softleap as sl
from oracles import assert_means_agree, badly_scaled_regression, effective_size
from softleap.kernels.network import Dense, Network, Rows
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.native import NativeTarget, NativeTrajectory
from softleap.mcmc.transition import Chains, Settings


class Regression:
    def __init__(self, correlation, native=True, pooled=False):
        x, y, _ = badly_scaled_regression(0, np.logspace(-1, 1, 8), correlation, noise=1.0)
        self.design, self.y = np.c_[x, np.ones(len(x))], y
        self.weights = [torch.zeros(4, 1, 8), torch.zeros(4, 1)]
        rows = Rows("gaussian", torch.tensor(x), torch.tensor(y)[:, None])
        self.target = NativeTarget(Network([Dense(8, 1, 0, 1)]), rows, self.weights)
        self.target.term_weights[...] = 0.5
        blocks = [Block("", w, sl.Normal(30.0), 1.0, initial_state(w)) for w in self.weights]
        trajectory = NativeTrajectory(self.target, blocks) if native else None
        self.chains = Chains(blocks, Settings(warmup=250, pooled=pooled), 0, 4, 1, trajectory)

    def run(self, count):
        draws = []
        for _ in range(count):
            self.chains.transition(self.target)
            draws.append(torch.cat([weight.flatten(1) for weight in self.weights], 1))
        return torch.stack(draws, 1).double().numpy()


@pytest.mark.parametrize(("native", "pooled"), [(True, True), (True, False), (False, False)])
def test_a_nearly_collinear_regression_is_exact_with_short_trajectories(native, pooled):
    case = Regression(0.999, native, pooled)
    draws = case.run(1250)[:, 250:]
    precision = case.design.T @ case.design + np.eye(9) / 30**2
    mean = np.linalg.solve(precision, case.design.T @ case.y)
    standard = (draws - mean) @ np.linalg.cholesky(precision)
    assert_means_agree(np.concatenate([standard, standard**2], -1), [0] * 9 + [1] * 9)
    assert case.chains.mean_steps < 5
    assert effective_size(standard).min() > 1000


def test_independent_weights_keep_a_diagonal_mass():
    case = Regression(0.0)
    case.run(250)
    assert case.chains.correlations.root is None


def test_a_network_keeps_a_diagonal_mass():
    torch.manual_seed(0)
    x = torch.randn(200, 2)
    weights = [torch.randn(4, *shape) for shape in ((8, 2), (8,), (1, 8))]
    network = Network([Dense(2, 8, 0, 1, "tanh"), Dense(8, 1, 2)])
    target = NativeTarget(network, Rows("gaussian", x, x[:, :1].sin()), weights)
    target.term_weights[...] = 0.5 / 0.1**2
    blocks = [Block("", w, sl.Normal(1.0), 1.0, initial_state(w)) for w in weights]
    chains = Chains(blocks, Settings(), 0, 4, 1, NativeTrajectory(target, blocks))
    for _ in range(500):
        chains.transition(target)
    assert chains.correlations.root is None


@pytest.mark.parametrize("pause", [130, 260])
def test_chains_resume_to_the_same_bits(pause):
    whole, resumed = (Regression(0.99, pooled=True) for _ in range(2))
    whole.run(pause)
    tensors, plain = whole.chains.state_dict()
    assert "root" in tensors
    resumed.chains.load_state_dict(tensors, json.loads(json.dumps(plain)))
    assert np.array_equal(whole.run(130), resumed.run(130))


class Optimized:
    def __init__(self):
        torch.manual_seed(0)
        x, y, _ = badly_scaled_regression(0, np.ones(3), 0.999, rows=30)
        self.x, self.y = torch.tensor(x).float(), torch.tensor(y).float()
        self.model = nn.Linear(3, 1)
        self.sampler = sl.NSHMC(self.model.parameters(), sl.Normal(10.0), warmup=100, seed=0)

    def closure(self):
        loss = (self.model(self.x)[:, 0] - self.y).square().sum()
        loss.backward()
        return loss

    def run(self, count):
        for _ in range(count):
            self.sampler.step(self.closure)
        return self.model.weight.detach().clone()


@pytest.mark.parametrize("pause", [60, 105])
def test_nshmc_learns_a_dense_mass_and_its_checkpoints_keep_it(pause):
    original, loaded, file = Optimized(), Optimized(), io.BytesIO()
    original.run(pause)
    torch.save((original.model.state_dict(), original.sampler.state_dict()), file)
    model, sampler = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded.run(2)
    loaded.model.load_state_dict(model)
    loaded.sampler.load_state_dict(sampler)
    copied, expected = copy.deepcopy(original), original.run(50)
    assert torch.equal(loaded.run(50), expected)
    assert torch.equal(copied.run(50), expected)
    assert original.sampler.info.leapfrog_steps < 8


def test_a_spike_that_is_given_later_ends_the_dense_mass():
    case = Optimized()
    case.run(105)
    case.sampler.param_groups[0]["prior"] = sl.SpikeSlab(1.0, 0.5)
    start = case.run(1)
    assert case.sampler.info.warming_up
    assert not torch.equal(case.run(30), start)
