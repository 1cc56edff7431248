"""Whole steps on a GPU, host time included. Each figure is for ``STEPS`` steps and one wait."""

import functools

import pytest
import torch

import softleap as sl
from bench.shapes import SHAPES
from softleap.optim.stochastic_nshmc import REDRAW_EVERY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STEPS = REDRAW_EVERY  # so that the sampler's steps that wait are counted
MODELS = {**SHAPES, "gpt2 x 4": SHAPES["gpt2"] * 4}
FUSED_GOALS = {"cnn1": 2.0, "resnet18": 2.0}
_BUFFERS_MOVED = 7  # a step reads four and writes three


@functools.lru_cache(maxsize=1)
def params_of(model):
    """Made on the card: filling and sending gigabytes would take longer than the benchmark."""
    params = [
        torch.nn.Parameter(0.05 * torch.randn(shape, device="cuda")) for shape in MODELS[model]
    ]
    for param in params:
        param.grad = -0.02 * param.detach()
    return params


def ihl_step(params):
    """With the default schedule, and a loss that is on the GPU."""
    loss = torch.ones((), device="cuda")
    return functools.partial(sl.IHLAdam(params, backend="native").step, loss=loss)


def copy_of_the_same_bytes(params):
    source = torch.zeros(sum(p.nbytes for p in params) // 8, device="cuda")
    target = torch.empty_like(source)
    return lambda: [target.copy_(source) for _ in range(_BUFFERS_MOVED)]


@pytest.fixture
def compare(versus):
    def finished(step):
        def steps():
            for _ in range(STEPS):
                step()
            torch.cuda.synchronize()

        return steps

    def run(group, peer, ours, theirs, goal=None):
        group = f"{group}, {STEPS} steps on {torch.cuda.get_device_name()}"
        versus(group, peer, finished(ours), finished(theirs), goal)

    return run


@pytest.mark.parametrize("model", SHAPES)
def test_ihl_adam_against_fused_adam(compare, model):
    params = params_of(model)
    ours, fused = ihl_step(params), torch.optim.Adam(params, fused=True).step
    goal = FUSED_GOALS.get(model)
    compare(f"IHLAdam.step: {model}", "fused Adam", ours, fused, goal)


@pytest.mark.parametrize("model", ["gpt2", "gpt2 x 4"])
def test_ihl_adam_against_the_bandwidth(compare, model):
    params = params_of(model)
    ours, copy = ihl_step(params), copy_of_the_same_bytes(params)
    compare(f"IHLAdam.step: {model}", "copy of the same bytes", ours, copy, 0.9)


@pytest.mark.parametrize("model", SHAPES)
def test_minibatch_step_against_fused_adam(compare, model):
    params = params_of(model)
    ours = sl.StochasticNSHMC(params, 1e-5, num_data=48_000, warmup=10**9, backend="native").step
    fused = torch.optim.Adam(params, fused=True).step
    goal = 1 / 1.2
    compare(f"StochasticNSHMC.step: {model}", "fused Adam", ours, fused, goal)
