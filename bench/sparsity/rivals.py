"""Dense Adam, and Adam with gradual magnitude pruning (Zhu and Gupta, 2017)."""

import math

import torch
from torch import nn

from bench.paper.data import Split

BATCH_SIZE = 128
WARM_UP_SHARE = 0.02
RAMP_START = 0.05
PRUNE_EVERY = 20


def train_adam(
    model: nn.Module,
    data: Split,
    *,
    epochs: int,
    lr: float,
    weight_decay: float = 0.0,
    sparsity: float = 0.0,
    ramp_end: float = 0.6,
    score: str = "magnitude",
) -> None:
    """Train in place. Pruning is global over the weight matrices, on a cubic ramp."""
    groups = decayed_groups(model, weight_decay)
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=True)
    steps = epochs * math.ceil(len(data.labels) / BATCH_SIZE)
    pruning = GradualPruning(groups[0]["params"], sparsity, score, steps, ramp_end)
    step = 0
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(data.labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.images[rows]), data.labels[rows]).backward()
            for group in optimizer.param_groups:
                group["lr"] = lr * warm_cosine(step, steps)
            optimizer.step()
            step += 1
            pruning.after(step)


def decayed_groups(model: nn.Module, weight_decay: float) -> list[dict]:
    """The matrices, which decay, and the other parameters."""
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = {"params": [p for p in trained if p.dim() > 1], "weight_decay": weight_decay}
    return [matrices, {"params": [p for p in trained if p.dim() <= 1]}]


def warm_cosine(step: int, steps: int) -> float:
    warm = min(1.0, (step + 1) / (WARM_UP_SHARE * steps))
    return warm * (1 + math.cos(math.pi * step / steps)) / 2


class GradualPruning:
    def __init__(
        self, matrices: list[nn.Parameter], sparsity: float, score: str, steps: int, end: float
    ) -> None:
        self.matrices, self.sparsity, self.score = matrices, sparsity, score
        self.first, self.last = round(RAMP_START * steps), round(end * steps)
        self.every = min(PRUNE_EVERY, max((self.last - self.first) // 10, 1))
        self.masks: list[torch.Tensor] = []

    @torch.no_grad()
    def after(self, step: int) -> None:
        self._apply()
        left = self.last - step
        if self.sparsity and self.first < step <= self.last and left % self.every == 0:
            sparsity = self.sparsity * (1 - (left / (self.last - self.first)) ** 3)
            self.masks = _masks(self.matrices, sparsity, self.score)
            self._apply()

    def _apply(self) -> None:
        for mask, matrix in zip(self.masks, self.matrices, strict=False):
            matrix.mul_(mask)


def _masks(matrices: list[nn.Parameter], sparsity: float, score: str) -> list[torch.Tensor]:
    scores = [{"magnitude": torch.abs, "lamp": _lamp}[score](matrix) for matrix in matrices]
    everything = torch.cat([s.flatten() for s in scores])
    cut = everything.kthvalue(max(1, math.ceil(sparsity * len(everything)))).values
    return [torch.empty_like(m).copy_(s > cut) for m, s in zip(matrices, scores, strict=True)]


def _lamp(matrix: torch.Tensor) -> torch.Tensor:
    """Each squared weight over the sum of those at least as large (Lee and others, 2021)."""
    squares, order = matrix.flatten().square().sort(descending=True)
    return (
        torch.empty_like(squares).scatter_(0, order, squares / squares.cumsum(0)).view(matrix.shape)
    )
