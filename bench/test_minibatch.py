"""``StochasticNSHMC.step()`` against its peers, and a minibatch ``fit`` against an Adam loop."""

import copy
import functools
import statistics
import time

import pytest
import torch

import softleap as sl
from bench.paper.data import Split
from bench.paper.networks import NETWORKS
from bench.shapes import SHAPES, make_params
from bench.sparsity.rivals import BATCH_SIZE, train_adam
from softleap.optim.stochastic_nshmc import REDRAW_EVERY

NUM_DATA = 48_000
VARIANTS = {
    "default": {},
    "spike-and-slab": {"prior": sl.SpikeSlab(1.0, 0.5)},
    "sparsity": {"sparsity": 0.9, "temperature": 0.01, "prior": sl.Laplace(1.0), "ramp": (0, 0)},
}
GOALS = {"fused Adam": 1 / 1.5, "SGHMC": 5.0}


def sghmc(params):
    """The posteriors package's whole update, on a log posterior that costs next to nothing."""
    posteriors = pytest.importorskip("posteriors")

    class Given(torch.autograd.Function):
        @staticmethod
        def forward(*weights):
            return torch.zeros(())

        @staticmethod
        def setup_context(context, inputs, output):
            pass

        @staticmethod
        def backward(context, _):
            return tuple(param.grad for param in params)

    transform = posteriors.sgmcmc.sghmc.build(
        lambda weights, _: (Given.apply(*weights.values()), torch.empty(0)), lr=1e-3
    )
    state = transform.init({str(place): p.detach() for place, p in enumerate(params)})
    return functools.partial(transform.update, state, None, inplace=True)


def seconds(function, times=1):
    start = time.perf_counter()
    for _ in range(times):
        function()
    return (time.perf_counter() - start) / times


@pytest.mark.parametrize(
    ("peer", "variant"), [*(("fused Adam", name) for name in VARIANTS), ("SGHMC", "default")]
)
@pytest.mark.parametrize("model", SHAPES)
def test_step(benchmark, model, peer, variant):
    """Ours is the mean over whole cycles, so the steps that redraw scales or prune count."""
    params = make_params(SHAPES[model])
    sampler = sl.StochasticNSHMC(params, 1e-5, num_data=NUM_DATA, warmup=10**9, **VARIANTS[variant])
    sampler.step()
    sampler.prune()
    others = make_params(SHAPES[model])
    theirs = sghmc(others) if peer == "SGHMC" else torch.optim.Adam(others, fused=True).step
    theirs()
    small = seconds(sampler.step) < 0.002
    # Taken in turns, so that a change in the machine's speed falls on both alike.
    rounds, ours_each, theirs_each = (25, REDRAW_EVERY, 8) if small else (4, REDRAW_EVERY // 4, 1)
    our_times = []

    def before_each_round():
        our_times.append(seconds(sampler.step, ours_each))
        for _ in range(theirs_each - 1):
            theirs()

    benchmark.group = f"StochasticNSHMC.step, {variant}: {model}"
    benchmark.pedantic(theirs, setup=before_each_round, rounds=rounds)
    ours = statistics.median(our_times) if small else statistics.mean(our_times)
    benchmark.extra_info.update(contender=peer, goal=GOALS[peer], ours=ours)


@pytest.mark.parametrize("sparsity", [None, 0.9])
@pytest.mark.parametrize(("network", "rows"), [("mlp", NUM_DATA), ("cnn_1", 2048)])
def test_epoch(benchmark, network, rows, sparsity):
    """The time that two more epochs add to ``fit``, which leaves out its work before and after."""
    torch.manual_seed(0)
    images = torch.randn(rows, 1, 28, 28)
    data = Split(images, images.flatten(1)[:, :10].argmax(1))
    model = NETWORKS[network](dropout=0.0)
    options = {"sparsity": sparsity, "batch_size": BATCH_SIZE, "draws": 1, "progress": False}
    fit = functools.partial(sl.fit, model, data, "categorical", **options)
    our_times = []

    def adam():  # from fresh weights, as fit starts: a network that is trained on runs slower
        train_adam(copy.deepcopy(model), data, epochs=2, lr=1e-3)

    def before_each_round():
        our_times.append(seconds(lambda: fit(epochs=3)) - seconds(lambda: fit(epochs=1)))

    benchmark.group = f"two epochs of fit, sparsity={sparsity}: {network}"
    benchmark.pedantic(adam, setup=before_each_round, rounds=5)
    ours = statistics.median(our_times)
    benchmark.extra_info.update(contender="fused Adam loop", goal=1 / 1.1, ours=ours)
