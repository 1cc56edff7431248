"""A minibatch run's fixed settings, and its schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from softleap.fitting.minibatch.settings import SETTINGS
from softleap.optim.stochastic_nshmc import REGROWTH

BLOCK_STEPS = 32
_MOST_MILESTONES = 100
_RISE, _RISE_STEPS = 0.02, 8  # a share of the run, and the least in steps
_SAMPLING_LR = 0.3  # of a stationary chain, as a share of the peak
# What one weight's steps may add to the mean NLL. It binds where an input is in large units.
_WEIGHT_JITTER = 1e-3
_SAMPLING_HEAT = 0.2  # what gradient noise may add to the temperature, as a share of it


def growth(sparsity: float | None) -> float:
    """Above 90% zeros, the weights that are kept must be this much larger."""
    return max(math.sqrt(0.1 / (1 - (sparsity or 0))), 1)


@dataclass(frozen=True)
class Plan:
    """A checkpoint stores it. A tuned run is after the best predictions, and anneals to its end;
    any other is a stationary chain after its warm-up."""

    chains: int
    draws: int
    epochs: int
    batch_size: int
    steps: int
    warmup: int  # the steps before the draws begin
    lr: float
    temperature: float | None  # None is the dial's
    sparsity: float | None
    is_tuned: bool
    first_sigma: list[float]
    first_dial: float = 1.0
    # In place of lr, for the tensors that must keep what they have learned.
    trained_lrs: dict[str, float] = field(default_factory=dict)
    obeys_lr: bool = False
    has_logits: bool = False
    refits_noise: bool = False
    block_steps: int = BLOCK_STEPS
    # If the held-out rows are given back: the draws taken before that, and the step.
    fair_draws: int | None = None
    return_step: int | None = None
    # Of a run that continues a finished one.
    kept_draws: int = 0
    cooling: list[int] | None = None

    @property
    def anneals_to_the_end(self) -> bool:
        return self.is_tuned or self.temperature == 0

    @property
    def cooling_span(self) -> tuple[int, int]:
        """The steps between which the learning rate rises and falls."""
        first, last = self.cooling or (0, self.steps if self.anneals_to_the_end else self.warmup)
        return first, max(last, first + 1)

    @property
    def _milestone_steps(self) -> int:
        return self.steps // self.epochs * math.ceil(self.epochs / _MOST_MILESTONES)

    def is_milestone(self, step: int) -> bool:
        return step == self.steps or step % self._milestone_steps == 0

    def block_end(self, step: int) -> int:
        """Near-equal blocks fill the stretch from one milestone to the next."""
        length = self._milestone_steps
        blocks, done = math.ceil(length / self.block_steps), step % length
        block = ((done + 1) * blocks - 1) // length
        return min(step - done + (block + 1) * length // blocks, self.steps)

    def has_all_rows(self, step: int) -> bool:
        return self.return_step is not None and step >= self.return_step

    @property
    def ramp(self) -> tuple[int, int]:
        first, last = SETTINGS.ramp
        return int(first * self.steps), int(last * self.steps)

    def draw_step(self, draw: int) -> int:
        """The number of steps after which this draw is taken. The last ends the run."""
        done, wanted = draw + 1 - self.kept_draws, self.draws - self.kept_draws
        return self.warmup + (self.steps - self.warmup) * done // wanted

    @property
    def betas(self) -> tuple[float, float]:
        """A chain must soon forget its first gradients. Pruning must not: a unit whose gradient
        dips would lose its weights, and with them its gradient. Less momentum keeps weights near
        the cutoff from swinging across it."""
        return 0.9 if self.sparsity is None else 0.75, 0.999 if self.is_tuned else 0.99

    @property
    def regrowth(self) -> float:
        """The more latents wait for each place, the less they may jostle for it."""
        return REGROWTH / math.sqrt(growth(self.sparsity))

    def lr_share(self, step: int) -> float:
        """A short linear rise, then a cosine. A very sparse network has no slack for long steps."""
        first, end = self.cooling_span
        cosine = (1 + math.cos(math.pi * min((step - first) / (end - first), 1))) / 2
        last = SETTINGS.last_lr / growth(self.sparsity) ** 2 if self.is_tuned else _SAMPLING_LR
        last *= self.temperature != 0
        length = end - first if self.cooling else self.steps
        rise = max(_RISE * length, 0 if self.obeys_lr else min(length / 3, _RISE_STEPS))
        return min((step - first + 1) / rise, 1) * (last + (1 - last) * cosine)

    def max_heat(self, step: int, examples: int, misfit: float) -> float | None:
        """The limit on gradient heat, given the recent mean loss. It would slow the descent, so
        it closes in only over the second half of warm-up."""
        first = self.cooling_span[0]
        done = min((step - first) / max(self.warmup - first, 1), 1) if step < self.warmup else 1
        if done < 0.5:
            return None
        loose = 2 * examples * _WEIGHT_JITTER * max(4 * misfit, 1)
        last = _SAMPLING_HEAT * (self.temperature or 0)
        if self.anneals_to_the_end:
            last = loose * self.lr_share(step)
        closed = 2 * done - 1
        return float((100 * loose) ** (1 - closed) * last**closed)
