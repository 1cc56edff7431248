"""NSHMC against independent samplers and closed forms."""

import math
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
    lasso_gibbs,
    spike_slab_gibbs,
)
from softleap.mcmc import transition

X, Y = diabetes()
NOISE = 0.5**0.5


def quadratic(weight, precision, shift):
    """The closure of w'Pw / 2 - s'w, without the cost of autograd."""
    precision, shift = (torch.as_tensor(v, dtype=weight.dtype) for v in (precision, shift))
    values = weight.detach()

    def closure():
        weight.grad = torch.addmv(shift, precision, values, beta=-1)
        return values.dot(weight.grad - shift) / 2

    return closure


def run(sampler, closure, count):
    params, draws = [p for group in sampler.param_groups for p in group["params"]], []
    for _ in range(count):
        sampler.step(closure)
        draws.append(torch.cat([p.detach() for p in params]))
    return torch.stack(draws)[None].double().numpy()


def warmed_up_lasso(prior):
    weight = torch.zeros(10, requires_grad=True)
    closure = quadratic(weight, X.T @ X / NOISE**2, X.T @ Y / NOISE**2)
    sampler = sl.NSHMC([weight], prior, warmup=300, seed=0, hyper_scale=0.2)
    run(sampler, closure, 300)
    return sampler, closure


def with_misfit(draws):
    """The squared errors sum over all directions, so they show a small bias in each."""
    return np.concatenate([draws, np.square(draws @ X.T - Y).sum(-1, keepdims=True)], -1)


@cache
def lasso_reference():
    return with_misfit(lasso_gibbs(X, Y, NOISE, 0.05, 10_000))


def test_lasso_matches_gibbs():
    draws = run(*warmed_up_lasso(sl.Laplace(0.05)), 4000)
    assert_moments_agree(with_misfit(draws), lasso_reference())


@pytest.mark.parametrize(
    "broken",
    [lambda before, after: 0.0, lambda before, after: before - after],
    ids=["always accepts", "reversed sign"],
)
def test_the_lasso_test_catches_a_broken_metropolis_step(monkeypatch, broken):
    sampler, closure = warmed_up_lasso(sl.Laplace(0.05))
    monkeypatch.setattr(transition, "_energy_error", broken)
    draws = run(sampler, closure, 4000)
    with pytest.raises(AssertionError, match="means differ"):
        assert_moments_agree(with_misfit(draws), lasso_reference())


@pytest.mark.parametrize(("scale", "inclusion"), [(0.05, 0.5), (0.05, 0.2), (None, None)])
def test_spike_and_slab_matches_coordinate_gibbs(scale, inclusion):
    draws = run(*warmed_up_lasso(sl.SpikeSlab(scale, inclusion)), 3000)
    reference = spike_slab_gibbs(X, Y, NOISE, scale, inclusion, 400, hyper_scale=0.2)
    assert_moments_agree(draws, reference)
    uncertain = (reference != 0).mean((0, 1)) < 0.9
    assert uncertain.sum() >= 5
    assert_means_agree(draws[..., uncertain] != 0, reference[..., uncertain] != 0)


def test_moments_are_right_with_masses_a_trillion_apart():
    spread = np.logspace(-3, 3, 6)
    covariance = (0.8 + 0.2 * np.eye(6)) * np.outer(spread, spread)
    precision = np.linalg.inv(covariance)
    weight = torch.zeros(6, requires_grad=True)
    sampler = sl.NSHMC([weight], sl.Flat(), seed=0)
    draws = run(sampler, quadratic(weight, precision, precision @ (3 * spread)), 2500)[:, 500:]
    standard = draws / spread - 3
    assert_means_agree(np.concatenate([standard, standard**2], -1), [0] * 6 + [1] * 6)
    assert effective_size(standard).min() > 500
    ratios = sampler.state[weight]["inv_mass"].numpy() / spread**2
    assert ratios.max() < 3 * ratios.min()


def test_a_length_of_one_period_does_not_resonate():
    weight = torch.zeros(1, requires_grad=True)
    period = 2 * math.sin(math.pi / 10)  # ten such steps return exactly to the start
    sampler = sl.NSHMC([weight], sl.Flat(), period, leapfrog_steps=10, warmup=0, seed=0)
    draws = run(sampler, quadratic(weight, [[1.0]], [0.0]), 3000)
    assert_means_agree(np.concatenate([draws, draws**2], -1), [0, 1])


def test_weights_without_a_gradient_follow_their_own_groups_prior():
    unused, constant, sparse = (torch.zeros(2, requires_grad=True) for _ in range(3))
    groups = [
        {"params": [unused], "prior": sl.Normal(3.0)},
        {"params": [constant]},
        {"params": [sparse], "prior": sl.SpikeSlab(1.0, 0.25)},
    ]

    def closure():
        constant.grad = torch.zeros(2)
        return 0.0

    draws = run(sl.NSHMC(groups, sl.Laplace(0.01), warmup=200, seed=0), closure, 2200)[:, 200:]
    expected = np.repeat([3 * math.sqrt(2 / math.pi), 0.01, 0.25], 2)
    assert_means_agree(np.abs(draws), expected)


def test_data_may_change_between_steps():
    """Geweke's test: redrawing the data given the weight leaves the weight's prior invariant."""
    rng, weight, draws = np.random.default_rng(0), torch.zeros(1, requires_grad=True), []
    sampler = sl.NSHMC([weight], sl.Laplace(1.0), step_size=0.8, leapfrog_steps=2, seed=0)
    for _ in range(4000):
        sampler.step(quadratic(weight, [[1.0]], [rng.normal(weight.item())]))
        draws.append([weight.item(), abs(weight.item())])
    assert_means_agree([draws], [0, 1])
