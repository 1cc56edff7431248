"""A warning means that a measured check has failed, and a healthy fit gets none."""

import warnings

import pytest
import torch
from torch import nn

import softleap as sl
from softleap.fitting import checks

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(2000, 5, generator=GENERATOR)
VALUES = X[:, 0] + X[:, 1].abs() + 0.5 * torch.randn(2000, generator=GENERATOR)


def absolute(output, y):
    return (output[:, 0] - y).abs().sum()


TASKS = {
    "categorical": ("categorical", 2, VALUES > 0.8),
    "bernoulli": ("bernoulli", 1, VALUES > 0.8),
    "gaussian": ("gaussian", 1, VALUES),
    "callable": (absolute, 1, VALUES),
}


def fit(task, x=X, middle=(), **options):
    likelihood, outputs, y = TASKS[task]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 32), *middle, nn.ReLU(), nn.Linear(32, outputs))
    options = {"sparsity": 0.5, "epochs": 15, "validation": 0.4, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        post = sl.fit(model, (x, y), likelihood, seed=0, progress=False, **options)
    assert [str(warning.message) for warning in caught] == post.summary().warnings
    return post


def warned(task, **options):
    return " ".join(fit(task, **options).summary().warnings)


@pytest.mark.parametrize("task", TASKS)
def test_a_healthy_fit_is_silent(task):
    assert warned(task) == ""


@pytest.mark.parametrize("task", TASKS)
def test_a_fit_at_chance_is_called_that(task):
    assert "held-out examples the fit is no better than a constant" in warned(task, x=X.roll(1, 0))
    assert "no better than a constant" in warned(task, lr=1e-9, validation=False)


@pytest.mark.parametrize(
    ("task", "weights"),
    [
        ("bernoulli", {"class_weight": [1, 12]}),
        ("gaussian", {"sample_weight": (VALUES > 0.8) + 0.1}),
    ],
)
def test_a_weighted_fit_is_judged_by_its_weights(task, weights):
    assert warned(task, **weights) == ""
    assert "no better than a constant" in warned(task, x=X.roll(1, 0), **weights)


@pytest.mark.parametrize(("lifetime", "warns"), [(1000, True), (10, False)])
def test_a_loss_that_is_still_falling_is_told_from_one_that_has_settled(lifetime, warns):
    trace = (-torch.arange(100) / lifetime).exp() + 0.002 * torch.randn(
        50, 100, generator=GENERATOR
    )
    assert [bool(list(checks.descent(line[None]))) for line in trace] == [warns] * 50


def test_intervals_that_do_not_cover_are_named_with_their_cause():
    options = {"sparsity": None, "temperature": 1, "noise": 0.1}
    assert "Leave noise= out" in warned("gaussian", **options)


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(32), nn.Dropout(0.05)], ids=str)
def test_the_noise_is_that_of_the_network_as_it_predicts(middle):
    torch.manual_seed(0)
    x = torch.randn(4000, 5)
    y = x[:, 0] - x[:, 1] + 0.03 * torch.randn(4000)
    model = nn.Sequential(nn.Linear(5, 32), middle, nn.Linear(32, 1))
    post = sl.fit(
        model, (x[:2000], y[:2000]), "gaussian", method="minibatch", seed=0, progress=False
    )
    scores = post.evaluate((x[2000:], y[2000:]))
    assert post.noise.mean() < 0.045 and 0.86 < scores["coverage"] < 0.97, (
        post.noise.mean(),
        scores,
    )
