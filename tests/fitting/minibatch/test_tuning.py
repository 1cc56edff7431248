"""What a fit chooses from its held-out rows, and what it leaves to the user."""

import pytest
import torch
from torch import nn

import softleap as sl
from small_networks import digits, fit, mlp

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def settings(*arguments, **options):
    return fit(*arguments, **options).summary().settings


@pytest.mark.parametrize("likelihood", ["categorical", nn.CrossEntropyLoss(reduction="sum")])
def test_the_dial_rises_for_labels_that_are_noisy(likelihood):
    x, y = digits().train
    noisy = torch.randint(10, y.shape).where(torch.rand(y.shape) < 0.5, y)
    clean, rough = (
        settings(mlp(64, 10), (x, labels), likelihood, epochs=100)["dial"] for labels in (y, noisy)
    )
    assert rough > 2 * clean


def test_a_regression_on_few_rows_is_warmer_than_on_many():
    x = torch.randn(20_000, 10)
    y = x[:, 0].abs() + 0.5 * torch.randn(len(x))
    few, many = (
        fit(mlp(10, 1), (x[:rows], y[:rows]), "gaussian", epochs=epochs).summary().temperature
        for rows, epochs in ((300, 400), (20_000, 5))
    )
    assert few > 10 * many


def test_the_step_size_follows_the_networks_sensitivity():
    class Amplified(nn.Module):
        def forward(self, x):
            return 100 * x

    # The same function as the usual network, of weights that are a hundred times smaller.
    sensitive = mlp(64, 10, Amplified()).append(Amplified())
    for parameter in sensitive.parameters():
        parameter.data /= 100
    usual, posterior = (fit(m, digits().train, epochs=10) for m in (mlp(64, 10), sensitive))
    assert posterior.summary().settings["lr"] < usual.summary().settings["lr"] / 3
    assert posterior.evaluate(digits().test)["accuracy"] > 0.9


def test_small_weights_that_must_grow_get_long_steps():
    model = mlp(64, 10)
    for parameter in model.parameters():
        parameter.data /= 100
    assert fit(model, digits().train, epochs=10).evaluate(digits().test)["accuracy"] > 0.9


def test_the_users_values_are_obeyed():
    options = {"lr": 0.004, "temperature": 0.02, "chains": 2, "draws": 3, "epochs": 2}
    summary = fit(mlp(64, 10), digits().train, prior=sl.Normal(0.5), **options).summary()
    assert (summary.settings["lr"], summary.temperature, summary.chains) == (0.004, 0.02, 2)
    assert summary.draws == 3 and not {"decay", "prior scale"} & summary.settings.keys()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (nn.Linear(64, 10), {}),
        (mlp(64, 10), {"temperature": 1}),
        (mlp(64, 10), {"prior": sl.SpikeSlab()}),
    ],
)
def test_a_posterior_is_neither_tuned_nor_calibrated(model, options):
    summary = fit(model, digits().train, epochs=1, **options).summary()
    assert (summary.temperature, summary.held_out, summary.examples) == (1, 0, 1200)
    assert not summary.is_tuned and "calibration factor" not in summary.settings


@pytest.mark.parametrize(
    ("validation", "held_out", "examples"), [(None, 120, 1200), (0.25, 300, 900), (False, 0, 1200)]
)
def test_only_rows_that_the_fit_held_out_itself_are_given_back(validation, held_out, examples):
    x, y = digits().train
    seen = []

    def loss(output, target):
        if output.requires_grad:
            seen.append(target[:, 1])
        return nn.functional.cross_entropy(output, target[:, 0], reduction="sum")

    numbered = torch.stack([y, torch.arange(1200)], 1)
    options = {"validation": validation, "epochs": 10, "batch_size": 60}
    options["callback"] = lambda p: (
        seen.clear() if p.step == p.steps // 10 else marks.append(len(seen))
    )
    marks = []
    summary = fit(mlp(64, 10), (x, numbered), loss, **options).summary()
    assert (summary.held_out, summary.examples) == (held_out, examples)
    assert len(torch.cat(seen[: marks[4]]).unique()) == 1200 - held_out
    assert len(torch.cat(seen[: marks[-1]]).unique()) == examples


def test_the_held_out_scores_are_of_draws_that_never_saw_those_rows():
    x, y = torch.randn(400, 64), torch.randint(2, (400,))
    posterior = fit(mlp(64, 2), (x, y), epochs=300, prior=sl.Flat(), temperature=1e-6)
    # Chance, and three standard errors on 40 rows.
    assert posterior.summary().validation["accuracy"] < 0.74
    assert posterior.evaluate((x, y))["accuracy"] > 0.95
    assert "tuned and calibrated" in str(posterior.summary())


def test_few_rows_share_their_steps_among_chains_from_different_starts():
    x, y = digits().train
    posterior = fit(mlp(64, 10), (x[:200], y[:200]))
    last = posterior.draws["0.weight"][:, -1].flatten(1)
    assert len(last) == 3 and posterior.summary().settings["steps"] == 1000
    assert torch.corrcoef(last).triu(1).abs().max() < 0.3


@pytest.mark.parametrize("rows", [3, 9, 30])
def test_a_handful_of_rows_fit(rows):
    x = torch.randn(rows, 4)
    posterior = fit(mlp(4, 1, nn.BatchNorm1d(64)), (x, x[:, 0]), "gaussian", epochs=30)
    assert posterior.predict(x).std.isfinite().all()
    assert not any("failed" in warning for warning in posterior.summary().warnings)


def test_patience_needs_no_validation_data_of_the_users():
    x, y = torch.randn(400, 64), torch.randint(2, (400,))
    summary = fit(mlp(64, 2), (x, y), epochs=100, patience=3).summary()
    assert "scored best" in summary.ending and summary.examples == 360
    with pytest.raises(ValueError, match="needs validation="):
        fit(nn.Linear(64, 2), (x, y), patience=3)


def test_a_run_that_its_schedule_stopped_short_says_so():
    warnings = fit(mlp(64, 10), digits().train, epochs=5, lr=2e-4).summary().warnings
    assert any("still falling" in warning for warning in warnings)
