"""Leave-one-out coverage, as a fit whose chains disagree reports it."""

import re

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import softleap as sl


def reported(monkeypatch, model, x, y, likelihood, **options):
    monkeypatch.setattr(sl.posterior.diagnostics, "RHAT_LIMIT", 0.5)
    with pytest.warns(sl.SamplingWarning, match="left out in turn") as caught:
        sl.fit(model, (x, y), likelihood, draws=190, seed=0, progress=False, **options)
    return int(re.search(r"hold (\d+)%", str(caught[0].message))[1]) / 100


def test_it_agrees_with_a_regressions_closed_form(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 30)), rng.normal(size=200)
    hat = x @ np.linalg.pinv(x)
    residuals = (y - hat @ y) / 0.6
    left_out = np.mean(abs(residuals / np.sqrt(1 - hat.diagonal())) < stats.norm.isf(0.05))
    seen = np.mean(abs(residuals / np.sqrt(1 + hat.diagonal())) < stats.norm.isf(0.05))
    model = nn.Linear(30, 1, bias=False)
    found = reported(monkeypatch, model, x, y, "gaussian", noise=0.6, prior=sl.Flat())
    assert abs(found - left_out) < (seen - left_out) / 2


@pytest.mark.parametrize(("likelihood", "outputs"), [("bernoulli", 1), ("categorical", 3)])
def test_a_right_classifiers_sets_cover(monkeypatch, likelihood, outputs):
    torch.manual_seed(0)
    x = torch.randn(600, 3)
    y = torch.distributions.Categorical(logits=x[:, : max(outputs, 2)]).sample()
    found = reported(monkeypatch, nn.Linear(3, outputs), x, y, likelihood)
    assert found == pytest.approx(0.9, abs=4 * 0.3 / 600**0.5)
