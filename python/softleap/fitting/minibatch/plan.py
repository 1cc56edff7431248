"""The minibatch loop's settings: the user's where given, and otherwise chosen from the problem.

The numbers were chosen on held-out data, from a few hundred table rows to 48,000 images.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from softleap._support.torch_private import Dropout
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options
from softleap.mcmc.hyperparameters import Array
from softleap.optim.pruning import weights_kept
from softleap.optim.stochastic_nshmc import PRUNE_DECAY, REGROWTH
from softleap.priors import SpikeSlab

BATCH_SIZE, _SMALLEST_BATCH = 128, 16
BLOCK_STEPS, _BLOCK_COST = 32, 2e10  # a signal waits for the end of a block
_MOST_MILESTONES = 100
LEAST_EPOCHS, LEAST_STEPS = 10, 3000
_FEW_STEPS = 1000  # if the user's epochs give fewer, the batches shrink
# A cheap model's step costs mostly overhead, so its chain can afford more epochs to mix in.
_CHEAP_ROW_COST, _CHEAP_STEPS, _CHEAP_BATCHES = 2e4, 6000, 100
_PREDICTION_COST, _FEWEST_DRAWS, _MOST_DRAWS = 4e6, 8, 200  # multiply-adds per row, all draws

LR, _SPARSE_LR, _MOST_LR = 3e-3, 5e-3, 1e-2
_LARGE_MODEL = 1e6  # parameters, above which the learning rate falls
_FINE_TUNING_JITTER, _PRUNING_JITTER = 0.02, 0.2  # what the steps may add to the mean NLL
_BACKBONE_SHARE = 0.3  # of lr, under a fresh head
_BACKBONE_DRIFT = 0.15  # how far noise may move a trained weight, over its size
_LAST_SPARSE_LR = 0.05  # as a share of the peak, at up to 90% zeros
_SAMPLING_LR = 0.3  # the same for a stationary chain
# What one weight's steps may add to the mean NLL. It binds where an input is in large units.
_WEIGHT_JITTER = 1e-3
_SAMPLING_HEAT = 0.2  # what gradient noise may add to the temperature, as a share of it
SPARSE_TEMPERATURE = 0.003
_WIDEST_SLAB = 3.0  # at 90% zeros
_MOST_DECAY, _DECAY_EPOCHS = 0.3, 20  # the second limits decay times epochs
_AMPLE_WEIGHTS = 1 / 3  # for each example: enough to overfit

# Shares of the run.
_RISE = 0.02
_RAMP = (0.05, 0.65)
_FIRST_DRAW = 0.5
FIRST_SPARSE_DRAW = 0.7


@dataclass(frozen=True)
class Plan:
    chains: int
    draws: int
    epochs: int
    batch_size: int
    steps: int
    warmup: int  # the steps before the draws begin
    lr: float
    temperature: float
    sparsity: float | None
    slab_scale: float | None  # under sparsity, for a SpikeSlab that gives none
    fine_tunes: bool
    first_sigma: list[float] | None
    prune_decay: float = PRUNE_DECAY
    # In place of lr, for the tensors that must keep what they have learned.
    backbone_lrs: dict[str, float] = field(default_factory=dict)
    refits_noise: bool = False
    block_steps: int = BLOCK_STEPS
    # Of a run that continues a finished one.
    kept_draws: int = 0
    cooling: list[int] | None = None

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

    @property
    def anneals_to_the_end(self) -> bool:
        """Whether the run is after the best fit, and not a stationary chain."""
        return self.sparsity is not None or self.temperature == 0

    @property
    def ramp(self) -> tuple[int, int]:
        return int(_RAMP[0] * self.steps), int(_RAMP[1] * self.steps)

    def draw_step(self, draw: int) -> int:
        """The number of steps after which this draw is taken. The last ends the run."""
        done, wanted = draw + 1 - self.kept_draws, self.draws - self.kept_draws
        return self.warmup + (self.steps - self.warmup) * done // wanted

    @property
    def betas(self) -> tuple[float, float]:
        """A chain must soon forget its first gradients. Pruning must not: a unit whose gradient
        dips would lose its weights, and with them its gradient. Less momentum keeps weights near
        the cutoff from swinging across it."""
        return (0.9, 0.99) if self.sparsity is None else (0.75, 0.999)

    @property
    def regrowth(self) -> float:
        """The more latents wait for each place, the less they may jostle for it."""
        return REGROWTH / math.sqrt(max(_growth(self.sparsity or 0), 1))

    def lr_share(self, step: int) -> float:
        """A short linear rise, then a cosine."""
        first, end = self.cooling_span
        cosine = (1 + math.cos(math.pi * min((step - first) / (end - first), 1))) / 2
        last = _SAMPLING_LR if self.temperature > 0 else 0.0
        if self.sparsity is not None and self.temperature > 0:
            # Steps that stay long make the draws differ. A very sparse network has no slack.
            last = _LAST_SPARSE_LR / max(_growth(self.sparsity), 1) ** 2
        rise = _RISE * (end - first if self.cooling else self.steps)
        return min((step - first + 1) / rise, 1) * (last + (1 - last) * cosine)

    def max_heat(self, step: int, examples: int, misfit: float) -> float | None:
        """The limit on gradient heat, given the recent mean loss. It would slow the descent, so
        it closes in only over the second half of warm-up."""
        first = self.cooling_span[0]
        done = min((step - first) / max(self.warmup - first, 1), 1) if step < self.warmup else 1
        if done < 0.5:
            return None
        loose = 2 * examples * _WEIGHT_JITTER * max(4 * misfit, 1)
        last = _SAMPLING_HEAT * self.temperature
        if self.anneals_to_the_end:
            last = loose * self.lr_share(step)
        closed = 2 * done - 1
        return float((100 * loose) ** (1 - closed) * last**closed)


@dataclass(frozen=True)
class _Start:
    trained: bool
    sigma: list[float] | None
    gradient_sizes: dict[str, float]  # of trained weights: the sum of |gradient| on one batch


def _probe_start(problem: Problem, batch_size: int) -> _Start:
    """A trained model fits its examples' own targets far better than each other's."""
    batch, noise = problem.sample.first(min(problem.model.chunk_rows, BATCH_SIZE)), problem.noise
    output, rows = problem.model(batch.inputs), len(batch.target)

    def nll(targets: Tensor, sigma: Array) -> Tensor:
        terms = problem.likelihood.terms(output, batch._replace(target=targets))
        return terms @ terms.new_tensor(noise.term_weights(sigma))

    sigma = noise.start
    own, others = (nll(y, sigma).item() for y in (batch.target, batch.target.roll(1, 0)))
    trained = others - own > abs(others) / 2
    if not trained and not problem.backbone:
        return _Start(False, sigma.tolist(), {})
    if trained and noise.is_inferred:
        squares = problem.likelihood.terms(output, batch).detach().double().cpu().numpy()
        sigma = np.sqrt(squares / (rows * noise.count / problem.data.size)).clip(1e-3)
    grads = torch.autograd.grad(nll(batch.target, sigma), problem.model.weights, allow_unused=True)
    sizes = {
        sampled.name: float(grad.abs().sum()) / math.sqrt(rows * batch_size)
        for sampled, grad in zip(problem.model.sampled, grads, strict=True)
        if grad is not None
    }
    return _Start(trained, sigma.tolist(), sizes)


def _backbone_lrs(
    problem: Problem, start: _Start, most: float, exposure: float, slab_scale: float | None
) -> dict[str, float]:
    """The posterior knows only this data, so a chain that mixed would forget what else the weights
    had learned. Noise adds ``2 * lr * exposure / (examples * mass)`` to a weight's variance."""
    lrs = {}
    for sampled in problem.model.sampled:
        if sampled.name in problem.backbone:
            size = float(sampled.value.detach().double().square().mean().sqrt())
            gradient = start.gradient_sizes.get(sampled.name, 0) / sampled.value.numel()
            slab = slab_scale if isinstance(sampled.prior, SpikeSlab) else None
            width = getattr(sampled.prior, "scale", math.inf) or slab or size
            mass = problem.data.size * gradient + 1 / width
            room = (_BACKBONE_DRIFT * size) ** 2 * mass / 2
            lrs[sampled.name] = min(most, room / exposure) if exposure else most
    return lrs


