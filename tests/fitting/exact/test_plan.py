"""When ``method="auto"`` samples exactly, and for how long."""

import numpy as np
import pytest
import torch
from torch import nn

import softleap as sl
from softleap.fitting.exact import plan
from softleap.fitting.preparation import prepare

never_warns = pytest.mark.filterwarnings("error::softleap.SamplingWarning")


def fit(model, x, y, likelihood="gaussian", **options):
    return sl.fit(model, (x, y), likelihood, seed=0, progress=False, **options)


def absolute_error(output, y):
    return (output[:, 0] - y).abs().sum()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells, self.head = kind(1, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


def mlp(inputs, width, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, width), activation(), nn.Linear(width, 1))


@pytest.mark.parametrize(
    ("make", "shape", "likelihood", "is_exact"),
    [
        (lambda: Recurrent(nn.GRU), (300, 30, 1), "gaussian", False),
        (lambda: Recurrent(nn.LSTM), (300, 30, 1), "gaussian", False),
        (lambda: nn.Linear(2, 1), (1_000_000, 2), absolute_error, True),
        (lambda: mlp(8, 50), (20_000, 8), "gaussian", True),
        (lambda: mlp(8, 50, nn.Mish), (20_000, 8), "gaussian", False),
        (lambda: mlp(8, 50, nn.Mish), (1000, 8), "gaussian", True),
        (lambda: mlp(8, 50), (200_000, 8), "gaussian", False),
    ],
)
def test_auto_goes_by_what_a_gradient_really_costs(make, shape, likelihood, is_exact):
    torch.manual_seed(0)
    problem = prepare(make(), (torch.randn(shape), torch.randn(shape[0])), likelihood)
    assert plan.is_affordable(problem, "auto") == is_exact


@never_warns
def test_two_nearly_equal_features_on_340000_rows_get_intervals_that_cover():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.999], [0.999, 1]], 340_000)
    y = 3 * x[:, 0] + rng.normal(size=len(x))
    weights = fit(nn.Linear(2, 1), x, y).draws["weight"].flatten(0, 2).numpy()
    spread = (len(x) * (1 - 0.999**2)) ** -0.5
    assert weights.std(0) == pytest.approx(spread, rel=0.1)
    assert weights.mean(0) == pytest.approx([3, 0], abs=4 * spread)


@never_warns
@pytest.mark.parametrize("rows", [10_000, pytest.param(340_000, marks=pytest.mark.large)])
def test_a_callable_loss_on_large_targets_finds_a_regressions_weights(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    y = 500 + x @ [40, -25] + rng.laplace(size=rows)
    posterior = fit(nn.Linear(2, 1), x, y, absolute_error)
    draws = torch.cat([posterior.draws["weight"][:, :, 0], posterior.draws["bias"]], 2).flatten(
        0, 1
    )
    assert posterior.summary().method == "exact"
    assert draws.mean(0).numpy() == pytest.approx([40, -25, 500], abs=5 * rows**-0.5)
    assert draws.std(0).numpy() == pytest.approx(rows**-0.5, rel=0.3)


def curve(noise):
    torch.manual_seed(0)
    x = torch.rand(60, 1) * 4 - 2
    return mlp(1, 8, nn.Tanh), x, (2 * x[:, 0]).sin() + noise * torch.randn(60)


@never_warns
def test_a_default_fit_stops_once_its_chains_have_mixed():
    summary = fit(*curve(0.5)).summary()
    assert summary.draws <= 1000
    assert summary.rhat < 1.05
    assert summary.ess > 200
    assert summary.settings["leapfrog steps"] <= 100  # its predictions need no more


def test_chains_that_stay_apart_go_on_until_the_budget_is_spent_and_a_seed_reproduces():
    class Root(nn.Module):
        """Its sign is in no way known, and the chains start on both sides of a high wall."""

        def __init__(self):
            super().__init__()
            self.root = nn.Parameter(torch.zeros(1))

        def forward(self, x):
            return x * self.root

    def squared(output, y):
        return 50 * (output[:, 0] ** 2 - y).square().sum()

    def run(seconds):
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.warns(sl.SamplingWarning, match="disagree"),
        ):
            patch.setattr(plan, "TORCH_BUDGET", seconds)
            return fit(Root(), np.ones((20, 1)), np.ones(20), squared, chains=16).draws["root"]

    short, long = run(0.05), run(0.1)
    assert 250 <= short.shape[1] < long.shape[1] < plan.MOST_DRAWS
    assert torch.equal(short, long[:, : short.shape[1]])


@pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")
@pytest.mark.parametrize("pause", [40, 100])
def test_shortened_trajectories_resume_to_the_same_bits(tmp_path, pause):
    def until(step, **options):
        return fit(*curve(0.5), callback=lambda p: p.step >= step and p.stop(), **options).draws

    until(pause, checkpoint=tmp_path / "fit")
    torch.testing.assert_close(
        dict(until(310, checkpoint=tmp_path / "fit")), dict(until(310)), rtol=0, atol=0
    )
