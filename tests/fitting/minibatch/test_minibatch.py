"""``fit`` with minibatches, on its defaults unless a test is about an argument."""

import copy
import itertools

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_friedman1
from torch import nn

import oracles
import softleap as sl
from softleap.fitting.preparation import prepare

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def fit(model, data, likelihood="categorical", **options):
    options = {"method": "minibatch", "seed": 0, "progress": False, **options}
    return sl.fit(model, data, likelihood, **options)


def mlp(inputs, outputs, *middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 64), *middle, nn.ReLU(), nn.Linear(64, outputs))


def split(x, y, rows):
    order = np.random.default_rng(0).permutation(len(y))
    x, y = torch.tensor(x[order], dtype=torch.float32), torch.tensor(y[order])
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    return split(x / 16, y, 1200)


@pytest.fixture(scope="module")
def trained(digits):
    model, (x, y) = mlp(64, 10), digits[0]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def accuracy(model, data):
    return float((model(data[0]).argmax(1) == data[1]).float().mean())


def test_a_sparse_network_is_nearly_as_accurate_as_a_dense_one(digits, trained):
    posterior = fit(mlp(64, 10), digits[0], sparsity=0.9)
    model, scores = posterior.sparse_model(), posterior.evaluate(digits[1])
    # Three standard errors of an accuracy on 597 examples.
    assert (
        min(accuracy(model, digits[1]), scores["accuracy"]) > accuracy(trained, digits[1]) - 0.025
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


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"sparsity": 0.5}], ids=str)
def test_one_epoch_of_fine_tuning_keeps_what_was_learned(digits, trained, options):
    posterior = fit(trained, digits[0], epochs=1, **options)
    assert posterior.evaluate(digits[1])["accuracy"] > accuracy(trained, digits[1]) - 0.025


@pytest.mark.parametrize("fresh_head", [False, True])
@pytest.mark.parametrize("unit", [1, 1e3])
def test_long_fine_tuning_on_few_examples_keeps_what_was_learned(digits, trained, fresh_head, unit):
    model = copy.deepcopy(trained)
    model[0].weight.data /= unit
    if fresh_head:
        model[2].reset_parameters()
    (x, y), (test_x, test_y) = digits
    posterior = fit(model, (unit * x[:100], y[:100]), epochs=2000, draws=20)
    before, after = model[0].weight.detach(), posterior.mean()["0.weight"]
    assert (after - before).norm() < 0.3 * before.norm()
    # From fresh weights, these examples give under 0.9.
    assert posterior.evaluate((unit * test_x, test_y))["accuracy"] > 0.9


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.kaiming_normal_,
        nn.init.orthogonal_,
        nn.init.uniform_,
        nn.init.zeros_,
        nn.init.ones_,
        nn.init.eye_,
        lambda weight: weight.data.exponential_(),
        lambda weight: nn.init.sparse_(weight, 0.95),
        lambda weight: weight.data.mul_(torch.randn(64).mul(2).exp()),
    ],
)
def test_no_initialiser_passes_for_a_trained_backbone(digits, initialise):
    model = mlp(64, 10)
    initialise(model[0].weight)
    assert prepare(model, digits[0], "categorical").backbone == {}


def test_fresh_layers_and_tables_are_no_part_of_a_backbone(digits, trained):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), *trained[:2], nn.Linear(64, 10))
    assert prepare(model, digits[0], "categorical").backbone == {"2.weight": True, "2.bias": False}
    sines = (torch.arange(64)[:, None] / 1.15 ** torch.arange(64)).sin()
    model = nn.Sequential(nn.Embedding.from_pretrained(sines, freeze=False), nn.Linear(64, 10))
    assert prepare(model, (digits[0][1], digits[0][1]), "categorical").backbone == {}


def test_a_fresh_first_layer_starts_in_standard_units(digits, trained):
    model = nn.Sequential(nn.Linear(3, 64), *trained[:2], nn.Linear(64, 10))
    nn.init.kaiming_normal_(model[0].weight)
    problem = prepare(model, (1e4 * torch.randn(1200, 3), digits[0][1]), "categorical")
    assert problem.backbone
    assert torch.equal(problem.model.module[0].weight, model[0].weight)


def test_fine_tuning_takes_smaller_steps_where_the_loss_is_sharper():
    torch.manual_seed(0)
    x = 1e3 * torch.randn(2000, 5)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
    with torch.no_grad():
        model[0].weight /= 1e3
        y = model(x) + 0.01 * torch.randn(2000, 1)
    assert fit(model, (x, y), "gaussian", epochs=3).evaluate((x, y))["rmse"] < 0.012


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


def test_a_spike_in_the_gradient_does_not_undo_a_sparse_network(digits):
    def final_nll(spike):
        calls = itertools.count()

        def likelihood(output, labels):
            nll = nn.functional.cross_entropy(output, labels, reduction="sum")
            return nll * spike if next(calls) == 350 else nll

        model = fit(mlp(64, 10), digits[0], likelihood, sparsity=0.95, epochs=10).sparse_model()
        return nn.functional.cross_entropy(model(digits[1][0]), digits[1][1]).item()

    assert final_nll(1e4) < 1.2 * final_nll(1)


def test_the_sparse_model_has_its_own_batch_statistics(digits):
    model = fit(mlp(64, 10, nn.BatchNorm1d(64)), digits[0], sparsity=0.9, epochs=5).sparse_model()
    variance, mean = torch.var_mean(model[0](digits[0][0]), 0)
    torch.testing.assert_close(model[1].running_mean, mean, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model[1].running_var, variance, rtol=1e-2, atol=1e-6)


def test_chains_differ(digits):
    draws = fit(mlp(64, 10), digits[0], epochs=3, chains=2, draws=4).draws["0.weight"]
    assert draws.shape == (2, 4, 64, 64) and not torch.equal(*draws)


def test_an_interrupt_keeps_the_draws_so_far(digits, ctrl_c):
    options = {"sparsity": 0.5, "epochs": 10, "draws": 20}
    whole = fit(mlp(64, 10), digits[0], **options).draws["0.weight"]
    options["callback"] = lambda p: p.step > 0.85 * p.steps and ctrl_c()
    part = fit(mlp(64, 10), digits[0], **options).draws["0.weight"]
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
def test_trouble_is_named(digits, options, error, cause):
    with pytest.raises(error, match=cause):
        fit(mlp(64, 10), digits[0], **options)
