"""A weight of 2 counts as two such examples."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close
from torch.utils import data as td

import softleap as sl
from known_draws import total_nll
from oracles import assert_means_agree
from softleap.fitting.preparation import prepare

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(120, 3, generator=GENERATOR, dtype=torch.float64)
NOISY = X[:, 0] + torch.randn(120, generator=GENERATOR)
COUNTS = torch.arange(120) % 4
QUIET = {"seed": 0, "progress": False}


def absolute(output, y):
    return (output[:, 0] - y).abs().sum()


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        ("categorical", 3, X.argmax(1)),
        ("categorical", 3, X.softmax(1)),
        ("bernoulli", 3, X > 0),
        ("bernoulli", 1, NOISY.sigmoid()),
        ("gaussian", 2, 5 + X[:, :2] * X[:, 1:]),
        (absolute, 1, NOISY),
    ],
)
def test_weights_are_repeats(likelihood, outputs, y):
    model, rows = nn.Linear(3, outputs).double(), torch.repeat_interleave(COUNTS)
    weighted = prepare(model, (X, y), likelihood, sample_weight=COUNTS.tolist())
    repeated = prepare(model, (X[rows], y[rows]), likelihood)
    assert_close(total_nll(weighted), total_nll(repeated))
    assert weighted.noise.count == repeated.noise.count


def test_a_weighted_regression_has_the_posterior_of_weighted_least_squares():
    model, w = nn.Linear(3, 1, bias=False).double(), COUNTS.double()
    post = sl.fit(model, (X, NOISY), "gaussian", 2.0, prior=sl.Flat(), sample_weight=w, **QUIET)
    covariance = torch.linalg.inv(X.T @ (w[:, None] * X) / 4)
    errors = (post.draws["weight"][:, :, 0] - covariance @ X.T @ (w * NOISY) / 4).numpy()
    assert_means_agree(np.concatenate([errors, errors**2], -1), [0, 0, 0, *covariance.diag()])


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 5.0}])
@pytest.mark.parametrize(("likelihood", "outputs"), [("bernoulli", 1), ("categorical", 2)])
def test_class_weights_are_scikit_learns(class_weight, likelihood, outputs):
    y = np.where(NOISY > 1.2, "rare", "common")
    options = {"temperature": 0, "prior": sl.Flat(), "epochs": 400, "batch_size": 120, "lr": 0.1}
    options |= {"class_weight": class_weight, "validation": False, **QUIET}
    post = sl.fit(nn.Linear(3, outputs), (X, y), likelihood, **options)
    theirs = LogisticRegression(C=1e9, class_weight=class_weight).fit(X.numpy(), y)
    assert post.classes == post.predict(X).classes == ["common", "rare"]
    assert post.predict(X).mean[:, -1].numpy() == pytest.approx(
        theirs.predict_proba(X)[:, 1], abs=0.01
    )
    assert post.evaluate((X, y))["accuracy"] == pytest.approx(theirs.score(X, y), abs=0.01)


def test_a_weighted_samplers_weights_are_sample_weights_of_mean_one():
    model, data = nn.Linear(3, 3).double(), td.TensorDataset(X, X.argmax(1))
    loader = td.DataLoader(data, 8, sampler=td.WeightedRandomSampler(7.0 * COUNTS, 1000))
    repeating = td.DataLoader(data, 8, sampler=torch.repeat_interleave(COUNTS + 1).tolist())
    for given, weights in ((loader, COUNTS / 1.5), (repeating, (COUNTS + 1) / 2.5)):
        expected = total_nll(prepare(model, data, "categorical", sample_weight=weights))
        assert_close(total_nll(prepare(model, given, "categorical")), expected)


def test_weights_follow_their_rows_through_a_split():
    y = torch.where(COUNTS > 0, X[:, 0], 1e3)  # the rows of weight 0 are nonsense
    options = {
        "sample_weight": COUNTS,
        "validation": 0.3,
        "temperature": 0,
        "epochs": 200,
        "lr": 0.05,
    }
    post = sl.fit(nn.Linear(3, 1), (X, y), "gaussian", 0.1, **options, **QUIET)
    assert post.evaluate((X, X[:, 0]))["rmse"] < 0.02


def test_a_series_of_class_weights_is_read_by_label():
    model, data = nn.Linear(3, 3).double(), (X, X.argmax(1))
    given = pd.Series({2: 1.0, 0: 3.0, 1: 7.0}), [3.0, 7.0, 1.0]
    assert_close(*(total_nll(prepare(model, data, "categorical", class_weight=w)) for w in given))


@pytest.mark.parametrize(("likelihood", "outputs"), [("bernoulli", 1), ("categorical", 2)])
def test_class_weights_treat_a_soft_label_as_its_hard_ones(likelihood, outputs):
    model, share = nn.Linear(3, outputs).double(), (COUNTS + 0.5).double() / 4
    soft = share if outputs == 1 else torch.stack([1 - share, share], 1)
    hard, counts = (X.repeat(2, 1), torch.arange(240) // 120), torch.cat([1 - share, share])
    assert_close(
        total_nll(prepare(model, (X, soft), likelihood, class_weight=[1, 4])),
        total_nll(prepare(model, hard, likelihood, class_weight=[1, 4], sample_weight=counts)),
    )


def test_held_out_labels_are_ignored_though_no_training_label_is():
    model, y = nn.Linear(3, 1).double(), (NOISY > 0).long()

    def held_out_nll(validation):
        problem = prepare(model, (X, y), "bernoulli", validation=validation)
        return sum(problem.terms(batch) for batch in problem.held_out.chunks())

    kept = COUNTS > 0
    assert_close(held_out_nll((X, y.where(kept, -100))), held_out_nll((X[kept], y[kept])))
