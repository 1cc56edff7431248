"""At temperature 1, with a small step and a frozen preconditioner, against independent answers."""

import numpy as np
import pytest
import torch

import oracles
import softleap as sl

NOISE, SCALE = 0.5**0.5, 0.05
X, Y = oracles.diabetes()


def sample_lasso(prior, chains=24, steps=9000, **options):
    """Each chain is a tensor with its own minibatches, of about half the rows."""
    rng = np.random.default_rng(0)
    weights, grads = np.zeros((2, chains, X.shape[1]))
    params = [torch.from_numpy(row) for row in weights]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.from_numpy(grad)
    options = {"lr": 1e-3, "betas": (0.9, 0.99), "hyper_scale": 0.2, **options}
    sampler = sl.StochasticNSHMC(params, num_data=len(Y), prior=prior, seed=0, **options)
    draws = []
    for step in range(steps):
        batch = rng.integers(0, 2, (chains, len(Y)), dtype=bool)
        grads[:] = ((weights @ X.T - Y) * batch) @ X / (NOISE**2 * len(Y) / 2)
        sampler.step()
        if step > 1500 and step % 10 == 0:
            draws.append(weights.copy())
    return np.stack(draws, 1)


@pytest.fixture(scope="module")
def lasso():
    return oracles.lasso_gibbs(X, Y, NOISE, SCALE, 8000)


def test_the_bayesian_lasso(lasso):
    oracles.assert_moments_agree(sample_lasso(sl.Laplace(SCALE)), lasso)


def test_that_comparison_sees_a_wrong_temperature(lasso):
    with pytest.raises(AssertionError, match="standard errors"):
        oracles.assert_moments_agree(sample_lasso(sl.Laplace(SCALE), temperature=1.25), lasso)


@pytest.mark.parametrize(("scale", "inclusion"), [(SCALE, 0.5), (None, None)])
def test_spike_and_slab(scale, inclusion):
    draws = sample_lasso(sl.SpikeSlab(scale, inclusion), steps=9000, lr=4e-3)
    reference = oracles.spike_slab_gibbs(X, Y, NOISE, scale, inclusion, 500, hyper_scale=0.2)
    oracles.assert_moments_agree(draws, reference)
    oracles.assert_means_agree(draws != 0, reference != 0)


@pytest.mark.parametrize(
    ("prior", "energy", "atom"),
    [
        (sl.Normal(0.5), lambda w: 2 * w**2, 0),
        (sl.Laplace(0.5), lambda w: 2 * abs(w), 0),
        (sl.SpikeSlab(0.5, 0.5), lambda w: 2 * abs(w), 1),
        (sl.DoublePareto(0.5, 10), lambda w: 11 * np.log1p(abs(w) / 5), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_weights_with_no_gradient_follow_their_prior(prior, energy, atom):
    weight = torch.zeros(3000)
    weight.grad = torch.zeros(3000)
    sampler = sl.StochasticNSHMC([weight], lr=0.01, num_data=1000, prior=prior, seed=0)
    for _ in range(3000):
        sampler.step()
    draws = weight.view(4, -1).numpy()
    found = np.stack([draws, draws**2, draws != 0], -1)[..., : 2 + atom]
    oracles.assert_means_agree(found, oracles.quadrature(energy, atom)[: 2 + atom])
