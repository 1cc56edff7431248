"""What a posterior remembers of its fit, besides the draws."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor


def describe_draws(chains: int, draws: int) -> str:
    return f"{chains} chain{'s' * (chains > 1)} of {draws:,} draw{'s' * (draws > 1)}"


@dataclass(frozen=True)
class Record:
    """Plain values only: the stored format holds them as JSON under these names."""

    method: str
    temperature: float
    sparsity: float | None
    interrupted: bool
    seed: int
    examples: int
    best_chain: int
    priors: dict[str, dict[str, Any]]
    input_shapes: list[list[int]]
    input_types: list[str]
    acceptance: list[float] | None
    divergences: list[int] | None
    settings: dict[str, float | int | str]
    warnings: list[str]


@dataclass(frozen=True)
class Monitors:
    traces: dict[str, Tensor]
    """The sampler's own, each ``(chains, points)``."""
    predictions: Tensor
    """``(chains, draws, values)``: a few predictions on training examples, for R-hat and ESS."""
    reliability: Tensor
    """Of the pooled predictions on a sample of the training data."""
