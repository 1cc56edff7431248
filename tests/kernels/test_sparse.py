"""The sparse kernels against PyTorch's dense layers in float64."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from softleap import _native
from softleap.compression.native import Kind, NativeLayer
from sparse_cases import (
    ACTIVATIONS,
    Residual,
    assert_equal_to_rounding,
    random_network,
    run_natively,
    runner_of,
    thin_out,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture
def each_isa():
    """Yields once on each instruction set, so that one network serves for all."""
    before = _native.selected_isa()
    yield lambda: map(_native.select_isa, _native.available_isas())
    _native.select_isa(before)


@settings(max_examples=80)
@given(st.integers(0, 2**31), st.sampled_from([1, 2, 15, 16, 19, 70]))
def test_any_network_in_any_layout(each_isa, seed, examples):
    network, shape = random_network(seed)
    x = torch.randn(examples if len(shape) < 3 else min(examples, 19), *shape)
    runner = runner_of(network, x[:1])
    outputs = [run_natively(runner, x, group) for _ in each_isa() for group in (0, 1, 16, 64)]
    assert_equal_to_rounding(torch.stack(outputs), network, x)


def large_networks():
    """Large enough to be cut into panels, and shared between threads."""
    block = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.GELU(), nn.Conv2d(48, 48, 1))
    images = nn.Sequential(
        *(nn.Conv2d(3, 48, 5, 2, 2), nn.ReLU(), Residual(block, nn.Identity())),
        *(nn.Conv2d(48, 32, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2240, 10)),
    )
    rows = nn.Sequential(nn.Linear(700, 1100), nn.ReLU(), nn.Linear(1100, 33))
    small = nn.Sequential(nn.Linear(700, 150), nn.Tanh(), nn.Linear(150, 3))
    cases = (images, 0.4, (3, 29, 41)), (rows, 0.5, (700,)), (small, 0.8, (700,))
    return [(thin_out(network, zeros), shape) for network, zeros, shape in cases]


@pytest.mark.parametrize(
    ("case", "examples", "group"),
    [(0, 1, 0), (0, 5, 1), (0, 3, 16), (1, 1, 0), (1, 20, 0), (2, 64, 0), (2, 200, 0)],
)
def test_the_same_bits_at_any_thread_count(each_isa, threads, case, examples, group):
    network, shape = large_networks()[case]
    x = torch.randn(examples, *shape)
    runner, outputs = runner_of(network, x[:1]), []
    for _ in each_isa():
        alone, *shared = (threads(n) or run_natively(runner, x, group) for n in (1, 2, 3))
        assert all(torch.equal(alone, other) for other in shared)
        outputs.append(alone)
    threads(1)
    assert_equal_to_rounding(torch.stack(outputs), network, x)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations_over_their_whole_range(each_isa, activation):
    network = nn.Sequential(nn.Linear(1, 1, bias=False), activation)
    nn.init.ones_(network[0].weight)
    sizes = torch.cat([torch.logspace(-20, 15, 200), torch.linspace(0, 12, 400)])
    x = torch.cat([sizes, -sizes])[:, None]
    runner, exact = runner_of(network, x[:1]), activation(x.double())
    for _ in each_isa():
        for group in (1, 16):
            output = run_natively(runner, x, group).double()
            torch.testing.assert_close(output, exact, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("group", [1, 16])
def test_an_input_that_is_not_moderate_is_declined_wherever_it_is(isa, group, value):
    x = torch.zeros(19, 37)
    schedule, shape = runner_of(nn.Sequential(nn.Linear(37, 2), nn.ReLU()), x).plan(x.shape, group)
    for place in range(x.numel()):
        x.view(-1)[place] = value
        assert not schedule.run(x, torch.empty(shape), 1)
        x.view(-1)[place] = 0
    assert schedule.run(x, torch.empty(shape), 1)


def linear_layer(**changes):
    arrays = np.array([0, 5]), np.ones(2, np.float32), np.zeros(2, np.float32)
    layer = NativeLayer(Kind.LINEAR, 0, columns=3)
    layer.positions, layer.weights, layer.bias = arrays
    return dataclasses.replace(layer, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        *({"positions": np.array(p)} for p in ([0, 6], [-1, 2], [3, 3], [4, 1], [1], [0.0, 1.0])),
        *({"input": 1}, {"input": -1}, {"residual": 1}, {"groups": 0}, {"groups": 3}),
        *({"columns": 0}, {"kind": 9}, {"activation": (99, 0, 0)}, {"x": (1, 0, 1, 0, 0)}),
    ],
    ids=str,
)
def test_indices_are_checked_before_any_use(changes):
    with pytest.raises(ValueError, match="a sparse layer has"):
        _native.SparseNetwork([linear_layer(**changes)])


def test_shapes_and_tensors_that_do_not_fit_are_declined():
    network = _native.SparseNetwork([linear_layer()])
    for shape in [(0, 3, 1, 1), (1, 4, 1, 1), (1, 3, 0, 1), (1, 2**32 + 3, 1, 1), (1, -3, 1, -1)]:
        assert network.schedule(*shape, 1, 0) is None
    schedule = network.schedule(4, 3, 1, 1, 1, 0)
    x, out = torch.ones(4, 3), torch.empty(4, 2)
    assert schedule.run(x, out, 1) and out.eq(1).all()
    for bad in (x[:3], x.double(), torch.ones(3, 4).T, x.to("meta"), x.numpy()):
        assert not schedule.run(bad, out, 1)
    assert not schedule.run(x, out[:3], 1)
