"""A compressed module in the hands of the rest of PyTorch."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import softleap as sl
from sparse_cases import thin_out


def build(seed=0):
    torch.manual_seed(seed)
    images = nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return thin_out(nn.Sequential(*images, nn.Flatten(), nn.Dropout(), nn.Linear(400, 4)), 0.8)


@pytest.fixture
def network():
    return build()


@pytest.fixture
def x():
    return torch.randn(20, 2, 10, 10)


@pytest.fixture
def fast(network, x):
    return sl.compress(network, x)


def test_training_mode_is_refused_until_eval(fast, x):
    expected = fast(x)
    parent = nn.Sequential(fast).train()
    with pytest.raises(RuntimeError, match="for inference"):
        parent(x)
    assert torch.equal(parent.eval()(x), expected) and not expected.requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_derivatives_by_the_input(network, fast, x):
    def gradient(module):
        return torch.autograd.grad(module(x.requires_grad_()).square().sum(), x)

    def tangent(module):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x.detach(), x.detach())))[1]

    for derivative in (gradient, tangent, lambda m: torch.func.jacrev(m)(x.detach()[:1])):
        torch.testing.assert_close(derivative(fast), derivative(network))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_tools_that_record_or_map_the_call(network, fast, x):
    other = torch.randn_like(x)
    torch.testing.assert_close(torch.jit.trace(fast, x)(other), network(other))
    torch.testing.assert_close(torch.vmap(fast)(other[None])[0], network(other))
    torch.testing.assert_close(make_fx(fast)(x)(other), network(other))
    with torch.inference_mode():
        torch.testing.assert_close(sl.compress(network, x)(other), network(other))


def test_other_types_and_devices(network, fast, x):
    for wrong in (x.double(), x.long(), x[:, :1]):
        with pytest.raises(RuntimeError, match=r"type|channels"):
            fast(wrong)
    torch.testing.assert_close(fast.double()(x.double()), network.double()(x.double()))
    assert fast.to("meta")(x.to("meta", torch.float64)).shape == (20, 4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
def test_a_value_that_is_not_finite_spreads_as_in_pytorch(network, fast, x, value):
    x[3, 1, 4, 4] = value
    torch.testing.assert_close(fast(x), network(x), equal_nan=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(fast, x, clone):
    expected = fast(x)
    twin = clone(fast)
    assert torch.equal(twin(x), expected) and repr(twin) == repr(fast)


def test_a_new_state_takes_effect(fast, x):
    fast(x)
    other = build(seed=1)
    fast.load_state_dict(sl.compress(other, x).state_dict())
    torch.testing.assert_close(fast(x), other(x))


def test_several_threads_at_once(network, x):
    inputs = [torch.randn(rows, 2, 10, 10) for rows in range(1, 41)]
    expected = list(map(sl.compress(network, x), inputs))
    fast = copy.deepcopy(sl.compress(network, x))  # so the threads also race to trace and plan it
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fast, inputs * 5), expected * 5))


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_a_forked_child_runs_alone(fast, threads):
    threads(2)
    x = torch.randn(200, 2, 10, 10)
    expected = fast(x).numpy()

    def compare():
        assert (fast(x).numpy() == expected).all()

    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
