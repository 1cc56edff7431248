"""Tables and a picture of the runs that have finished."""

import statistics
from pathlib import Path
from typing import Any

from bench.sparsity.experiment import SERIES, points, runs
from bench.sparsity.runs import EPOCHS

LABELS = {
    "dense": "Adam",
    "magnitude": "Adam, magnitude pruning",
    "lamp": "Adam, LAMP pruning",
    "softleap": "softleap",
}
_TITLES = {"mlp": "784-300-100-10 MLP", "cnn_1": "CNN_1"}
_COLOURS = {"dense": "#555555", "magnitude": "#e69f00", "lamp": "#009e73", "softleap": "#0072b2"}
_MEASURES = (("accuracy", 100, 2), ("nll", 1, 3), ("ece", 1, 3))  # name, factor, decimals

Result = dict[str, Any]


def finished(network: str, series: str, sparsity: float) -> list[Result]:
    return [run.result() for run in runs(network, series, sparsity) if run.path.exists()]


def _cell(values: list[float], decimals: int) -> str:
    spread = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{spread}"


def table(network: str) -> str:
    """Test scores: the mean and standard deviation over the seeds."""
    lines = ["| Method | Zeros | Seeds | Accuracy % | NLL | ECE |", "|---|---|---|---|---|---|"]
    for series, sparsity in sorted(points(), key=lambda point: point[1]):
        if not (results := finished(network, series, sparsity)):
            continue
        if series == "softleap":
            pooled = f"softleap, {results[0]['draws']} draws pooled"
            rows = {"softleap, `sparse_model()`": "test", pooled: "pooled_test"}
        else:
            chosen = (
                f"{value:g}" for key, value in results[0]["settings"].items() if key != "score"
            )
            rows = {f"{LABELS[series]} ({', '.join(chosen)})": "test"}
        for label, part in rows.items():
            cells = [
                _cell([factor * result[part][name] for result in results], decimals)
                for name, factor, decimals in _MEASURES
            ]
            lines.append(f"| {label} | {sparsity:.0%} | {len(results)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(path: Path) -> None:
    """Each single network's test accuracy, with a line through the means."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, network in zip(figure.subplots(1, len(EPOCHS)), EPOCHS, strict=True):
        for series, levels in SERIES.items():
            scores = {
                100 * (1 - sparsity): [100 * result["test"]["accuracy"] for result in results]
                for sparsity in levels
                if (results := finished(network, series, sparsity))
            }
            means, colour = list(map(statistics.mean, scores.values())), _COLOURS[series]
            if series == "dense" and means:
                axes.axhline(means[0], color=colour, linestyle="--", label="Adam, dense")
            elif means:
                axes.plot(list(scores), means, "o-", color=colour, label=LABELS[series])
                for kept, seeds in scores.items():
                    axes.plot([kept] * len(seeds), seeds, "_", color=colour)
        axes.set(xscale="log", xlim=(12, 0.85), xlabel="weights that are zero")
        axes.set(title=f"{_TITLES[network]}, {EPOCHS[network]} epochs", ylabel="test accuracy, %")
        axes.set_xticks([10, 5, 2, 1], ["90%", "95%", "98%", "99%"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].legend(frameon=False, loc="lower left", fontsize="small")
    figure.savefig(path, dpi=110)
