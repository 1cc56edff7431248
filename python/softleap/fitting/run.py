"""What a sampling loop is asked to do, and what it hands back."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from softleap.posterior.store import DrawStore


@dataclass(frozen=True)
class Options:
    """The checked arguments of ``fit``. ``None`` leaves the choice to the loop."""

    seed: int = 0
    progress: bool = False
    draws: int | None = None
    chains: int | None = None
    temperature: float | None = None
    sparsity: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    checkpoint: Path | None = None


@dataclass
class Run:
    """The draws of a finished or interrupted loop, and its report on them.

    Traces are ``(chains, points)``. Acceptance and divergences are per chain, after warm-up.
    """

    draws: DrawStore
    method: str
    temperature: float
    sparsity: float | None = None
    interrupted: bool = False
    traces: dict[str, Tensor] = field(default_factory=dict)
    acceptance: list[float] | None = None
    divergences: list[int] | None = None
    settings: dict[str, float | int | str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
