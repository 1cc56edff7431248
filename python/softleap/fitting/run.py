"""What a sampler is asked to do, how the driver moves it, and what it reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from softleap.posterior.store import DrawStore


@dataclass(frozen=True)
class Options:
    """The checked arguments of ``fit``. ``None`` leaves the choice to the sampler."""

    seed: int = 0
    progress: bool = False
    draws: int | None = None
    chains: int | None = None
    temperature: float | None = None
    sparsity: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    warmup: int | None = None
    target_accept: float | None = None
    checkpoint: Path | None = None
    may_hold_out: bool = False  # the user gave no validation=, not even False
    callback: Callable[[Any], object] | None = None
    patience: int | None = None
    pretrained: bool | list[str] | None = None
    keep_zeros: bool | None = None  # never False, which older checkpoints do not record
    backend: str = "auto"


class CannotContinueError(ValueError):
    """A sampler cannot take its stored run to the length that is now asked for."""


class State(NamedTuple):
    """All that a sampler needs to go on, its draws included."""

    tensors: dict[str, Tensor]
    plain: dict[str, Any]  # for JSON


@dataclass
class Report:
    """Traces are ``(chains, points)``. Acceptance and divergences are per chain, after warm-up."""

    draws: DrawStore
    method: str
    temperature: float
    sparsity: float | None = None
    traces: dict[str, Tensor] = field(default_factory=dict)
    acceptance: list[float] | None = None
    divergences: list[int] | None = None
    settings: dict[str, float | int | str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    refits_noise: bool = False  # its residuals were not those of the network as it predicts
    pace: Tensor | None = None  # the learning rate at each point of the traces, if it fell
    is_tuned: bool = False  # its predictions are to be calibrated, if there are held-out rows
    # If it went on to train on those rows: how many draws came before, or else such draws apart.
    fair_draws: int | None = None
    earlier: DrawStore | None = None


class Sampler(Protocol):
    """Made as ``Kind(problem, options, state)``, where a ``State`` is from a checkpoint of the
    same job, or of one with fewer epochs or draws. It only advances: the driver does the rest."""

    @property
    def step(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def phase(self) -> str: ...

    @property
    def train_nll(self) -> float: ...

    @property
    def at_milestone(self) -> bool:
        """Whether to score and call back now: about once an epoch, and at the end."""

    @property
    def may_stop(self) -> bool:
        """Whether ending here would still give what was asked for, such as the sparsity."""

    def advance(self) -> None:
        """A short stretch of work, after which the run can be saved. It seeds whatever it uses,
        so that nothing done in between changes the draws."""

    def latest(self) -> DrawStore:
        """What to score now, and the result if there are no draws yet. It changes nothing."""

    def report(self) -> Report:
        """The run so far. It can go on afterwards."""

    def state(self) -> State:
        """Its draws are under ``store/``. ``plain["reached"]`` has its epochs and draws."""
