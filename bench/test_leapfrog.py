"""A leapfrog step of NSHMC against the bare closure, on a 10-16-1 MLP with 442 rows.

The goal is a ratio of at most 1.15. A step's cost is all of ``NSHMC.step``, divided by its steps.
"""

import statistics
import time

import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import softleap as sl

GOAL = 1.15


def network_and_closure():
    x, y = (torch.tensor(values, dtype=torch.float32) for values in load_diabetes(return_X_y=True))
    x, y = (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))
    params = list(model.parameters())

    def closure():
        for param in params:  # far cheaper than zero_grad(), which would flatter the ratio
            param.grad = None
        loss = nn.functional.mse_loss(model(x), y, reduction="sum")
        loss.backward()
        return loss

    return params, closure


@pytest.mark.benchmark(group="leapfrog")
@pytest.mark.parametrize(
    "options",
    [
        {"leapfrog_steps": None},
        {"leapfrog_steps": 100},
        {"leapfrog_steps": 50},
        {"leapfrog_steps": 20},
        {"leapfrog_steps": 50, "prior": sl.SpikeSlab()},
        {"leapfrog_steps": 50, "backend": "reference"},
    ],
    ids=["adapted", "100", "50", "20", "50-spike-slab", "50-reference"],
)
def test_leapfrog_step(benchmark, capsys, options):
    params, closure = network_and_closure()
    sampler = sl.NSHMC(params, warmup=50, seed=0, **options)
    for _ in range(50):
        sampler.step(closure)
    bare, sampled, steps = [], [], []

    def transition():
        start = time.perf_counter()
        sampler.step(closure)
        steps.append(sampler.info.leapfrog_steps)
        sampled.append((time.perf_counter() - start) / steps[-1])

    def bare_closures():  # between the rounds, so that both meet the same machine
        start = time.perf_counter()
        for _ in range(50):
            closure()
        bare.append((time.perf_counter() - start) / 50)

    benchmark.pedantic(transition, setup=bare_closures, rounds=60)
    ratio = statistics.median(ours / alone for ours, alone in zip(sampled, bare, strict=True))
    benchmark.extra_info["ratio"] = ratio
    with capsys.disabled():
        print(
            f"\n{options}: {statistics.mean(steps):.0f} steps of "
            f"{statistics.median(sampled) * 1e6:.0f} us, closure "
            f"{statistics.median(bare) * 1e6:.0f} us, ratio {ratio:.2f} (goal {GOAL})"
        )
