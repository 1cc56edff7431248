"""The training curves of one comparison, as a picture."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.figure import Figure

from bench.paper.report import Summary

_COLOURS = colormaps["tab10"]


def draw_curves(summaries: list[Summary], title: str, epochs: int, path: Path) -> None:
    """Error and loss on held-out images, and loss on training images, averaged over the seeds."""
    figure = Figure(figsize=(11, 3.6), dpi=90, layout="constrained")
    error, loss, train_loss = figure.subplots(1, 3, sharex=True)
    loss.sharey(train_loss)
    for index, summary in enumerate(summaries):
        passes = epochs * _mean_curve(summary, "progress")
        style = {"color": _COLOURS(index % 10), "linestyle": "-" if index < 10 else "--"}
        errors = 100 * (1 - _mean_curve(summary, "held_out_accuracy"))
        error.plot(passes, errors, label=summary["label"], **style)
        loss.plot(passes, _mean_curve(summary, "held_out_loss"), **style)
        train_loss.plot(passes, _mean_curve(summary, "train_loss"), **style)
    names = ("Held-out error, %", "Held-out cross-entropy", "Training cross-entropy")
    for axes, name in zip((error, loss, train_loss), names, strict=True):
        axes.set(xlabel="Budget spent, in epochs", title=name)
        low, high = axes.get_ylim()
        if high > 4 * low:  # a method that fails must not flatten the others
            axes.set_yscale("log")
            steps = (1, 2, 5) if high < 100 * max(low, 1) else (1,)
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
            axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.savefig(path)


def _mean_curve(summary: Summary, name: str) -> np.ndarray:
    return np.mean([[point[name] for point in run["curve"]] for run in summary["runs"]], axis=0)
