"""Inputs that nothing was tuned on: other types, layouts, groupings, threads and interfaces."""

import io

import numpy as np
import pytest
import torch

import softleap as sl
from bench.shapes import SHAPES, make_params
from softleap import _native

CONVNET = [(96, 48, 5, 5), (96,), (160, 96, 3, 3), (160,), (333, 1777), (333,)]
VARIANTS = {
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "channels_last": {"channels_last": True},
    "amsgrad and decay": {"options": {"amsgrad": True, "weight_decay": 0.01}},
    "one thread": {"threads": 1},
    "5,000 tiny tensors": {"shapes": [(7,), (3, 11)] * 2500},
    "200 groups": {"shapes": SHAPES["small200"], "grouped": True},
    "one scalar": {"shapes": [()]},
    **{isa: {"isa": isa} for isa in _native.available_isas()},
}
OPTIMIZERS = {
    "IHLAdam": lambda params, **options: sl.IHLAdam(params, alpha=0.8, **options),
    "StochasticNSHMC": lambda params: sl.StochasticNSHMC(params, num_data=50_000),
}


@pytest.fixture(autouse=True)
def restore_machine():
    isa, threads = _native.selected_isa(), torch.get_num_threads()
    yield
    _native.select_isa(isa)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (o, v)
        for o in OPTIMIZERS
        for v in VARIANTS
        if o == "IHLAdam" or "options" not in VARIANTS[v]
    ],
)
def test_step(versus, optimizer, name):
    variant = VARIANTS[name]
    _native.select_isa(variant.get("isa", _native.selected_isa()))
    torch.set_num_threads(variant.get("threads", torch.get_num_threads()))

    def params():
        layout = {key: variant[key] for key in ("dtype", "channels_last") if key in variant}
        made = make_params(variant.get("shapes", CONVNET), **layout)
        return [{"params": [param]} for param in made] if "grouped" in variant else made

    options = variant.get("options", {})
    ours = OPTIMIZERS[optimizer](params(), **options)
    theirs = torch.optim.Adam(params(), fused=True, **options)
    versus(f"{optimizer}.step against fused Adam", name, ours.step, theirs.step)


@pytest.mark.parametrize("size", [100, 3_000_017])
@pytest.mark.parametrize("kernel", ["soft_threshold_", "draw_momentum_", "leapfrog_", "ihl_adam_"])
def test_kernel(versus, kernel, size):
    """On NumPy arrays, against the shortest PyTorch for the same result."""
    arrays = np.random.default_rng(0).random((4, size), dtype=np.float32) + 1
    a, b, c, d = torch.from_numpy(arrays.copy())
    prior = sl.Laplace(1.0)

    def leapfrog():
        c.sub_(b + (a / 1e-4 - b).clamp_(-1, 1), alpha=1e-6)
        a.add_(c, alpha=1e-6)

    def ihl_adam():
        grad = a.abs().add_(1e-8).pow_(0.2).div_(0.8).mul_(b)
        c.lerp_(grad, 0.1)
        d.mul_(0.999).addcmul_(grad, grad, value=0.001)
        a.addcdiv_(c, d.sqrt().add_(1e-8), value=-1e-3)

    arguments, keywords, theirs = {
        "soft_threshold_": ((arrays[0], 1e-6), {}, lambda: a.sub_(a.clamp(-1e-6, 1e-6))),
        "draw_momentum_": ((arrays[0],), {"seed": 0}, lambda: a.normal_().dot(a).item()),
        "leapfrog_": (
            arrays[:3],
            {"kick": 1e-6, "drift": 1e-6, "gamma": 1e-4, "prior": prior},
            leapfrog,
        ),
        "ihl_adam_": (arrays, {"step": 10_000, "alpha": 0.8}, ihl_adam),
    }[kernel]
    ours, arguments = getattr(sl.kernels, kernel), tuple(arguments)
    versus(f"kernels, {size:,} elements", kernel, lambda: ours(*arguments, **keywords), theirs)


@pytest.mark.parametrize("model", ["small200", "resnet18"])
def test_checkpoint(versus, model):
    def round_trip(kind):
        optimizer = kind(make_params(SHAPES[model]))
        optimizer.step()

        def run():
            file = io.BytesIO()
            torch.save(optimizer.state_dict(), file)
            file.seek(0)
            optimizer.load_state_dict(torch.load(file))

        return run

    versus(
        "checkpoint round trip against Adam",
        model,
        *map(round_trip, (sl.IHLAdam, torch.optim.Adam)),
    )
