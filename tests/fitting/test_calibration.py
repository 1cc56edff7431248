"""Calibration is measured on held-out rows, and goes wherever the predictions go."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import softleap as sl
from small_networks import fit, mlp
from softleap.fitting.factor import WIDE, best_factor
from softleap.model.likelihoods.classes import classification_metrics

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(8300, 20, generator=GENERATOR)
VALUES = X[:, 0] + X[:, 1] + torch.randn(len(X), generator=GENERATOR)
FLAGS = (VALUES > 0).long()
FEW, HELD, TEST = slice(300), slice(300, 2300), slice(2300, None)
# Nothing curbs this network, which learns its 300 rows by heart.
OVERFIT = {"epochs": 150, "batch_size": 100, "prior": sl.Flat(), "temperature": 1e-6, "lr": 0.01}
SPARSE = {**OVERFIT, "sparsity": 0.3, "prior": sl.SpikeSlab(100.0)}
MOST_ECE = 0.05  # three standard errors on 2,000 rows held out and 6,000 scored


def overfit(model, y, likelihood, options=OVERFIT):
    return fit(model, (X[FEW], y[FEW]), likelihood, validation=(X[HELD], y[HELD]), **options)


def ece(chances):
    return classification_metrics(chances.detach(), FLAGS[TEST])["ece"]


@pytest.mark.parametrize(
    ("likelihood", "outputs", "end"),
    [("categorical", 2, ()), ("categorical", 2, (nn.Softmax(1),)), ("bernoulli", 1, ())],
)
def test_a_classifier_is_calibrated_in_every_form(likelihood, outputs, end, tmp_path):
    def chances(logits):
        if outputs == 1:
            logits = torch.cat([0 * logits, logits], 1)
        return logits if end else logits.softmax(1)

    model = mlp(20, outputs).extend(end)
    posterior = overfit(model, FLAGS, likelihood, SPARSE)
    assert ece(chances(posterior.outputs(X[TEST])[0, -1])) > 3 * MOST_ECE
    assert posterior.evaluate((X[TEST], FLAGS[TEST]))["ece"] < MOST_ECE
    assert ece(chances(posterior.sparse_model()(X[TEST]))) < MOST_ECE
    posterior.save(tmp_path / "p")
    loaded, mean = sl.load(tmp_path / "p", model), posterior.predict(X[FEW]).mean
    assert_close(loaded.predict(X[FEW]).mean, mean)
    assert_close(loaded.as_module()(X[FEW]), mean)


def test_a_last_layer_that_cannot_absorb_the_factor_is_left_as_it_was():
    posterior = overfit(mlp(20, 2).append(nn.Tanhshrink()), FLAGS, "categorical", SPARSE)
    assert posterior.summary().settings["calibration factor"] < 0.5
    ratio = posterior.sparse_model()[2].weight.norm() / posterior.mean()["2.weight"].norm()
    assert ratio.item() == pytest.approx(1, abs=0.05)


def test_random_labels_put_a_floor_under_the_probabilities():
    labels = X[:, :4].argmax(1)
    labels = torch.randint(4, labels.shape).where(torch.rand(len(X)) < 0.3, labels)
    posterior = fit(mlp(4, 4), (X[:6000, :4], labels[:6000]), epochs=5, validation=0.3)
    # A share of 0.3 on 1,800 rows has a standard error of 0.015; the grid's step is 0.05.
    assert posterior.summary().settings["random labels"] == pytest.approx(0.3, abs=0.075)
    assert posterior.predict(10 * X[:100, :4]).mean.min() > 0.05


def test_a_regression_covers_though_it_has_no_residuals():
    posterior = overfit(mlp(20, 1), VALUES, "gaussian")
    assert posterior.evaluate((X[FEW], VALUES[FEW]))["rmse"] < 0.3
    assert posterior.evaluate((X[TEST], VALUES[TEST]))["coverage"] == pytest.approx(0.9, abs=0.025)


def test_a_noise_that_was_given_stays():
    posterior = overfit(mlp(20, 1), VALUES, "gaussian", {"noise": 0.2, "epochs": 2})
    assert_close(posterior.noise, torch.full_like(posterior.noise, 0.2))


def test_a_callables_quantile_is_moved_to_where_it_holds(tmp_path):
    def pinball(output, y):
        error = y - output[:, 0]
        return torch.maximum(0.9 * error, -0.1 * error).sum()

    posterior = overfit(mlp(20, 1), VALUES, pinball, SPARSE)
    posterior.save(tmp_path / "p")
    loaded = sl.load(tmp_path / "p", mlp(20, 1))
    raw, *calibrated = (
        float((VALUES[TEST] < quantile[:, 0]).float().mean())
        for quantile in (
            posterior.outputs(X[TEST])[0, -1],
            loaded.predict(X[TEST]).mean,
            loaded.as_module()(X[TEST]),
            loaded.sparse_model()(X[TEST]),
        )
    )
    assert raw < 0.8 and calibrated == pytest.approx([0.9] * 3, abs=0.025)


def test_calibration_keeps_the_class_weights():
    options = {"epochs": 20, "class_weight": {0: 1, 1: 9}}
    posterior = overfit(mlp(20, 2), FLAGS, "categorical", options)
    # On the boundary the classes are as likely, and so weigh 9 to 1.
    boundary = X[TEST][(X[TEST, 0] + X[TEST, 1]).abs() < 0.1]
    assert posterior.predict(boundary).mean[:, 1].mean() > 0.75


def test_rows_with_no_error_among_them_ask_for_a_modest_factor():
    margins = torch.full((100,), 4.0)
    nlls = [float(nn.functional.softplus(-factor * margins).sum()) for factor in WIDE]
    assert 1 < best_factor(WIDE, nlls).value < 2
