"""From a problem and the user's arguments to a plan. Whatever the user gave is obeyed."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from softleap.fitting.minibatch.holding_out import is_tuned
from softleap.fitting.minibatch.plan import BLOCK_STEPS, Plan
from softleap.fitting.minibatch.settings import SETTINGS
from softleap.fitting.minibatch.step_size import with_step_size
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options
from softleap.optim.pruning import weights_kept

_BATCH_SIZE, _SMALLEST_BATCH = 128, 16
_LEAST_EPOCHS, _LEAST_STEPS = 10, 3000
_FEW_STEPS = 1000  # if the user's epochs give fewer, the batches shrink
_BLOCK_COST = 2e10  # a signal waits for the end of a block
_PREDICTION_COST = 4e6  # multiply-adds per row, of all the draws
_FEWEST_DRAWS, _MOST_DRAWS = 8, 200
_FINISHING_SHARE = 0.1  # of the rows that a chain trains on
_LARGE_MODEL = 1e6  # parameters, above which the learning rate falls

# Of a stationary chain. A cheap model's step costs mostly overhead, so it can afford more of them.
_LR, _CHEAP_LR, _FIRST_DRAW = 3e-3, 1e-2, 0.5
_CHEAP_ROW_COST, _CHEAP_STEPS, _CHEAP_BATCHES = 2e4, 6000, 100


def _batch_size(problem: Problem, options: Options, is_cheap: bool) -> int:
    model, size, own = problem.model, problem.examples, problem.data.source.batch_size
    if own and options.batch_size not in (None, own):
        raise ValueError(
            "the examples differ in shape, so fit keeps the loader's own batches: leave batch_size="
            " out, and set it in the loader"
        )
    most = _BATCH_SIZE
    if is_cheap:
        affordable = min(_BATCH_SIZE * _CHEAP_ROW_COST / max(model.row_cost, 1), model.chunk_rows)
        most = max(int(min(size / _CHEAP_BATCHES, affordable)), _BATCH_SIZE)
    if options.epochs is not None:
        most = min(max(size * options.epochs // _FEW_STEPS, _SMALLEST_BATCH), most)
    return min(own or options.batch_size or most, size)


def _check_sparsity(sizes: list[int], sparsity: float | None) -> None:
    if sparsity is not None and (kept := weights_kept(sum(sizes), sparsity)) < len(sizes):
        raise ValueError(
            f"sparsity={sparsity} leaves {kept} of the model's {sum(sizes)} weights, too few for "
            f"one in each of its {len(sizes)} layers"
        )


@torch.no_grad()
def _first_sigma(problem: Problem) -> list[float]:
    """Trained weights start with the noise of their own residuals."""
    noise = problem.noise
    if not (problem.pretrained and noise.is_inferred):
        return list(noise.start.tolist())
    batch = problem.sample.first(min(problem.model.chunk_rows, _BATCH_SIZE))
    values = len(batch.target) * noise.count / problem.data.size
    sigma = np.sqrt(problem.terms(batch).double().cpu().numpy() / values)
    return list(np.minimum(sigma.clip(1e-3), noise.start).tolist())


def _draws(problem: Problem, options: Options, plan: Plan) -> int:
    most = _MOST_DRAWS
    if plan.is_tuned:  # each draw is run on the held-out rows, and gets BatchNorm statistics
        rows = problem.sample.size * bool(problem.model.batch_norms)
        rows += problem.held_out.size if problem.held_out else 1
        affordable = int(_FINISHING_SHARE * plan.steps * plan.batch_size / rows)
        most = min(SETTINGS.most_draws // plan.chains, affordable)
    cheap = max(min(int(_PREDICTION_COST / max(problem.model.row_cost, 1)), most), _FEWEST_DRAWS)
    room = plan.steps - plan.warmup
    wanted = 1 if plan.temperature == 0 else min(cheap, room)
    draws = options.draws or problem.affordable_draws(plan.chains, wanted, plan.sparsity or 0.0)
    if draws > room:
        raise ValueError(
            f"{plan.epochs} epochs leave {room} steps after warm-up, too few for {draws} draws: "
            "ask for more epochs or fewer draws"
        )
    return draws


def _shared_chains(problem: Problem, options: Options, epochs: int) -> int:
    """Few rows are learned long before the least number of steps is up, and several networks make
    better use of those steps than one."""
    given = (options.chains, options.epochs, options.draws, options.patience)
    if any(given) or options.temperature == 0 or problem.pretrained:
        return 1
    return min(max(epochs // SETTINGS.chain_epochs, 1), SETTINGS.most_chains)


def make_plan(problem: Problem, options: Options) -> Plan:
    model, tuned = problem.model, is_tuned(problem, options)
    _check_sparsity(model.sparse_sizes, options.sparsity)
    is_cheap = not tuned and options.temperature != 0 and model.row_cost <= _CHEAP_ROW_COST
    batch_size = _batch_size(problem, options, is_cheap)
    batches = (problem.whole or problem.data).batch_count(batch_size)
    first_draw = SETTINGS.first_draw if tuned else _FIRST_DRAW
    least = max(_CHEAP_STEPS if is_cheap else _LEAST_STEPS, (options.draws or 0) / (1 - first_draw))
    epochs = options.epochs or max(_LEAST_EPOCHS, math.ceil(least / batches))
    chains = _shared_chains(problem, options, epochs) if tuned else 1
    epochs //= chains
    lr = SETTINGS.first_lr if tuned else _CHEAP_LR if is_cheap else _LR
    lr *= min(math.sqrt(_LARGE_MODEL / sum(w.numel() for w in model.weights)), 1)
    lr = lr if options.lr is None else options.lr
    plan = Plan(
        chains=options.chains or chains,
        draws=1,
        epochs=epochs,
        batch_size=batch_size,
        steps=epochs * batches,
        warmup=int(first_draw * epochs * batches),
        lr=lr,
        temperature=1.0 if options.temperature is None and not tuned else options.temperature,
        sparsity=options.sparsity,
        is_tuned=tuned,
        first_sigma=_first_sigma(problem),
        first_dial=1.0 if problem.pretrained else SETTINGS.first_dial,
        trained_lrs={s.name: lr for s in model.sampled if s.name in problem.pretrained},
        obeys_lr=options.lr is not None,
        has_logits=problem.likelihood.labels is not None,
        refits_noise=problem.noise.is_inferred and (model.is_random or model.batch_statistics),
        block_steps=min(math.ceil(_BLOCK_COST / (model.row_cost * batch_size)), BLOCK_STEPS),
    )
    plan = with_step_size(problem, replace(plan, draws=_draws(problem, options, plan)), options)
    if problem.whole is None or plan.draws == 1:
        return plan
    fair = max(round(SETTINGS.fair_draws * plan.draws), 1)
    return replace(plan, fair_draws=fair, return_step=plan.draw_step(fair - 1))
