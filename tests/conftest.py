import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from softleap import _native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=_native.available_isas())
def isa(request):
    """Runs a test on each instruction set that this machine has."""
    before = _native.selected_isa()
    _native.select_isa(request.param)
    yield request.param
    _native.select_isa(before)


@pytest.fixture(autouse=True)
def same_start():
    """No test's random numbers depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def ctrl_c():
    """Calling it presses Ctrl-C, even in a background job, whose shell has that ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


@pytest.fixture
def threads():
    """``threads(n)`` sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
