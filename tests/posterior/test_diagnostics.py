import pytest
import torch

from softleap.posterior.diagnostics import convergence, plainly_mixed


def autoregressive(correlation, chains=4, draws=1000):
    values = torch.randn(chains, draws, 6, generator=torch.Generator().manual_seed(0))
    for step in range(1, draws):
        values[:, step] *= (1 - correlation**2) ** 0.5
        values[:, step] += correlation * values[:, step - 1]
    return values


@pytest.mark.parametrize("chains", [1, 4])
def test_effective_sample_size_is_that_of_the_theory(chains):
    found = convergence(autoregressive(0.5, chains, 4000 // chains))
    assert found.median_ess == pytest.approx(4000 / 3, rel=0.2)  # an estimate is good to 10%
    assert found.rhat < 1.01


def test_the_quick_test_passes_only_what_the_full_one_would():
    good = autoregressive(0.3)
    assert plainly_mixed(good)
    one_chain = torch.tensor([1.0, 0, 0, 0]).view(4, 1, 1)
    drift = torch.linspace(0, 2, 1000).view(1, -1, 1)
    for bad in (good + one_chain, good * (1 + 2 * one_chain), good + drift, autoregressive(0.97)):
        found = convergence(bad)
        assert found.rhat > 1.05 or found.ess < 100
        assert not plainly_mixed(bad)


def test_chains_stuck_in_different_places_disagree():
    assert convergence(torch.arange(4.0).view(4, 1, 1).expand(4, 100, 2)).rhat > 2
