"""Which runs make up the comparison, and how the rivals' settings are chosen."""

from collections.abc import Iterator
from itertools import product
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
# (lr, weight decay, end of the pruning ramp) that a rival tries at each point, with seed 0.
_GRIDS = {
    "mlp": list(product((3e-3, 1e-2), (0.03, 0.1, 0.3), (0.6, 0.8))),
    "cnn_1": [(1e-2, 0.1, 0.6), (2e-2, 0.1, 0.8), (1e-2, 0.3, 0.8)],
}


def candidates(network: str, series: str, sparsity: float) -> list[Run]:
    if series == "softleap":
        return []
    tried: list[dict[str, Any]] = []
    for lr, decay, ramp_end in _GRIDS[network]:
        pruning = {"score": series, "ramp_end": ramp_end} if sparsity else {}
        if (settings := {"lr": lr, "weight_decay": decay, **pruning}) not in tried:
            tried.append(settings)
    return [Run(network, "adam", sparsity, 0, settings) for settings in tried]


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
