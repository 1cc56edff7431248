"""From stored runs to the paper's measures, and from those to a Markdown table."""

from typing import Any

import numpy as np
import torch

from bench.paper.runs import Result
from softleap.model.likelihoods.classes import classification_metrics

Summary = dict[str, Any]  # one row of a table: its label, the paper's figures, and each seed's run

# measure: (heading, factor, decimals)
_OUR_COLUMNS = {
    "accuracy": ("Accuracy %", 100, 2),
    "nll": ("NLL", 1, 3),
    "ece": ("ECE", 1, 3),
    "sensitivity": ("Sens. %", 100, 1),
    "specificity": ("Spec. %", 100, 1),
    "l0": ("Non-zeros", 1, 0),
    "l1": ("L1 norm", 1, 0),
    "seconds": ("CPU s", 1, 0),
    "budget_to_adam": ("Budget to Adam %", 100, 0),
    "seconds_to_adam": ("CPU s to Adam", 1, 0),
}
_PAPER_COLUMNS = {
    **{name: _OUR_COLUMNS[name] for name in ("sensitivity", "specificity", "l0", "l1")},
    "accuracy": ("Accuracy %", 100, 0),
    "loss": ("Loss", 1, 2),
    "minutes": ("Minutes", 1, 0),
}


def measure(result: Result, labels: torch.Tensor, adam: Result | None) -> dict[str, Any]:
    """A run's record with its test measures, and when it first matched Adam's final accuracy."""
    measures = {**result.record, **classification_metrics(result.probabilities, labels)}
    if adam:
        target = adam.record["curve"][-1]["held_out_accuracy"]
        for point in result.record["curve"]:
            if point["held_out_accuracy"] >= target:
                measures.update(budget_to_adam=point["progress"], seconds_to_adam=point["seconds"])
                break
    return measures


def markdown(summaries: list[Summary]) -> str:
    """Means over the seeds, with their standard deviation. A dash: not reported, or not reached."""
    runs = [run for summary in summaries for run in summary["runs"]]
    ours = [name for name in _OUR_COLUMNS if any(name in run for run in runs)]
    paper = [name for name in _PAPER_COLUMNS if any(name in s["paper"] for s in summaries)]
    headings = [_OUR_COLUMNS[name][0] for name in ours]
    headings += [f"Paper: {_PAPER_COLUMNS[name][0]}" for name in paper]
    lines = [["Method", *headings], ["---", *["---:"] * len(headings)]]
    for summary in summaries:
        cells = [_cell(summary["runs"], name, *_OUR_COLUMNS[name][1:]) for name in ours]
        cells += [_cell([summary["paper"]], name, *_PAPER_COLUMNS[name][1:]) for name in paper]
        lines.append([summary["label"], *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(runs: list[dict[str, Any]], name: str, factor: int, decimals: int) -> str:
    values = [factor * run[name] for run in runs if name in run]
    if not values:
        return "-"
    text = f"{np.mean(values):,.{decimals}f}"
    if len(values) > 1:
        text += f" ± {np.std(values, ddof=1):,.{decimals}f}"
    return text if len(values) == len(runs) else f"{text} ({len(values)} of {len(runs)})"
