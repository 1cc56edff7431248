"""``fit(..., method="exact")`` against independent answers, and as a user meets it."""

import numpy as np
import pytest
import torch
from arviz_stats.base import array_stats
from scipy import stats
from torch import nn

import softleap as sl
from oracles import (
    assert_means_agree,
    assert_moments_agree,
    badly_scaled_regression,
    diabetes,
    lasso_gibbs,
)
from softleap._support import memory
from softleap.posterior.diagnostics import SamplingWarning

never_warns = pytest.mark.filterwarnings("error::softleap.SamplingWarning")
too_short_to_mix = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def fit(model, x, y, likelihood="gaussian", **options):
    options = {"method": "exact", "seed": 0, "progress": False, **options}
    return sl.fit(model, (x, y), likelihood, **options)


def linear(*shape, **options):
    torch.manual_seed(0)
    return nn.Linear(*shape, **options)


def small_fit(**options):
    x, y, _ = badly_scaled_regression(0, np.ones(3), correlation=0, rows=30)
    return fit(linear(3, 1), x, y, **options)


@never_warns
def test_lasso_matches_gibbs():
    x, y = diabetes()
    posterior = fit(linear(10, 1, bias=False), x, y, noise=0.7, prior=sl.Laplace(0.05))
    assert_moments_agree(posterior.draws["weight"][:, :, 0], lasso_gibbs(x, y, 0.7, 0.05, 5000))


def test_a_temperature_narrows_the_posterior_as_it_should():
    x, y, _ = badly_scaled_regression(0, np.ones(3), rows=30)
    model = linear(3, 1, bias=False)
    posterior = fit(model, x, y, noise=2.0, prior=sl.Normal(0.5), temperature=0.25)
    covariance = np.linalg.inv(x.T @ x / 2.0**2 + np.eye(3) / 0.5**2)
    errors = posterior.draws["weight"][:, :, 0].numpy() - covariance @ x.T @ y / 2.0**2
    expected = [0, 0, 0, *0.25 * covariance.diagonal()]
    assert_means_agree(np.concatenate([errors, errors**2], -1), expected)


def test_each_target_column_gets_its_own_noise():
    """Under a flat prior, a coefficient's variance is the classical one times dof / (dof - 2)."""
    x, y, _ = badly_scaled_regression(0, np.ones(2), rows=25)
    y = np.stack([y, 100 * np.random.default_rng(5).normal(size=25)], 1)
    draws = fit(linear(2, 2), x, y, prior=sl.Flat()).draws["weight"].numpy()
    design = np.c_[x, np.ones(25)]
    solution, squared_errors, *_ = np.linalg.lstsq(design, y)
    dof = 25 - 3 + 2  # the noise's InvGamma(1, about 0) prior adds two
    variance = np.outer(squared_errors / (dof - 2), np.linalg.inv(design.T @ design).diagonal()[:2])
    assert_means_agree(np.square(draws - solution[:2].T) / variance, np.ones((2, 2)))


def test_logistic_regression_matches_quadrature():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 1))
    y = rng.random(20) < 1 / (1 + np.exp(-2 * x[:, 0]))
    grid = np.stack(np.meshgrid(*[np.linspace(-12, 12, 601)] * 2), -1).reshape(-1, 2)
    logits = grid[:, :1] * x.T + grid[:, 1:]
    # With its scale integrated out, a one-element tensor's prior is (1 + |w|)**-3.
    mass = np.exp((y * logits - np.logaddexp(0, logits)).sum(1)) / np.prod((1 + abs(grid)) ** 3, 1)
    posterior = fit(linear(1, 1), x, y, "bernoulli", prior=sl.Laplace())
    draws = np.stack([posterior.draws[name].reshape(4, -1) for name in ("weight", "bias")], -1)
    expected = mass @ np.c_[grid, abs(grid)] / mass.sum()
    assert_means_agree(np.concatenate([draws, abs(draws)], -1), expected)


