"""The whole ``IHLAdam.step()`` against its peers."""

import functools

import pytest
import torch

import softleap as sl
from bench import peers
from bench.shapes import SHAPES, make_params

PEERS = {
    "fused Adam": lambda params: torch.optim.Adam(params, fused=True).step,
    "default Adam": lambda params: torch.optim.Adam(params).step,
    "memory limit": peers.memory_limit,
    "eager reference": lambda params: ihl_step(params, backend="reference"),
    "compiled reference": peers.compiled,
    "DeepSpeed CPUAdam": peers.deepspeed,
    "pure Python": peers.pure_python,
}
SMALL_GOALS = {"fused Adam": 2.0, "compiled reference": 3.0, "eager reference": 10.0}
LARGE_GOALS = {**SMALL_GOALS, "fused Adam": 1.0, "memory limit": 0.9}
LARGE = ("resnet18", "gpt2")


def ihl_step(params, **options):
    return sl.IHLAdam(params, alpha=peers.ALPHA, **options).step


@functools.lru_cache(maxsize=1)
def params_of(model):
    return make_params(SHAPES[model])


@pytest.mark.parametrize(
    ("model", "peer"),
    [(m, p) for m in SHAPES for p in PEERS if not (p == "pure Python" and m in LARGE)],
)
def test_step(versus, model, peer):
    if peer == "DeepSpeed CPUAdam":
        pytest.importorskip("deepspeed")
    params = params_of(model)
    goal = (LARGE_GOALS if model in LARGE else SMALL_GOALS).get(peer)
    versus(f"IHLAdam.step: {model}", peer, ihl_step(params), PEERS[peer](params), goal)


@pytest.mark.parametrize("model", ["cnn1", "small200"])
def test_step_that_reads_the_cost(versus, model):
    params = params_of(model)
    ours = functools.partial(sl.IHLAdam(params).step, loss=torch.tensor(1.0))
    versus(f"IHLAdam.step(loss=...): {model}", "fused Adam", ours, PEERS["fused Adam"](params), 2.0)


def test_bfloat16_state(versus):
    params = params_of("gpt2")
    ours = ihl_step(params, state_dtype=torch.bfloat16)
    versus(
        "IHLAdam.step: gpt2, bfloat16 state", "fused Adam", ours, PEERS["fused Adam"](params), 1.3
    )


def test_ten_times_the_tensors(versus):
    """Time per parameter, at GPT-2's count of tensors and at ten times that."""
    once = [(64, 64)] * len(SHAPES["gpt2"])
    tenths = [ihl_step(make_params(once)) for _ in range(10)]
    ours = ihl_step(make_params(once * 10))
    theirs = lambda: [step() for step in tenths]  # noqa: E731
    versus("IHLAdam.step: 1,480 tensors", "ten optimizers of 148", ours, theirs, 0.9)
