"""Chooses the learning rate by short trial runs from the start."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from softleap.fitting.minibatch.chain import Chain, moving_tensors
from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.minibatch.referee import Referee
from softleap.fitting.minibatch.settings import SETTINGS
from softleap.fitting.minibatch.zeros import KeptZeros
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options
from softleap.model import models

_RUNG, _MOST_RUNGS, _LOOK_AHEAD = 3.0, 12, 3
_CLEAR_GAIN = 0.005  # in nats for one row
_TRIAL_STEPS, _MOST_JUDGED = (6, 64), 1024
_RECOVERY_STEPS = 32  # in fewer, a pruned network is at chance under every rate
_DRIFT = 0.15  # how far a given temperature may move a trained weight, over its size


def _climb(loss: Callable[[float], float], first: float, most: float, untouched: float) -> float:
    """Goes up the ladder of rates while that clearly helps, or else down. Rates that are far too
    high all do equally badly, so it looks further down while none has beaten the start."""
    best, least = first, loss(first)
    while best * _RUNG <= 1.001 * most and least < untouched:
        if not (tried := loss(best * _RUNG)) < least - _CLEAR_GAIN:
            break
        best, least = best * _RUNG, tried
    lr = first
    for _ in range(_MOST_RUNGS if best == first else 0):
        lr /= _RUNG
        if (tried := loss(lr)) < least - _CLEAR_GAIN or least == math.inf:
            best, least = lr, tried
        elif least < untouched - _CLEAR_GAIN or best / lr > _RUNG**_LOOK_AHEAD / 2:
            break
    return best


def _with_lr(plan: Plan, lr: float) -> Plan:
    """Fresh layers on trained ones have everything to learn, however slow those must be."""
    if not plan.trained_lrs:
        return replace(plan, lr=lr)
    return replace(plan, lr=max(lr, plan.lr), trained_lrs=dict.fromkeys(plan.trained_lrs, lr))


def _trial_steps(plan: Plan) -> int:
    fewest, most = _TRIAL_STEPS
    return min(max(int(SETTINGS.trial_share * plan.chains * plan.steps), fewest), most)


def _judged_rows(plan: Plan) -> int:
    return min(_trial_steps(plan) * plan.batch_size // 2 + 1, _MOST_JUDGED)


def _trial(problem: Problem, plan: Plan, options: Options, referee: Referee) -> float:
    """The loss after a miniature of the run, with no noise. It prunes only weights that are
    trained, and only if it is long enough for them to recover."""
    steps = _trial_steps(plan)
    prunes = plan.trained_lrs and steps >= _RECOVERY_STEPS
    sparsity = plan.sparsity if prunes or plan.sparsity is None else 0.0
    short = replace(plan, epochs=1, steps=steps, warmup=steps, draws=1, sparsity=sparsity)
    short = replace(short, temperature=0.0, first_dial=1.0)
    moving = [t for t in moving_tensors(problem).values() if t.layout == torch.strided]
    zeros = KeptZeros(problem.model) if options.keep_zeros else None
    with models.restoring(moving), torch.enable_grad():
        chain = Chain(problem, short, options, 0, zeros=zeros)
        try:
            while chain.step < steps:
                chain.advance(None)
            loss = referee.judge(_judged_rows(plan), 0, chain.terms).loss
        except (FloatingPointError, ValueError):  # a distribution may refuse what overflowed
            return math.inf
    return loss if math.isfinite(loss) else math.inf


def _within_drift(problem: Problem, plan: Plan) -> Plan:
    """The posterior knows only this data, so a chain that mixed would forget what else the weights
    had learned. Noise adds ``2 * lr * temperature / (examples * mass)`` to a weight's variance."""
    model, lrs = problem.model, dict(plan.trained_lrs)
    batch = problem.sample.first(min(model.chunk_rows, plan.batch_size))
    terms = problem.terms(batch)
    nll = terms @ terms.new_tensor(problem.noise.term_weights(np.array(plan.first_sigma)))
    grads = torch.autograd.grad(nll, model.weights, materialize_grads=True)
    for sampled, grad in zip(model.sampled, grads, strict=True):
        size = float(sampled.value.detach().double().square().mean().sqrt())
        if sampled.name in lrs and size:
            gradient = float(grad.to_dense().abs().mean()) / math.sqrt(
                len(batch.target) * plan.batch_size
            )
            unset = SETTINGS.prior_scale if plan.is_tuned else size
            mass = problem.data.size * gradient + 1 / (
                getattr(sampled.prior, "scale", math.inf) or unset
            )
            room = (_DRIFT * size) ** 2 * mass / (2 * (plan.temperature or 0) * plan.steps)
            lrs[sampled.name] = min(lrs[sampled.name], room)
    return replace(plan, trained_lrs=lrs)


def _relative_size(problem: Problem) -> float:
    """Of the largest matrix's values, over the size that keeps a layer's output near 1."""
    matrices = (s for s in problem.model.sampled if s.value.ndim > 1)
    sizes = (float(s.value.detach().square().mean().sqrt()) / s.hyper_scale for s in matrices)
    return max(sizes, default=0.0) or 1.0


def with_step_size(problem: Problem, plan: Plan, options: Options) -> Plan:
    if options.lr is not None or not (plan.is_tuned or plan.trained_lrs):
        return plan
    referee = Referee(problem, options.seed)
    first = plan.lr * (SETTINGS.trained_share if plan.trained_lrs else 1)
    most = SETTINGS.first_lr if plan.trained_lrs and not plan.sparsity else SETTINGS.most_lr
    untouched = referee.judge(_judged_rows(plan), 0, np.ones(len(plan.first_sigma))).loss

    def loss(lr: float) -> float:
        return _trial(problem, _with_lr(plan, lr), options, referee)

    # Small weights may be waiting to grow. But if steps of their own size already help, they are
    # the size that the model needs, and steps that dwarf them would win a trial and wreck a run.
    size = 1.0 if plan.trained_lrs else _relative_size(problem)
    if size < _RUNG**-2 and loss(most * size) < untouched - 10 * _CLEAR_GAIN:
        first, most = first * size, most * size
    lr = _climb(loss, first, most, untouched)
    if not plan.trained_lrs:
        return _with_lr(plan, min(SETTINGS.long_run_gain * lr, SETTINGS.most_lr))
    # What a trial does not show is the drift of a long run. Pruning needs some, to recover.
    share = min(SETTINGS.trained_steps / plan.steps, 1)
    plan = _with_lr(plan, lr * (math.sqrt(share) if plan.sparsity else share))
    return _within_drift(problem, plan) if plan.temperature else plan
