"""Spike and slab among many features: on a single layer's weights, and on gates."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.linear_model import LassoCV, LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

import softleap as sl

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def fit(model, x, y, likelihood, **options):
    return sl.fit(model, (x, y), likelihood, seed=0, progress=False, **options)


def inclusion(posterior, name="weight"):
    return (posterior.draws[name] != 0).double().mean((0, 1)).flatten().numpy()


def two_of_many(seed, rows, features):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + 1000, features))
    return x, 2 * x[:, 0] - 1.5 * x[:, 1], rng


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [("gaussian", {}), (lambda f, y: (f[:, 0] - y).square().sum() / 0.18, {"draws": 100})],
    ids=["named", "callable"],
)
def test_two_of_a_thousand_features_are_found_from_fifty_rows(likelihood, options):
    x, signal, rng = two_of_many(0, 50, 1000)
    y = signal + 0.3 * rng.normal(size=len(x))
    posterior = fit(nn.Linear(1000, 1), x[:50], y[:50], likelihood, prior=sl.SpikeSlab(), **options)
    assert np.flatnonzero(inclusion(posterior) > 0.5).tolist() == [0, 1]
    lasso = LassoCV(alphas=20).fit(x[:50], y[:50]).predict(x[50:])
    ours = posterior.predict(x[50:]).mean.flatten().numpy()
    assert np.square(ours - signal[50:]).mean() < np.square(lasso - signal[50:]).mean()


def test_a_sparse_logistic_regression_on_34_rows_predicts_as_well_as_the_best_l1_penalty():
    losses = []
    for seed in range(3):
        x, signal, _ = two_of_many(seed, 34, 100)
        y = signal > 0
        posterior = fit(nn.Linear(100, 1), x[:34], y[:34], "bernoulli", prior=sl.SpikeSlab())
        assert inclusion(posterior).argmax() < 2
        rivals = (
            LogisticRegression(C=c, l1_ratio=1, solver="liblinear", random_state=0)
            for c in (0.3, 1, 3, 10)
        )
        best = min(log_loss(y[34:], r.fit(x[:34], y[:34]).predict_proba(x[34:])) for r in rivals)
        losses.append((posterior.evaluate((x[34:], y[34:]))["nll"], best))
    ours, theirs = np.mean(losses, 0)
    assert ours < theirs


class Gated(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(max(groups) + 1))
        self.register_buffer("groups", torch.tensor(groups))
        self.layers = nn.Sequential(nn.Linear(len(groups), 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x * self.gate[self.groups])


def test_gates_find_friedmans_five_inputs_among_two_hundred():
    x, y = make_friedman1(900, 200, noise=1.0, random_state=11)
    x, groups = (x - 0.5) * 12**0.5, [*range(197), 196, 196, 196]
    prior = {"gate": sl.SpikeSlab(1.0), "layers.0.weight": sl.Normal(1.0)}
    torch.manual_seed(0)
    options = {"prior": prior, "draws": 50, "warmup": 60, "chains": 2}
    posterior = fit(Gated(groups), x[:400], y[:400], "gaussian", **options)
    included = inclusion(posterior, "gate")
    assert included[:5].min() > 0.9
    assert included[5:].max() < 0.5
    assert included[5:].any()  # they are tried
    assert posterior.evaluate((x[400:], y[400:]))["rmse"] < 1.3  # without the curved one, 1.8
