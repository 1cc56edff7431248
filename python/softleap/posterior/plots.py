"""Traces, zeros per layer and a reliability diagram."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from softleap.posterior.features import FeatureTable
from softleap.posterior.record import Monitors, describe_draws
from softleap.posterior.summary import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LAYERS, _MAX_FEATURES = 24, 25


def new_figure(shown: bool) -> Figure:
    """Only a figure to be shown goes through pyplot, which keeps it alive and picks a GUI."""
    if shown:
        from matplotlib import pyplot

        return pyplot.figure()
    from matplotlib.figure import Figure

    return Figure()


def _trace(axes: Axes, values: Tensor, title: str, unit: str) -> None:
    from matplotlib.ticker import MaxNLocator

    for chain, line in enumerate(values.cpu()):
        marker = "." if len(line) < 40 else None
        axes.plot(line, linewidth=0.8, alpha=0.8, marker=marker, label=f"chain {chain}")
    axes.set(title=title, xlabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _loss_trace(axes: Axes, nll: Tensor) -> None:
    _trace(axes, nll, "Training NLL", "recorded step")
    if nll.numel() and nll.min() > 0 and nll.max() > 10 * nll.min():
        axes.set_yscale("log")
    if 1 < len(nll) <= 8:
        axes.legend(fontsize="small", ncols=2)


def _held_out(axes: Axes, curve: dict[str, list[float]], final: float | None) -> None:
    axes.plot(curve["step"], curve["nll"], marker=".", linewidth=0.8, label="as the fit went")
    if final is not None:
        axes.axhline(final, color="grey", linestyle="--", linewidth=1, label="the result")
    axes.set(title="Held-out NLL", xlabel="step")
    axes.legend(fontsize="small")


def _zeros(axes: Axes, summary: Summary) -> None:
    names = [name for name, share in summary.zeros.items() if share > 0] or list(summary.zeros)
    largest = sorted(names, key=summary.sizes.__getitem__)[-_MAX_LAYERS:]
    shown = [name for name in names if name in largest]
    bars = axes.barh(shown, [100 * summary.zeros[name] for name in shown], height=0.6)
    for label in axes.get_yticklabels():
        label.set_parse_math(False)  # a name may hold dollar signs
    axes.bar_label(bars, fmt="%.1f", padding=2, fontsize="small")
    part = "" if shown == names else f" (largest {len(shown)})"
    axes.set(title=f"Zeros per layer{part}", xlabel="% of weights exactly zero", xlim=(0, 112))
    axes.tick_params(axis="y", labelsize="small")
    margin = 0.5 + max(4 - len(shown), 0) / 2  # a lone bar would fill the panel
    axes.set_ylim(len(shown) - 1 + margin, -margin)


def _reliability(axes: Axes, table: Tensor, regression: bool, data_name: str) -> None:
    axes.set_title(f"Reliability on {data_name}")
    if not len(table):
        axes.text(0.5, 0.5, "not defined for a callable likelihood", ha="center")
        axes.set_axis_off()
        return
    claimed, observed, counts = table.T
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1, label="ideal")
    label = "observed" if regression else "observed (area: examples)"
    areas = 30 if regression else 8 + 300 * counts / counts.sum()
    axes.scatter(claimed, observed, areas, alpha=0.8, label=label, clip_on=False, zorder=3)
    labels = ("interval level", "coverage") if regression else ("confidence", "accuracy")
    axes.set(xlabel=labels[0], ylabel=labels[1], xlim=(0, 1.03), ylim=(-0.03, 1.03))
    axes.legend(fontsize="small", loc="lower right", markerscale=0.5)


def draw_features(figure: Figure, table: FeatureTable) -> None:
    rows, labels = table.foremost(_MAX_FEATURES), table.labels
    values, places = {name: v[rows] for name, v in table.values.items()}, range(len(rows))
    figure.set_size_inches(10 if "mean" in values else 6.5, 1.3 + 0.27 * len(rows))
    figure.set_layout_engine("constrained")
    left, *right = figure.subplots(1, 1 + ("mean" in values), sharey=True, squeeze=False)[0]
    bars = left.barh(places, values["inclusion"], height=0.6)
    left.bar_label(bars, fmt="%.2f", padding=2, fontsize="small")
    left.set_yticks(places, [labels[row] for row in rows], parse_math=False)
    part = f" (first {len(rows)} of {len(labels):,})" * (len(rows) < len(labels))
    left.set(title=f"Inclusion{part}", xlabel="share of draws", xlim=(0, 1.1))
    left.set_ylim(len(rows) - 0.5, -0.5)
    for axes in right:
        # Coefficients are in different units, so each row has a scale of its own.
        ends = np.array([values[name] for name in ("low", "mean", "high")])
        low, mean, high = ends / np.maximum(abs(ends).max(0), 3 * values["sd"]).clip(1e-300)
        axes.axvline(0, color="grey", linewidth=1)
        axes.hlines(places, low, high, linewidth=2)
        axes.plot(mean, places, "o", markersize=4, color="black")
        for place, row in enumerate(ends.T):
            text = "{1:.4g}  ({0:.4g} to {2:.4g})".format(*row)
            axes.text(1.1, place, text, va="center", fontsize="small")
        axes.set(title=f"Coefficient, with {table.level:.0%} interval", xlim=(-1.1, 2.7))
        axes.set(xlabel="each row on its own scale")
        axes.set_xticks([0])


def draw_posterior(figure: Figure, summary: Summary, monitors: Monitors, data_name: str) -> None:
    figure.set_size_inches(10, 10 if summary.curve else 7)
    figure.set_layout_engine("constrained")
    kind = "Exact" if summary.method == "exact" else "Minibatch (approximate)"
    figure.suptitle(
        f"{kind} posterior at temperature {summary.temperature:g}: "
        f"{describe_draws(summary.chains, summary.draws)}"
    )
    rows = [["loss", "prediction"], ["zeros", "reliability"]] + [["curve"] * 2] * bool(
        summary.curve
    )
    loss, prediction, zeros, reliability, *curve = figure.subplot_mosaic(rows).values()  # type: ignore[arg-type]
    if curve:
        _held_out(curve[0], summary.curve, summary.validation.get("nll"))
    _loss_trace(loss, monitors.traces.get("nll", torch.empty(0, 0)))
    worst = monitors.predictions.var((0, 1), correction=0).nan_to_num().argmax()
    _trace(
        prediction, monitors.predictions[..., worst], "Least certain monitored prediction", "draw"
    )
    is_categorical = summary.likelihood == "categorical"
    prediction.set_ylabel("log-probability of its label" if is_categorical else "output")
    _zeros(zeros, summary)
    _reliability(reliability, monitors.reliability, summary.likelihood == "gaussian", data_name)
