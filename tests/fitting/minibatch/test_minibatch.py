"""``fit`` with minibatches, on its defaults unless a test is about an argument."""

import itertools

import pytest
import torch
from sklearn.datasets import make_friedman1
from torch import nn

import oracles
import softleap as sl
from small_networks import accuracy, digits, fit, mlp, split, trained

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def test_a_sparse_network_is_nearly_as_accurate_as_a_dense_one():
    posterior = fit(mlp(64, 10), digits().train, sparsity=0.9)
    model, scores = posterior.sparse_model(), posterior.evaluate(digits().test)
    # Three standard errors of an accuracy on 597 examples.
    assert (
        min(accuracy(model, digits().test), scores["accuracy"])
        > accuracy(trained(), digits().test) - 0.025
    )
    kept = [
        posterior.draws[name][0].flatten(1).count_nonzero(1) for name in ("0.weight", "2.weight")
    ]
    assert (sum(kept) == 473).all() and min(map(min, kept)) > 0
    assert model[0].weight.count_nonzero() + model[2].weight.count_nonzero() == 473
    assert posterior.summary().temperature < 1


@pytest.mark.parametrize("sparsity", [None, 0.8])
def test_a_small_regression_finds_its_noise_and_covers(sparsity):
    x, y = make_friedman1(2500, noise=1.0, random_state=0)
    train, test = split((x - 0.5) * 12**0.5, 1e4 + 50 * y, 500)
    scores = fit(mlp(10, 1), train, "gaussian", sparsity=sparsity).evaluate(test)
    assert scores["rmse"] < 1.5 * 50  # a straight line leaves 2.6 times the noise
    assert scores["coverage"] == pytest.approx(0.9, abs=0.06)


def test_it_samples_the_same_posterior_as_the_exact_method():
    x, y = oracles.diabetes()
    torch.manual_seed(0)
    model = nn.Linear(10, 1, bias=False).double()
    options = {"noise": 0.7, "prior": sl.Laplace(0.05), "draws": 600, "epochs": 3000}
    draws = fit(model, (x, y), "gaussian", **options).draws["weight"]
    oracles.assert_moments_agree(draws[:, :, 0], oracles.lasso_gibbs(x, y, 0.7, 0.05, 3000))


def test_a_sharp_posterior_is_reached_and_has_about_the_right_spread():
    torch.manual_seed(0)
    x = torch.randn(30_000, 10)
    y = x @ torch.randn(10) + 0.01 * torch.randn(len(x))
    posterior = fit(nn.Linear(10, 1), (x, y), "gaussian", noise=0.01)
    spread = 0.01 / len(x) ** 0.5
    errors = posterior.mean()["weight"][0] - torch.linalg.lstsq(x.double(), y.double()).solution
    assert errors.abs().max() < 1.5 * spread
    # About ten effective draws of each of ten weights: three standard errors, and the heat.
    assert float(posterior.std()["weight"].mean()) == pytest.approx(spread, rel=0.3)


def test_a_spike_in_the_gradient_does_not_undo_a_sparse_network():
    def final_nll(spike):
        calls = itertools.count()

        def likelihood(output, labels):
            nll = nn.functional.cross_entropy(output, labels, reduction="sum")
            return nll * spike if next(calls) == 350 else nll

        model = fit(
            mlp(64, 10), digits().train, likelihood, sparsity=0.95, epochs=10
        ).sparse_model()
        return nn.functional.cross_entropy(model(digits().test[0]), digits().test[1]).item()

    assert final_nll(1e4) < 1.2 * final_nll(1)


def test_the_sparse_model_has_its_own_batch_statistics():
    model = fit(
        mlp(64, 10, nn.BatchNorm1d(64)), digits().train, sparsity=0.9, epochs=5
    ).sparse_model()
    variance, mean = torch.var_mean(model[0](digits().train[0]), 0)
    torch.testing.assert_close(model[1].running_mean, mean, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model[1].running_var, variance, rtol=1e-2, atol=1e-6)


def test_an_interrupt_keeps_the_draws_so_far(ctrl_c):
    options = {"sparsity": 0.5, "epochs": 10, "draws": 20}
    whole = fit(mlp(64, 10), digits().train, **options).draws["0.weight"]
    options["callback"] = lambda p: p.step > 0.85 * p.steps and ctrl_c()
    part = fit(mlp(64, 10), digits().train, **options).draws["0.weight"]
    assert 5 < part.shape[1] < 20 and torch.equal(part, whole[:, : part.shape[1]])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"lr": 1e30}, FloatingPointError, "diverged.*lr below"),
        ({"lr": 1e30, "sparsity": 0.9}, FloatingPointError, "diverged"),
        ({"sparsity": 0.9999}, ValueError, "too few for one in each"),
        ({"epochs": 1, "draws": 500}, ValueError, "too few for 500 draws"),
    ],
)
def test_trouble_is_named(options, error, cause):
    with pytest.raises(error, match=cause):
        fit(mlp(64, 10), digits().train, **options)
