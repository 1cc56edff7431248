"""Which runs make up the comparison, and how the rivals' settings are chosen."""

from collections.abc import Iterator
from typing import Any

from bench.sparsity.runs import Run

SEEDS = (0, 1, 2)
# The series of each network, as (method, sparsities).
SERIES = {
    "dense": (0.0,),
    "magnitude": (0.9, 0.98),
    "lamp": (0.9, 0.98),
    "softleap": (0.9, 0.95, 0.98, 0.99),
}
# (lr, weight decay) that each rival tries with seed 0. The CNN's pruning is tuned at 98% only.
_MLP_GRID = [(1e-3, 0.0), (3e-3, 0.0), (1e-2, 0.0), (3e-3, 0.1)]
_GRIDS = {
    ("mlp", "dense"): _MLP_GRID,
    ("mlp", "magnitude"): _MLP_GRID,
    ("mlp", "lamp"): [(3e-3, 0.1), (1e-2, 0.1)],
    ("cnn_1", "dense"): [(3e-3, 0.0), (1e-2, 0.1)],
    ("cnn_1", "magnitude"): [(3e-3, 0.1), (1e-2, 0.1)],
    ("cnn_1", "lamp"): [(1e-2, 0.1)],
}


def candidates(network: str, series: str, sparsity: float) -> list[Run]:
    if series == "softleap":
        return []
    tuned_at = 0.98 if network == "cnn_1" and sparsity else sparsity
    score = {"score": "lamp"} if series == "lamp" else {}
    return [
        Run(network, "adam", tuned_at, 0, {"lr": lr, "weight_decay": decay, **score})
        for lr, decay in _GRIDS[network, series]
    ]


def runs(network: str, series: str, sparsity: float) -> list[Run]:
    """A run for each seed: softleap's defaults, or the rival's best by validation NLL so far."""
    settings: dict[str, Any] = {}
    if series != "softleap":
        tried = [run for run in candidates(network, series, sparsity) if run.path.exists()]
        if not tried:
            return []
        settings = min(tried, key=lambda run: run.result()["validation"]["nll"]).settings
    method = "softleap" if series == "softleap" else "adam"
    return [Run(network, method, sparsity, seed, settings) for seed in SEEDS]


def points() -> Iterator[tuple[str, float]]:
    return ((series, sparsity) for series, levels in SERIES.items() for sparsity in levels)