def _growth(sparsity: float) -> float:
    """The fewer weights are kept, the larger they must be: this much larger than at 90%."""
    return math.sqrt(0.1 / (1 - sparsity))


def _is_cheap_chain(problem: Problem, options: Options) -> bool:
    stationary = options.sparsity is None and options.temperature != 0
    return stationary and problem.model.row_cost <= _CHEAP_ROW_COST


def _default_batch_size(problem: Problem, options: Options) -> int:
    most = BATCH_SIZE
    if _is_cheap_chain(problem, options):
        affordable = min(
            BATCH_SIZE * _CHEAP_ROW_COST / max(problem.model.row_cost, 1), problem.model.chunk_rows
        )
        most = max(int(min(problem.data.size / _CHEAP_BATCHES, affordable)), BATCH_SIZE)
    if options.epochs is None:
        return most
    return min(max(problem.data.size * options.epochs // _FEW_STEPS, _SMALLEST_BATCH), most)


def _default_lr(problem: Problem, options: Options, start: _Start) -> float:
    sparsity = options.sparsity
    lr = min(max(_SPARSE_LR * _growth(sparsity or 0), LR), _MOST_LR)
    if sparsity is not None and problem.model.batch_norms:
        lr *= 2  # normalised layers grow until their steps are small enough
    if _is_cheap_chain(problem, options):
        lr = _MOST_LR
    lr *= min(math.sqrt(_LARGE_MODEL / sum(s.value.numel() for s in problem.model.sampled)), 1)
    if start.trained and (gradient_size := sum(start.gradient_sizes.values())):
        # Steps of size lr keep the loss about lr * gradient_size / 4 above its floor.
        jitter = _PRUNING_JITTER if sparsity else _FINE_TUNING_JITTER
        lr = min(lr, 4 * jitter / gradient_size)
    return lr


def _sparse_posterior(problem: Problem, sparsity: float, epochs: int) -> tuple[float, float]:
    """Temperature and slab scale. The more often each example is seen, the more the network
    could memorise it: so the run is warmer, and its prior tighter."""
    sizes = problem.model.sparse_sizes
    if (kept := weights_kept(sum(sizes), sparsity)) < len(sizes):
        raise ValueError(
            f"sparsity={sparsity} leaves {kept} of the model's {sum(sizes)} weights, too few for "
            f"one in each of its {len(sizes)} layers"
        )
    repeats = min(max(epochs / LEAST_EPOCHS, 1), 20)
    # Gaussian noise is inferred from the residuals, which only a warm run leaves at their size.
    warmth, tightest = (1, 0.8) if problem.noise.scale is None else (3, 0.2)
    slab_scale = max(_WIDEST_SLAB / repeats, tightest) * max(_growth(sparsity), 1)
    # Shrinking a normalised layer changes nothing but the relative size of its steps and noise.
    # With few examples to resist them, those would grow until the network learns nothing.
    crowding = max(kept / problem.data.size, 1) if problem.model.batch_norms else 1
    return SPARSE_TEMPERATURE * warmth * repeats**1.5 / crowding, slab_scale * crowding


def _prune_decay(problem: Problem, sparsity: float | None, epochs: int, start: _Start) -> float:
    """More decay keeps a fresh classifier from growing overconfident, if it has the weights to. It
    would blunt a regression, and is too much on top of dropout or a long run's temperature."""
    if sparsity is None or problem.likelihood.labels is None:
        return PRUNE_DECAY
    drops = any(isinstance(m, Dropout) and m.p > 0 for m in problem.model.module.modules())
    if drops or start.trained or problem.backbone:
        return PRUNE_DECAY
    kept = weights_kept(sum(problem.model.sparse_sizes), sparsity)
    capacity = min(kept / (_AMPLE_WEIGHTS * problem.data.size), 1)
    return max(min(_MOST_DECAY * math.sqrt(capacity), _DECAY_EPOCHS / epochs), PRUNE_DECAY)


def make_plan(problem: Problem, options: Options) -> Plan:
    model, sparsity, chains = problem.model, options.sparsity, options.chains or 1
    own = problem.data.source.batch_size
    if own and options.batch_size not in (None, own):
        raise ValueError(
            "the examples differ in shape, so fit keeps the loader's own batches: leave batch_size="
            " out, and set it in the loader"
        )
    batch_size = own or options.batch_size or _default_batch_size(problem, options)
    batch_size = min(batch_size, problem.data.size)
    batches = problem.data.batch_count(batch_size)
    first_draw = _FIRST_DRAW if sparsity is None else FIRST_SPARSE_DRAW
    least_steps: float = _CHEAP_STEPS if _is_cheap_chain(problem, options) else LEAST_STEPS
    least_steps = max(least_steps, (options.draws or 0) / (1 - first_draw))
    epochs = options.epochs or max(LEAST_EPOCHS, math.ceil(least_steps / batches))
    steps = epochs * batches
    warmup = int(first_draw * steps)

    temperature, slab_scale = 1.0, None
    if sparsity is not None:
        temperature, slab_scale = _sparse_posterior(problem, sparsity, epochs)
    if options.temperature is not None:
        temperature = options.temperature

    cheap = min(
        max(int(_PREDICTION_COST / max(problem.model.row_cost, 1)), _FEWEST_DRAWS), _MOST_DRAWS
    )
    wanted = 1 if temperature == 0 else min(cheap, steps - warmup)
    draws = options.draws or problem.affordable_draws(chains, wanted, sparsity or 0.0)
    if draws > steps - warmup:
        raise ValueError(
            f"{epochs} epochs leave {steps - warmup} steps after warm-up, too few for {draws} "
            "draws: ask for more epochs or fewer draws"
        )
    start = _probe_start(problem, batch_size)
    lr = _default_lr(problem, options, start) if options.lr is None else options.lr
    backbone_lrs = {}
    if problem.backbone and options.lr is None:
        most = lr if start.trained else lr * _BACKBONE_SHARE
        backbone_lrs = _backbone_lrs(problem, start, most, temperature * steps, slab_scale)
    return Plan(
        chains=chains,
        draws=draws,
        epochs=epochs,
        batch_size=batch_size,
        steps=steps,
        warmup=warmup,
        lr=lr,
        temperature=temperature,
        sparsity=sparsity,
        slab_scale=slab_scale
        if any(s.prior == SpikeSlab() for s in problem.model.sampled)
        else None,
        prune_decay=_prune_decay(problem, sparsity, epochs, start),
        fine_tunes=start.trained,
        first_sigma=start.sigma,
        backbone_lrs=backbone_lrs,
        refits_noise=problem.noise.is_inferred and (model.is_random or model.batch_statistics),
        block_steps=min(math.ceil(_BLOCK_COST / (model.row_cost * batch_size)), BLOCK_STEPS),
    )
