"""``python -m softleap demo``: both methods, and a sparse network, on the digits data."""

from __future__ import annotations

import copy
import statistics
import tempfile
import textwrap
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from softleap import NSHMC, IHLAdam, compress, fit
from softleap.model.likelihoods.classes import classification_metrics
from softleap.posterior.diagnostics import SamplingWarning

Split = tuple[Tensor, Tensor]

PLOT = Path("softleap-demo.png")
SPARSITY = 0.9
_BATCH_SIZE = 64


def digits() -> tuple[Split, Split]:
    """1,347 training and 450 held-out images of 8 by 8 pixels."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    test, train = torch.randperm(len(y)).tensor_split([450])
    return (x[train], y[train]), (x[test], y[test])


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def trained(model: nn.Module, data: Split, epochs: int) -> nn.Module:
    """An ordinary training loop, with IHLAdam in Adam's place."""
    from tqdm.auto import trange

    model, (x, y) = copy.deepcopy(model), data
    optimizer = IHLAdam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in trange(epochs, desc="IHL-Adam", unit="epoch"):
        for rows in torch.randperm(len(y)).split(_BATCH_SIZE):
            optimizer.zero_grad()
            loss = cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step(loss=loss)
        schedule.step()
    return model


def score(model: nn.Module, data: Split) -> dict[str, float]:
    return classification_metrics(model(data[0]).softmax(1), data[1])


def report(name: str, metrics: dict[str, float]) -> None:
    print(f"  {name:<34}accuracy {metrics['accuracy']:.1%}   NLL {metrics['nll']:.3f}", flush=True)


def report_speed(
    name: str, ours: Callable[[], object], theirs: Callable[[], object], repeat: int
) -> None:
    fast, slow = (
        1e6 * statistics.median(timeit.repeat(call, number=1, repeat=repeat))
        for call in (ours, theirs)
    )
    print(
        f"  {name:<34}{slow / fast:.1f}x faster   ({fast:,.0f} us against {slow:,.0f} us)",
        flush=True,
    )


def compare_methods(train: Split, test: Split, epochs: int, draws: int) -> None:
    print("1. Train and sample a 64-16-10 network; scores are on held-out images", flush=True)
    model = network(16)
    point = trained(model, train, epochs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SamplingWarning)  # they are printed with the results
        posterior = fit(model, train, "categorical", method="exact", chains=2, draws=draws)
    report("IHL-Adam", score(point, test))
    report(f"ns-HMC, 2 chains of {draws} draws", posterior.evaluate(test))
    summary = posterior.summary()
    print(f"  ns-HMC acceptance rate {statistics.mean(summary.acceptance or []):.2f}")
    for warning in summary.warnings:
        print(textwrap.indent(textwrap.fill(f"This short run warns: {warning}", 88), "  "))


def optimizer_step(backend: str, data: Split) -> Callable[[], object]:
    model = network(256)
    cross_entropy(model(data[0]), data[1]).backward()
    return IHLAdam(model.parameters(), alpha=0.8, backend=backend).step


def sampler_transition(backend: str, data: Split) -> Callable[[], object]:
    model = network(16)
    sampler = NSHMC(model.parameters(), step_size=1e-3, leapfrog_steps=10, backend=backend)

    def closure() -> Tensor:
        sampler.zero_grad()
        loss = cross_entropy(model(data[0]), data[1], reduction="sum")
        loss.backward()
        return loss

    return lambda: sampler.step(closure)


def compare_speeds(data: Split) -> None:
    print("\n2. The C++ kernels against their plain-PyTorch reference")
    cases = {
        "IHL-Adam step": optimizer_step,
        "ns-HMC transition, with gradients": sampler_transition,
    }
    for name, make in cases.items():
        report_speed(name, make("native", data), make("reference", data), repeat=30)


def sparsify(train: Split, test: Split, epochs: int) -> nn.Module:
    print(f"\n3. A 64-256-10 network with {SPARSITY:.0%} of its weights exactly zero", flush=True)
    model = network(256)
    dense = trained(model, train, epochs)
    posterior = fit(model, train, "categorical", sparsity=SPARSITY)
    sparse = posterior.sparse_model()
    for name, result in (("dense, IHL-Adam", dense), ("sparse_model()", sparse)):
        count = sum(int(p.count_nonzero()) for p in result.parameters() if p.ndim > 1)
        report(f"{name}, {count:,} weights", score(result, test))
    report("sparse posterior (approximate)", posterior.evaluate(test))
    posterior.plot(test, path=PLOT)
    print(f"  Saved traces, zeros per layer and a reliability diagram to {PLOT.resolve()}")
    return sparse


@torch.no_grad()
def compare_compressed(sparse: nn.Module, test: Split) -> None:
    from safetensors.torch import save

    print("\n4. The same network after softleap.compress, against PyTorch")
    images = test[0]
    fast = compress(sparse, images)
    report("compressed", score(fast, test))
    for name, x in (("one image", images[:1]), (f"{len(images)} images", images)):
        report_speed(name, partial(fast, x), partial(sparse, x), repeat=200)
    with tempfile.TemporaryDirectory() as folder:
        fast.save(path := Path(folder, "fast.safetensors"))
        small, dense = path.stat().st_size, len(save(sparse.state_dict()))
    print(f"  {'file':<34}{dense / small:.1f}x smaller   ({small:,} bytes against {dense:,})")


def main(epochs: int = 40, draws: int = 100) -> None:
    torch.manual_seed(0)
    train, test = digits()
    compare_methods(train, test, epochs, draws)
    compare_speeds(train)
    compare_compressed(sparsify(train, test, epochs), test)