@pytest.mark.parametrize(
    ("scales", "correlation", "noise"),
    [
        (np.logspace(-2, 2, 10), 0.9, 0.5),
        (np.logspace(-1, 3, 10), 0.99, 0.1),
        (np.array([1e-4, 1, 1, 1]), 0.5, 0.01),
    ],
    ids=["four decades", "nearly collinear", "one tiny feature"],
)
@never_warns
def test_defaults_converge_and_cover_on_badly_scaled_regressions(scales, correlation, noise):
    rows, held = 500, 4000
    x, y, truth = badly_scaled_regression(3, scales, correlation, rows + held, noise)
    posterior = fit(linear(len(scales), 1), x[:rows], y[:rows])
    weights = posterior.draws["weight"][:, :, 0].double().numpy()
    predictions = weights @ x[rows : rows + 20].T + posterior.draws["bias"].numpy()
    assert array_stats.rhat(np.concatenate([predictions, weights], -1), 0, 1).max() < 1.01
    assert np.abs((weights.mean((0, 1)) - truth) / weights.std((0, 1))).max() < 4.5

    low, high = (e.flatten().numpy() for e in posterior.predict(x[rows:]).interval(0.9))
    # Coverage varies with the held-out rows, and with the noise that these training rows suggest.
    edge = stats.norm.isf(0.05)
    error = np.hypot(0.3 / held**0.5, 2 * stats.norm.pdf(edge) * edge / (2 * rows) ** 0.5)
    assert ((low < y[rows:]) & (y[rows:] < high)).mean() == pytest.approx(0.9, abs=4 * error)


@too_short_to_mix
def test_a_seed_reproduces_and_chains_differ():
    first, again, other = (small_fit(draws=10, seed=seed).draws["weight"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert len(torch.cat([first, other])[:, -1].unique(dim=0)) == 8


@too_short_to_mix
@pytest.mark.parametrize("chains", [1, 3])
def test_draws_are_thinned_to_fit_in_memory_with_progress_shown(monkeypatch, capsys, chains):
    monkeypatch.setattr(memory, "DEFAULT_DRAWS_BYTES", chains * 100 * 5 * 4)
    assert small_fit(chains=chains, progress=True).draws["weight"].shape == (chains, 100, 1, 3)
    assert "1300/1300" in capsys.readouterr().err


@too_short_to_mix
def test_ctrl_c_keeps_the_draws_so_far(ctrl_c):
    whole = small_fit(draws=200)
    with pytest.warns(SamplingWarning, match="interrupted"):
        part = small_fit(draws=200, callback=lambda p: p.step > 340 and ctrl_c())
    kept = part.summary().draws
    assert 140 < kept < 200 and torch.equal(part.draws["weight"], whole.draws["weight"][:, :kept])


@too_short_to_mix
def test_warmup_and_target_accept_are_obeyed():
    bold, careful = (
        small_fit(warmup=300, draws=300, target_accept=a).summary() for a in (0.6, 0.97)
    )
    assert careful.settings["warm-up"] == 300
    assert max(bold.acceptance) < 0.85 and min(careful.acceptance) > 0.9


@too_short_to_mix
def test_a_parameter_that_must_stay_positive_does():
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.sigma = nn.Parameter(torch.tensor([0.02]))

        def forward(self, x):
            return self.sigma.expand(len(x))

    def likelihood(sigma, y):
        return (sigma.log() + (y / sigma).square() / 2).sum()

    y = np.random.default_rng(0).normal(0, 0.05, 200)
    draws = fit(Spread(), np.zeros((200, 1)), y, likelihood, draws=100, chains=8).draws["sigma"]
    assert draws.mean((1, 2)).numpy() == pytest.approx(y.std(), abs=y.std() / 400**0.5)


def test_a_model_that_is_random_even_in_evaluation_is_refused():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, training=True))

    x, y, _ = badly_scaled_regression(0, np.ones(3), rows=30)
    with pytest.raises(ValueError, match=r"deterministic|random"):
        fit(Noisy(3, 1), x, y)


@too_short_to_mix
def test_a_network_with_dropout_learns_a_curve_with_exact_zeros():
    torch.manual_seed(0)
    x = torch.rand(80, 3) * 4 - 2
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 1))
    y = (2 * x[:, 0]).sin()
    posterior = fit(model, x, y + 0.1 * torch.randn(80), prior=sl.SpikeSlab(), draws=50, chains=2)
    assert (posterior.predict(x).mean.flatten() - y).square().mean().sqrt() < 0.1
    used = (posterior.draws["0.weight"] != 0).float().mean((0, 1, 2))
    assert used[0] > 2 * used[1:].max()


@too_short_to_mix
def test_an_augmented_data_set_is_held_at_one_reading():
    x = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))

    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return x[row] + 0.01 * torch.randn(3), x[row, 0]

    options = {"noise": 0.1, "method": "exact", "draws": 20, "chains": 1, "progress": False}
    post = sl.fit(linear(3, 1), Augmented(), "gaussian", seed=0, **options)
    assert post.evaluate((x, x[:, 0]))["rmse"] < 0.1
