"""What every training method is given and gives back."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from bench.paper.data import Split, Splits

CURVE_POINTS = 16
_PREDICTION_BATCH = 128


class Monitor:
    """Times a run and records its training curve, off the clock."""

    def __init__(self, model: nn.Module, splits: Splits) -> None:
        self.curve: list[dict[str, float]] = []
        self._probe = copy.deepcopy(model)
        self._held_out = splits.validation
        self._seen = splits.train.sample(max(1, len(splits.validation.labels) // 4))
        self._start = time.process_time()

    def seconds(self) -> float:
        """CPU seconds of training so far, summed over threads."""
        return time.process_time() - self._start

    def is_due(self, progress: float) -> bool:
        """Whether the curve wants a point once this share of the budget is spent."""
        last = self.curve[-1]["progress"] if self.curve else 0.0
        return int(progress * CURVE_POINTS) > int(last * CURVE_POINTS)

    def record(self, model: nn.Module, progress: float) -> None:
        """Add a point for the model's weights, if one is due."""
        if not self.is_due(progress):
            return
        seconds = self.seconds()
        self._probe.load_state_dict(model.state_dict())
        if not all(getattr(layer, "track_running_stats", True) for layer in model.modules()):
            # `fit` keeps no BatchNorm statistics while it trains.
            with torch.random.fork_rng(devices=[]):
                update_bn(self._seen.images.split(_PREDICTION_BATCH), self._probe)
        point = {"progress": progress, "seconds": seconds}
        for name, (images, labels) in (("train", self._seen), ("held_out", self._held_out)):
            scores = _logits(self._probe, images)
            point[f"{name}_accuracy"] = float((scores.argmax(1) == labels).double().mean())
            point[f"{name}_loss"] = float(functional.cross_entropy(scores, labels))
        self.curve.append(point)
        self._start = time.process_time() - seconds


@dataclass(frozen=True)
class Job:
    """Train `model` on `train`, at the cost of `epochs` gradient passes over it."""

    model: nn.Module
    train: Split
    epochs: int
    batch_size: int
    seed: int
    monitor: Monitor


@dataclass(frozen=True)
class Trained:
    """A method's estimate: the network whose norms are reported, and how it predicts."""

    model: nn.Module
    notes: dict[str, float] = field(default_factory=dict)
    pooled: Callable[[torch.Tensor], torch.Tensor] | None = None  # probabilities over all draws

    def probabilities(self, images: torch.Tensor) -> torch.Tensor:
        if self.pooled:
            return self.pooled(images).double()
        return _logits(self.model, images).double().softmax(1)


@torch.no_grad()
def _logits(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    model.eval()
    return torch.cat([model(batch) for batch in images.split(_PREDICTION_BATCH)])
