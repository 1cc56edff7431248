"""``fit(..., method="minibatch")``: chains of the approximate sampler, one after another."""

from __future__ import annotations

import math

import torch

from softleap.fitting.checkpoint import Checkpoint
from softleap.fitting.minibatch.chain import BLOCK_STEPS, Chain
from softleap.fitting.minibatch.plan import make_plan
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options, Run
from softleap.model import models

_TRACE_POINTS = 1000


def sample_minibatch(problem: Problem, options: Options) -> Run:
    from tqdm.auto import tqdm

    plan = make_plan(problem, options)
    checkpoint = options.checkpoint and Checkpoint(options.checkpoint, problem, options, plan)
    plan = checkpoint.plan if checkpoint else plan
    store = problem.new_store(plan.chains, plan.draws, plan.sparsity or 0.0)
    points = min(math.ceil(plan.steps / BLOCK_STEPS), _TRACE_POINTS)
    trace = torch.full((plan.chains, points), math.nan, dtype=torch.float64)
    run = Run(store, "minibatch", plan.temperature, plan.sparsity, traces={"nll": trace})
    run.settings = {
        "epochs": plan.epochs,
        "batch size": plan.batch_size,
        "lr": plan.lr,
        "warm-up": plan.warmup,
        "steps": plan.steps,
    }
    if plan.backbone_lrs:
        run.settings["least lr of trained layers"] = min(plan.backbone_lrs.values())
    if plan.sparsity is not None:
        run.settings["prune decay"] = plan.prune_decay
    if plan.slab_scale is not None:
        run.settings["slab scale"] = plan.slab_scale
    live = models.tensors_of(problem.model) if plan.chains > 1 else {}
    start = {name: tensor.detach().to("cpu", copy=True) for name, tensor in live.items()}
    resumed = checkpoint.resume(store, trace, start) if checkpoint else None
    chain = resumed or Chain(problem, plan, options.seed, 0)

    total, done = plan.chains * plan.steps, chain.number * plan.steps + chain.step
    try:
        with tqdm(total=total, initial=done, unit="step", disable=not options.progress) as bar:
            while done < total:
                if chain.step == plan.steps:
                    models.assign(problem.model, start)
                    chain = Chain(problem, plan, options.seed, chain.number + 1)
                before = chain.step
                nll = chain.advance(store)
                block, blocks = before // BLOCK_STEPS, math.ceil(plan.steps / BLOCK_STEPS)
                trace[chain.number, block * points // blocks] = nll
                done += chain.step - before
                if checkpoint:
                    checkpoint.save(chain, store, trace, start, now=done == total)
                bar.set_description("sampling" if chain.step > plan.warmup else "warm-up", False)
                bar.set_postfix_str(f"nll={nll:.3f}", refresh=False)
                bar.update(chain.step - before)
    except KeyboardInterrupt:
        run.interrupted = True
    return run
