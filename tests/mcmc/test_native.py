"""Native trajectories and their switches of weights and gates, against independent answers."""

import signal
from functools import cache

import numpy as np
import pytest
import torch

import softleap as sl
from oracles import (
    assert_means_agree,
    assert_moments_agree,
    diabetes,
    effective_size,
    quadrature,
    spike_slab_gibbs,
)
from softleap.kernels.network import Dense, Network, Rows
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.native import NativeTarget, NativeTrajectory
from softleap.mcmc.transition import Chains, Settings

X, Y = diabetes()
NOISE = 0.5**0.5
SWITCHES_ALONE = {"step_size": 0.0, "leapfrog_steps": 10}


class Sampler:
    """Sixteen chains on one tensor, which start at zero."""

    def __init__(self, network, rows, size, prior, noise=NOISE, **settings):
        self.weight = torch.zeros(16, size)
        tables = (torch.as_tensor(table) for table in rows[1:] if table is not None)
        self.target = NativeTarget(network, Rows(rows[0], *tables), [self.weight])
        self.target.term_weights[...] = 0.5 / noise**2
        blocks = [Block("weight", self.weight, prior, 0.2, initial_state(self.weight))]
        trajectory = NativeTrajectory(self.target, blocks)
        self.chains = Chains(blocks, Settings(**{"warmup": 100, **settings}), 0, 16, 1, trajectory)

    def draws(self, count):
        draws = []
        while len(draws) < count:
            if not self.chains.transition(self.target).warming_up:
                draws.append(self.weight.numpy().copy())
        return np.stack(draws, 1)


def linear(prior, **settings):
    return Sampler(Network([Dense(10, 1, 0)]), ("gaussian", X, Y[:, None]), 10, prior, **settings)


def gated(prior, **settings):
    """The same regression, in gates that each open two columns with frozen weights."""
    noise = np.random.default_rng(0).normal(size=X.shape)
    columns, weights = np.c_[X + noise, noise], torch.tensor([1.0] * 10 + [-1.0] * 10)
    network = Network([Dense(20, 1, 1)], [weights], gates=0, gate_of=[*range(10)] * 2)
    return Sampler(network, ("gaussian", columns, Y[:, None]), 10, prior, **settings)


@cache
def gibbs(scale, inclusion):
    return spike_slab_gibbs(X, Y, NOISE, scale, inclusion, 400, hyper_scale=0.2)


@pytest.mark.parametrize("model", [linear, gated])
@pytest.mark.parametrize("prior", [sl.SpikeSlab(0.05, 0.2), sl.SpikeSlab()], ids=str)
def test_spike_and_slab_matches_coordinate_gibbs(model, prior):
    draws, reference = model(prior).draws(800), gibbs(prior.scale, prior.inclusion)
    assert_moments_agree(draws, reference)
    uncertain = (reference != 0).mean((0, 1)) < 0.9
    assert_means_agree(draws[..., uncertain] != 0, reference[..., uncertain] != 0)


@pytest.mark.parametrize("temperature", [1.0, 0.4])
@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "categorical"])
@pytest.mark.parametrize("through_gates", [False, True], ids=["weights", "gates"])
def test_switches_alone_match_quadrature(likelihood, temperature, through_gates):
    """With no trajectory, every value is one that a switch proposed."""
    x, y, counted = np.array([[1.0, -2.0, 0.5, 1.5], [1, 0, 0, 1], [1, 0.5, 2, 1]])
    grid = np.linspace(-8, 8, 1601)
    outputs = 2 if likelihood == "categorical" else 1

    def loss(w):
        z = w[..., None] * x
        each = (z - y) ** 2 if likelihood == "gaussian" else np.logaddexp(0, z) - y * z
        return each @ counted

    network, size = Network([Dense(1, outputs, 0)]), outputs
    if through_gates:
        network, size = Network([Dense(1, outputs, 1)], [torch.eye(outputs)[0]], 0, [0]), 1
    rows = likelihood, x[:, None], np.c_[y, 1 - y][:, :outputs], counted
    prior, spike = sl.SpikeSlab(0.6, 0.3), 2 * 0.6 * 0.7 / 0.3
    sampler = Sampler(network, rows, size, prior, temperature=temperature, **SWITCHES_ALONE)
    draws = sampler.draws(1500)
    if size == 1:
        expected = quadrature(
            lambda w: (loss(w) + abs(w) / 0.6) / temperature,
            atom=spike * np.exp(-loss(np.zeros(())) / temperature),
        )
    else:  # the likelihood sees the difference of the two weights
        each = np.exp(-abs(grid) / 0.6 / temperature) * 0.01
        off = np.arange(len(grid)) == 800
        other = np.exp(-loss(grid[:, None] - grid) / temperature) @ (each + spike * off)
        mass = each * other / ((each + spike * off) @ other)
        expected = [mass @ grid, mass @ grid**2, mass.sum()]
    first = draws[..., :1]
    assert_means_agree(np.concatenate([first, first**2, first != 0], -1), expected)


def test_rounded_kinks_leave_a_relu_networks_posterior_exact():
    x, y = np.array([[1.0, -1.0, 0.5], [0.6, -0.3, 0.2]])

    def energy(w):
        return np.square(np.maximum(w[..., None] * x, 0) - y).sum(-1) / (2 * 0.4**2) + w**2 / 2

    network = Network([Dense(1, 1, 0, function="relu"), Dense(1, 1, 1)], [torch.ones(1)])
    sampler = Sampler(network, ("gaussian", x[:, None], y[:, None]), 1, sl.Normal(1.0), noise=0.4)
    draws = sampler.draws(3000)
    assert_means_agree(np.concatenate([draws, draws**2], -1), quadrature(energy)[:2])


def test_a_weight_that_the_data_pin_tightly_still_switches():
    """Its dead zone is thousands of steps wide."""
    x = np.ones((1, 1))
    rows, spread = ("gaussian", x, 4.3e-4 * x), 1e-4
    sampler = Sampler(Network([Dense(1, 1, 0)]), rows, 1, sl.SpikeSlab(1.0, 0.5), noise=spread)
    included = sampler.draws(500) != 0
    odds = np.exp(4.3**2 / 2) * spread * (2 * np.pi) ** 0.5 / 2
    assert_means_agree(included, [odds / (1 + odds)])
    assert effective_size(included) > included.size / 4


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_signal_ends_a_trajectory_of_hours_and_leaves_the_weights():
    sampler = linear(sl.Normal(1.0), warmup=0, step_size=1e-3, leapfrog_steps=10**11)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            sampler.draws(1)
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert not sampler.weight.any()
