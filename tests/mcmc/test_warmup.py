import math
from itertools import groupby

import pytest

from softleap.mcmc.warmup import Tuning, adapted_leapfrog_steps, window


@pytest.mark.parametrize("warmup", [1, 4, 5, 7, 20, 150, 500, 1001])
def test_windows_tile_the_warm_up(warmup):
    for found, members in groupby(range(warmup), lambda done: window(done, warmup)):
        assert list(found) == list(members)


def test_windows_double_and_leave_the_last_fifth_to_the_step_size():
    ends = sorted({window(done, 500).stop for done in range(500)})
    assert ends == [6, 12, 25, 50, 100, 200, 400, 500]


@pytest.mark.parametrize("start", [1e-8, 1.0, 1e3])
def test_dual_averaging_finds_the_step_size_from_anywhere(start):
    tuning = Tuning(start)
    for done in range(500):
        span = window(done, 500)
        acceptance = math.exp(-((tuning.step_size / 0.01) ** 2))
        tuning.adapt_step_size(0.8 - acceptance, done - span.start + 1, len(span))
    assert tuning.step_size == pytest.approx(0.01 * math.sqrt(-math.log(0.8)), rel=0.02)


@pytest.mark.parametrize("acceptance", [0.0, 1.0])
def test_the_step_size_stays_bounded(acceptance):
    tuning = Tuning(1.0)
    for count in range(1, 100_001):
        tuning.adapt_step_size(0.8 - acceptance, count, 100_000)
    assert 0.9e-12 < tuning.step_size < 1.1e4


def test_the_length_is_a_quarter_period_and_grows_gradually():
    assert adapted_leapfrog_steps([4.0], [0.0], [0.1], 20) == pytest.approx(10 * math.pi)
    assert adapted_leapfrog_steps([4.0], [5.0], [0.1], 20) == pytest.approx(50)
    assert adapted_leapfrog_steps([1e6], [0.0], [0.1], 20) == 80
    assert adapted_leapfrog_steps([0.0], [0.0], [0.1], 20) == 20  # the chain never moved
