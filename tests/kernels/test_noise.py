"""The generator: known answers, normality and independence. Each bound is a 1e-5 tail or less."""

import numpy as np
import pytest
import torch
from scipy import stats

import softleap as sl
from softleap.kernels import launch, rules
from softleap.kernels.reference import noise

SIZE = 1 << 20
SIGMAS = 5


def normals(size=SIZE, **where):
    values = np.empty(size)
    sl.kernels.draw_momentum_(values, **{"seed": 0, **where})
    return values


@pytest.mark.parametrize(
    ("quad", "step", "key", "words"),
    [  # Random123's published answers for Philox4x32-7
        (0, 0, 0, "5f6fb709 0d893f64 4f121f81 4f730a48"),
        (-1, 2**64 - 1, 2**64 - 1, "5207ddc2 45165e59 4d8ee751 8c52f662"),
    ],
)
def test_philox_known_answers(quad, step, key, words):
    got = noise.philox(torch.tensor([quad]), step, key)[0].tolist()
    assert " ".join(f"{word % 2**32:08x}" for word in got) == words


def test_normality(isa):
    values = normals()
    assert stats.kstest(values, "norm").pvalue > 1e-5
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(values**power) - mean) < SIGMAS * np.sqrt(variance / SIZE)
    beyond = int(np.sum(np.abs(values) > 3.5))
    assert stats.binomtest(beyond, SIZE, 2 * stats.norm.sf(3.5)).pvalue > 1e-5


def assert_independent(a, b):
    assert abs(np.corrcoef(a, b)[0, 1]) < SIGMAS / np.sqrt(len(a))
    assert abs(np.corrcoef(a**2, b**2)[0, 1]) < SIGMAS / np.sqrt(len(a))
    edges = np.linspace(0, 1, 17)
    cells = np.histogram2d(stats.norm.cdf(a), stats.norm.cdf(b), bins=(edges, edges))[0]
    assert stats.chisquare(cells.ravel()).pvalue > 1e-5


@pytest.mark.parametrize("lag", [1, 2, 3, 4, 8, 256, 2048])
def test_elements_are_independent(lag):
    blocks = normals(2 * lag * (SIZE // 8 // lag)).reshape(-1, 2, lag)
    assert_independent(blocks[:, 0].ravel(), blocks[:, 1].ravel())


@pytest.mark.parametrize("change", [{"seed": 1}, {"step": 1}, {"step": 2**32}, {"key": 1}], ids=str)
def test_streams_are_independent(change):
    assert_independent(normals(SIZE // 8), normals(SIZE // 8, **change))


def test_one_element_is_independent_from_step_to_step():
    rows = [torch.empty(1, dtype=torch.float64) for _ in range(20_000)]
    count = len(rows)
    sums = torch.empty(count, dtype=torch.float64)
    columns = (rows, [None] * count)
    launch(
        rules.DRAW_MOMENTUM, columns, np.empty(0), step=[*range(count)], keys=[0] * count, sums=sums
    )
    values = torch.cat(rows).numpy()
    assert_independent(values[::2], values[1::2])


def test_chains_are_independent():
    momentum = torch.empty(2, SIZE // 8, dtype=torch.float64)
    sums = torch.empty(2, dtype=torch.float64)
    launch(rules.DRAW_MOMENTUM, ([momentum], [None]), np.empty(0), chains=2, sums=sums)
    assert_independent(*momentum.numpy())


def test_a_prefix_does_not_depend_on_the_length():
    assert np.array_equal(normals(1001), normals(5000)[:1001])


def test_the_minibatch_samplers_noise_is_even_and_independent(isa):
    weight, grad, momentum, grad_rms = np.zeros((4, SIZE // 4))
    options = {"num_data": 2, "betas": (0, 0.999), "step": 1, "seed": 0}
    sl.kernels.stochastic_step_(weight, grad, momentum, grad_rms, **options)
    levels, places, counts = np.unique(momentum, return_inverse=True, return_counts=True)
    assert len(levels) == 256
    assert levels.mean() == pytest.approx(0, abs=1e-12)
    assert levels.var() == pytest.approx(1, abs=2e-5)
    assert stats.chisquare(counts).pvalue > 1e-5
    for lag in (1, 2, 4, 16, 512):
        pairs = places.reshape(-1, 2, lag) // 16
        cells = np.bincount((16 * pairs[:, 0] + pairs[:, 1]).ravel())
        assert stats.chisquare(cells).pvalue > 1e-5


def test_lift_is_uniform_over_the_dead_zone(isa):
    latent = np.empty(SIZE // 8)
    sl.kernels.lift_(latent, np.zeros_like(latent), sl.SpikeSlab(1.0, 0.25), seed=0)
    assert stats.kstest(latent, "uniform", args=(-3, 6)).pvalue > 1e-5
