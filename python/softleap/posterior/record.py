"""What a posterior remembers of its fit, besides the draws."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

from softleap.data.batch import Schema

DRAW_TRACE = "draw/"  # starts the name of a trace that has a value for each draw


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
    # Version 1 has none of these.
    schema: dict[str, Any] | None = None
    output: int | str | None = None
    takes_one_row: bool = False
    is_random: bool = False  # even in evaluation mode
    unread: list[str] = field(default_factory=list)  # frozen tensors that the model never used
    features: list[str] | None = None  # of each column, if the inputs had gates
    counts_work: bool = False  # its sparsity is a share of the multiply-adds
    ending: str | None = None  # how far a fit that ended early had come
    leave_one_out: dict[str, float] = field(default_factory=dict)  # if the chains may disagree
    held_out: int = 0
    validation: dict[str, float] = field(default_factory=dict)
    is_tuned: bool = False

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Record:
        record = cls(**plain)
        for name, hint in _hints().items():
            if not _is_a(getattr(record, name), hint):
                raise TypeError(f"its {name} is not a {hint}")
        return record

    def input_schema(self) -> Schema:
        if self.schema is None:
            return Schema.positional(len(self.input_shapes))
        return Schema(**self.schema)


@cache
def _hints() -> dict[str, Any]:
    return get_type_hints(Record)


def _is_a(value: Any, hint: Any) -> bool:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is UnionType:
        return any(_is_a(value, part) for part in parts)
    if kind is Any or not isinstance(value, kind):
        return kind is Any
    items = value.values() if kind is dict else value if kind is list else ()
    return all(_is_a(item, parts[-1]) for item in items)


@dataclass(frozen=True)
class Monitors:
    traces: dict[str, Tensor]
    """The sampler's own, each ``(chains, points)``."""
    predictions: Tensor
    """``(chains, draws, values)``: a few predictions on training examples, for R-hat and ESS."""
    reliability: Tensor
    """Of the pooled predictions on a sample of the training data."""
    curve: dict[str, Tensor] = field(default_factory=dict)
    """The held-out metrics as the fit went, and the ``step`` of each point."""
