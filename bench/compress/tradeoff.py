"""Accuracy against latency: CNN_1 made faster in three ways."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import softleap as sl
from bench.compress import peers, trained
from bench.compress.timing import Contest
from bench.sparsity.runs import predict, score

BATCHES = (1, 64)
WORK, WEIGHTS, NARROW, CHANNELS = (
    "softleap, by multiply-adds",
    "softleap, by weights",
    "narrower dense network, ONNX Runtime",
    "Torch-Pruning, ONNX Runtime",
)
# For each series, its colour and how to make each of its points.
SERIES = {
    WORK: (
        "#0072b2",
        {f"{z:.0%}": partial(trained.fitted, "cnn_1", z, "multiply-adds") for z in (0.9, 0.96)},
    ),
    WEIGHTS: (
        "#56b4e9",
        {f"{z:.0%}": partial(trained.fitted, "cnn_1", z) for z in (0.9, 0.98)},
    ),
    NARROW: (
        "#555555",
        {f"{w:g}": partial(trained.narrow, w) for w in (1.0, 0.5, 0.25, 0.125)},
    ),
    CHANNELS: (
        "#e69f00",
        {f"{w:g}": partial(trained.channel_pruned, w) for w in (0.5, 0.25, 0.125)},
    ),
}


def contests() -> Iterator[Contest]:
    test = trained.splits().test
    for series, (_, points) in SERIES.items():
        for label, make in points.items():
            module, calls = make(), {}
            for batch in BATCHES:
                x = test.images[:batch]
                if series.startswith("softleap"):
                    calls[str(batch)] = partial(sl.compress(module, x), x)
                else:
                    plain = module.to(memory_format=torch.contiguous_format)
                    calls[str(batch)] = peers.onnx_runtime(peers.exported(plain, x), x)
            scored = sl.compress(module, x) if series.startswith("softleap") else module
            accuracy = score(predict(scored, test.images), test.labels)["accuracy"]
            facts = {"series": series, "label": label, "accuracy": accuracy}
            yield Contest(f"{series}: {label}", calls, facts)


def table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Method | Sparsity or width | Accuracy % | Batch 1, us | Batch 64, us |",
        "|---" * 5 + "|",
    ]
    for r in results:
        times = " | ".join(f"{r['seconds'][str(batch)] * 1e6:,.0f}" for batch in BATCHES)
        lines.append(f"| {r['series']} | {r['label']} | {100 * r['accuracy']:.1f} | {times} |")
    return "\n".join(lines)


def draw(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, batch in zip(figure.subplots(1, 2, sharey=True), BATCHES, strict=True):
        for series, (colour, _) in SERIES.items():
            own = [r for r in results if r["series"] == series]
            points = [(r["seconds"][str(batch)] * 1e6, 100 * r["accuracy"]) for r in own]
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=series)
            for r, point in zip(own, points, strict=True):
                if series.startswith("softleap"):
                    place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                    axes.annotate(r["label"], point, color=colour, fontsize="small", **place)
        axes.set(xscale="log", xlabel="microseconds a call, one thread", title=f"Batch {batch}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.margins(0.1)
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="test accuracy, %")
    figure.axes[1].legend(frameon=False, loc="lower right", fontsize="small")
    figure.suptitle(f"CNN_1 on Fashion-MNIST, {trained.EPOCHS} epochs for each network")
    figure.savefig(path, dpi=110)
