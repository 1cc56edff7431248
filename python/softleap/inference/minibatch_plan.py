"""The minibatch loop's settings: the user's where given, and otherwise chosen from the problem."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from softleap.inference.problem import Problem
from softleap.inference.run import Options
from softleap.optim.pruning import weights_kept
from softleap.priors import SpikeSlab

BATCH_SIZE = 128
LEAST_EPOCHS = 10
LEAST_STEPS = 3000
LR = 3e-3
_MOST_LR = 1e-2
_FINE_TUNING_SHARE = 0.3  # of the learning rate
_PREDICTION_COST, _FEWEST_DRAWS, _MOST_DRAWS = 4e6, 6, 200  # multiply-adds per row, all draws

# Shares of the run.
_RISE = 0.02
_RAMP = (0.05, 0.5)
_FIRST_DRAW = 0.5
_FIRST_SPARSE_DRAW = 0.7

SLAB_SCALE = 3.0
SPARSE_TEMPERATURE = 0.02
SPARSE_LAST_LR = 0.05  # shares of the peak
SAMPLING_LR = 0.3


@dataclass(frozen=True)
class Plan:
    """``warmup`` counts the steps before the draws begin."""

    chains: int
    draws: int
    epochs: int
    batch_size: int
    steps: int
    warmup: int
    lr: float
    temperature: float
    sparsity: float | None

    @property
    def anneals_to_the_end(self) -> bool:
        """Whether the run is after the best fit, and not a stationary chain."""
        return self.sparsity is not None or self.temperature == 0

    @property
    def ramp(self) -> tuple[int, int]:
        return int(_RAMP[0] * self.steps), min(int(_RAMP[1] * self.steps), self.warmup)

    def draw_step(self, draw: int) -> int:
        """The number of steps after which this draw is taken. The last ends the run."""
        return self.warmup + (self.steps - self.warmup) * (draw + 1) // self.draws

    def lr_at(self, step: int) -> float:
        """A short linear rise, then a cosine. A stationary chain sets its own lower limit."""
        length = self.steps if self.anneals_to_the_end else max(self.warmup, 1)
        share = (1 + math.cos(math.pi * min(step / length, 1))) / 2
        if self.sparsity is not None:
            share = SPARSE_LAST_LR + (1 - SPARSE_LAST_LR) * share
        return self.lr * share * self.rise_at(step)

    def rise_at(self, step: int) -> float:
        return min((step + 1) / (_RISE * self.steps), 1)


@torch.no_grad()
def _is_trained(problem: Problem) -> bool:
    """Whether the model fits its examples' own targets far better than each other's."""
    rows = min(problem.chunk_rows, 256)
    inputs, targets = problem.subset
    output = problem.model(*(x[:rows].clone() for x in inputs))
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(output)):
        return False
    own, others = (float(problem.nll(output, targets[:rows].roll(shift, 0))) for shift in (0, 1))
    return others - own > abs(others) / 2


def _default_lr(problem: Problem, sparsity: float | None) -> float:
    # The fewer weights are kept, the larger they must grow.
    lr = min(max(LR * math.sqrt(0.2 / (1 - (sparsity or 0))), LR), _MOST_LR)
    return lr * _FINE_TUNING_SHARE if _is_trained(problem) else lr


def _check_sparsity(problem: Problem, sparsity: float) -> None:
    sizes = [s.value.numel() for s in problem.sampled if isinstance(s.prior, SpikeSlab)]
    if (kept := weights_kept(sum(sizes), sparsity)) < len(sizes):
        raise ValueError(
            f"sparsity={sparsity} leaves {kept} of the model's {sum(sizes)} weights, too few for "
            f"one in each of its {len(sizes)} layers"
        )


def make_plan(problem: Problem, options: Options) -> Plan:
    sparsity, chains = options.sparsity, options.chains or 1
    if sparsity is not None:
        _check_sparsity(problem, sparsity)
    temperature = options.temperature
    if temperature is None:
        temperature = 1.0 if sparsity is None else SPARSE_TEMPERATURE

    batch_size = min(options.batch_size or BATCH_SIZE, problem.size)
    batches = problem.batch_count(batch_size)
    first_draw = _FIRST_DRAW if sparsity is None else _FIRST_SPARSE_DRAW
    least_steps = max(LEAST_STEPS, (options.draws or 0) / (1 - first_draw))
    epochs = options.epochs or max(LEAST_EPOCHS, math.ceil(least_steps / batches))
    steps = epochs * batches
    warmup = int(first_draw * steps)

    cheap = min(max(int(_PREDICTION_COST / max(problem.row_cost, 1)), _FEWEST_DRAWS), _MOST_DRAWS)
    wanted = 1 if temperature == 0 else min(cheap, steps - warmup)
    draws = options.draws or problem.affordable_draws(chains, wanted, sparsity or 0.0)
    if draws > steps - warmup:
        raise ValueError(
            f"{epochs} epochs leave {steps - warmup} steps after warm-up, too few for {draws} "
            "draws: ask for more epochs or fewer draws"
        )
    lr = _default_lr(problem, sparsity) if options.lr is None else options.lr
    return Plan(chains, draws, epochs, batch_size, steps, warmup, lr, temperature, sparsity)
