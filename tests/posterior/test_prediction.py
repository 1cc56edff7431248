"""Predictions and metrics, against the plain formulas on every draw's output."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils import data as td

from known_draws import jittered_posterior, plain_outputs
from softleap import SpikeSlab
from softleap._support import memory
from softleap.model.likelihoods.classes import classification_metrics
from softleap.posterior import ensemble
from softleap.posterior.prediction import mixture_quantile

X = torch.randn(90, 4, generator=torch.Generator().manual_seed(0))
CLASSES = X[:, :3].argmax(1)
ENDS = torch.tensor([0.1, 0.9])


def mlp(outputs, *ending):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs), *ending)


@pytest.fixture(params=["together", "one by one, in chunks"])
def any_path(request, monkeypatch):
    if request.param != "together":
        monkeypatch.setattr(ensemble, "_GROUP_BYTES", 0)
        monkeypatch.setattr(memory, "CHUNK_BYTES", 4000)


@pytest.mark.parametrize("softmax", [False, True])
def test_categorical(any_path, softmax):
    model = mlp(3, *[nn.Softmax(1)] * softmax)
    post = jittered_posterior(
        model, (X, CLASSES), "categorical", SpikeSlab(), spread=1.0, zeros=0.3
    )
    draws = plain_outputs(post, model, X)
    draws = draws if softmax else draws.softmax(-1)
    mean, p = draws.mean(0), post.predict(X)
    assert_close(p.mean, mean)
    assert_close(p.std, draws.std(0, correction=0))
    assert_close(p.entropy, distributions.Categorical(mean).entropy())
    assert_close(
        p.mutual_information, p.entropy - distributions.Categorical(draws).entropy().mean(0)
    )
    assert_close(torch.stack(p.interval(0.8)), draws.quantile(ENDS, 0))

    confidence, guesses = mean.max(1)
    bins = np.digitize(confidence, np.linspace(0, 1, 16))
    gaps = (guesses == CLASSES).float() - confidence
    tables = sk.multilabel_confusion_matrix(CLASSES, guesses)
    expected = {
        "accuracy": sk.accuracy_score(CLASSES, guesses),
        "nll": -mean[range(90), CLASSES].log().mean().item(),
        "ece": sum(abs(gaps[bins == b].sum().item()) for b in set(bins)) / 90,
        "brier": (mean - nn.functional.one_hot(CLASSES)).square().sum(1).mean().item(),
        "sensitivity": sk.recall_score(CLASSES, guesses, average="macro"),
        "specificity": (tables[:, 0, 0] / tables[:, 0].sum(1)).mean(),
    }
    assert post.evaluate((X, CLASSES)) == pytest.approx(expected, abs=1e-5)
    assert classification_metrics(mean, CLASSES) == pytest.approx(expected, abs=1e-5)


def test_bernoulli(any_path):
    model, y = mlp(1), X[:, 0] > 0.3
    post = jittered_posterior(model, (X, y), "bernoulli", spread=1.0)
    mean, p = plain_outputs(post, model, X).sigmoid().mean(0), post.predict(X)
    assert_close(p.mean, mean)
    assert_close(p.entropy, distributions.Bernoulli(mean).entropy())
    got, guesses = post.evaluate((X, y)), mean[:, 0] > 0.5
    assert got["nll"] == pytest.approx(sk.log_loss(y, mean), abs=1e-5)
    assert got["brier"] == pytest.approx(sk.brier_score_loss(y, mean), abs=1e-5)
    assert got["sensitivity"] == pytest.approx(sk.recall_score(y, guesses))
    assert got["specificity"] == pytest.approx(sk.recall_score(y, guesses, pos_label=0))


def test_gaussian(any_path):
    model, y = mlp(2), X[:, :2] * torch.tensor([100.0, 0.1]) + 7
    post = jittered_posterior(model, (X, y), "gaussian", spread=0.5)
    draws = plain_outputs(post, model, X)
    parts = distributions.Normal(draws.movedim(0, -1), post.noise.flatten(0, 1).T)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(90, 2, 20)), parts
    )
    p = post.predict(X)
    assert_close(p.mean, mixture.mean, rtol=1e-4, atol=1e-4)
    assert_close(p.std, mixture.stddev, rtol=1e-4, atol=0)
    assert_close(p.epistemic_std, draws.std(0, correction=0), rtol=1e-4, atol=0)
    low, high = p.interval(0.9)
    assert (mixture.cdf(low) - 0.05).abs().max() < 1e-4
    assert (mixture.cdf(high) - 0.95).abs().max() < 1e-4
    expected = {
        "rmse": (mixture.mean - y).square().mean().sqrt().item(),
        "nll": -mixture.log_prob(y).mean().item(),
        "coverage": ((low < y) & (y < high)).float().mean().item(),
    }
    assert post.evaluate((X, y)) == pytest.approx(expected, rel=1e-4)


def test_quantiles_of_a_mixture_with_gaps():
    centres, noise = torch.tensor([[-50.0], [0.0], [0.0], [900.0]]), torch.full((4, 1), 0.01)
    for share, expected in [(0.125, -50), (0.5, 0), (0.875, 900)]:
        assert mixture_quantile(centres, noise, share).item() == pytest.approx(expected, abs=0.01)


def poisson(output, counts):
    return (output[:, 0].exp() - counts * output[:, 0]).sum()


def poisson_with_a_branch(output, counts):
    return poisson(output, counts) if output.isfinite().all() else output.sum()


@pytest.mark.parametrize("likelihood", [poisson, poisson_with_a_branch])
def test_callable(likelihood):
    model = mlp(1)
    post = jittered_posterior(model, (X, CLASSES), likelihood, draws=3, spread=0.5)
    draws = plain_outputs(post, model, X)
    assert_close(post.predict(X).mean, draws.mean(0))
    pooled = (CLASSES * draws[..., 0] - draws[..., 0].exp()).exp().mean(0)
    assert post.evaluate((X, CLASSES)) == pytest.approx(
        {"nll": -pooled.log().mean().item()}, rel=1e-5
    )


class MeanAndScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_scale = nn.Linear(4, 1), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.mean(x)[:, 0], self.log_scale


def test_a_model_with_several_outputs(any_path):
    def nll(output, y):
        return -distributions.Normal(output[0], output[1].exp()).log_prob(y).sum()

    post = jittered_posterior(MeanAndScale(), (X, X[:, 0]), nll, draws=3)
    means, log_scales = post.outputs(X)
    assert torch.equal(log_scales, post.draws["log_scale"])
    logs = distributions.Normal(means, log_scales.exp()[..., None]).log_prob(X[:, 0])
    expected = -logs.exp().mean((0, 1)).log().mean().item()
    assert post.evaluate((X, X[:, 0]))["nll"] == pytest.approx(expected, rel=1e-5)
    p = post.predict(X)
    assert_close(p.mean, (means.mean((0, 1)), log_scales.mean()))
    assert_close(
        p.interval(0.8)[1], (means.flatten(0, 1).quantile(0.9, 0), log_scales.quantile(0.9))
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1]).squeeze()


def test_a_model_that_vmap_cannot_run_and_that_squeezes_its_batch():
    model = Recurrent()
    post = jittered_posterior(model, (X, X[:, 0]), "gaussian")
    assert_close(post.outputs(X).flatten(0, 1), plain_outputs(post, model, X))
    assert_close(post.predict(X[:1]).mean, post.predict(X).mean[:1])


@pytest.fixture(scope="module")
def post():
    return jittered_posterior(mlp(3), (X, CLASSES), "categorical")


@pytest.mark.parametrize(
    "x",
    [
        X.double().numpy(),
        X.tolist(),
        (X, CLASSES),
        td.TensorDataset(X),
        td.DataLoader(list(zip(X, CLASSES, strict=True)), 7, shuffle=True),
    ],
)
def test_inputs_in_any_form(post, x):
    assert_close(post.predict(x).mean, post.predict(X).mean)


def test_refusals(post):
    with pytest.raises(ValueError, match="NaN, first in example 0"):
        post.predict(X * torch.nan)
    with pytest.raises(ValueError, match="cannot take"):
        post.predict(X[0])
    with pytest.raises(ValueError, match="no targets"):
        post.evaluate(X)
    with pytest.raises(ValueError, match="label 3 is out of range"):
        post.evaluate((X, CLASSES + 1))
    with pytest.raises(ValueError, match="between 0 and 1"):
        post.predict(X).interval(90)


def test_an_interval_is_never_of_other_inputs_than_its_mean(post, monkeypatch):
    x = X.clone()
    p = post.predict(x)
    x.neg_()
    assert_close(p.interval(), post.predict(X).interval())
    monkeypatch.setattr(memory, "CHUNK_BYTES", 4000)  # too little to remember the outputs
    x = X.clone()
    p = post.predict(x)
    x.neg_()
    with pytest.raises(RuntimeError, match="inputs have changed"):
        p.interval()


def test_threads_do_not_mix_up_draws(post, any_path):
    with ThreadPoolExecutor(4) as pool:
        for p in pool.map(post.predict, [X] * 8):
            assert_close(p.mean, post.predict(X).mean)


def test_autocast_changes_no_prediction(any_path):
    post = jittered_posterior(mlp(3), (X, CLASSES), "categorical")
    plain = post.predict(X)
    with torch.autocast("cpu"):
        cast = post.predict(X)
    assert_close((cast.mean, cast.std), (plain.mean, plain.std))


def test_a_callable_that_squeezes_its_output():
    def logistic(output, target):
        loss = nn.functional.binary_cross_entropy_with_logits
        return loss(output.squeeze(), target, reduction="sum")

    y = (X[:, 0] > 0).float()
    post = jittered_posterior(mlp(1), (X, y), logistic)
    mean = post.outputs(X).sigmoid().mean((0, 1))[:, 0]
    expected = nn.functional.binary_cross_entropy(mean, y).item()
    assert post.evaluate((X, y))["nll"] == pytest.approx(expected, rel=1e-4)


def test_an_interval_around_a_mean_of_zero():
    post = jittered_posterior(nn.Linear(4, 1, bias=False), (X, X[:, 0]), "gaussian")
    mean = post.draws["weight"].mean((0, 1))[0]
    for row in X[:10]:
        low, high = post.predict((row - mean * (row @ mean) / (mean @ mean))[None]).interval()
        assert low < 0 < high
