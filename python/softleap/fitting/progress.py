"""What a callback sees of a running fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from softleap.posterior.posterior import Posterior


@dataclass
class Progress:
    """Given to ``callback=`` about once an epoch. Its methods work during that call."""

    step: int
    """Minibatch steps over all chains, or the exact sampler's transitions."""
    steps: int
    phase: str
    """``"warm-up"`` or ``"sampling"``."""
    train_nll: float
    """The recent mean for one example."""
    validation: dict[str, float]
    """The latest weights' metrics on the held-out examples, if there are any."""
    _result: Callable[[], Posterior] = field(repr=False)
    is_stopped: bool = field(default=False, repr=False)

    def posterior(self) -> Posterior:
        """The result so far. Asking for it does not change the rest of the fit."""
        return self._result()

    def stop(self) -> None:
        """Ends the fit when the callback returns, with the result so far."""
        self.is_stopped = True
