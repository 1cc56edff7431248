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
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": others}]
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=True)
    steps = epochs * math.ceil(len(data.labels) / BATCH_SIZE)
    first, last = round(RAMP_START * steps), round(ramp_end * steps)
    masks: list[torch.Tensor] = []
    step = 0
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(data.labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.images[rows]), data.labels[rows]).backward()
            for group in optimizer.param_groups:
                group["lr"] = lr * _warm_cosine(step, steps)
            optimizer.step()
            step += 1
            with torch.no_grad():
                _apply(masks, matrices)
                if sparsity and first < step <= last and (last - step) % PRUNE_EVERY == 0:
                    remaining = (last - step) / (last - first)
                    masks = _masks(matrices, sparsity * (1 - remaining**3), score)
                    _apply(masks, matrices)


def _warm_cosine(step: int, steps: int) -> float:
    warm = min(1.0, (step + 1) / (WARM_UP_SHARE * steps))
    return warm * (1 + math.cos(math.pi * step / steps)) / 2


def _apply(masks: list[torch.Tensor], matrices: list[nn.Parameter]) -> None:
    for mask, matrix in zip(masks, matrices, strict=False):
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
