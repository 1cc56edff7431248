"""The front door."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from softleap._support.seeding import seeded
from softleap.data.opening import is_in_memory
from softleap.fitting import arguments
from softleap.fitting.checkpoint import Checkpoint, Stored
from softleap.fitting.driver import Driver
from softleap.fitting.exact.plan import is_affordable
from softleap.fitting.exact.sampler import ExactSampler
from softleap.fitting.finish import rehearse
from softleap.fitting.minibatch.holding_out import holding_out
from softleap.fitting.minibatch.sampler import MinibatchSampler
from softleap.fitting.preparation import GivenNoise, prepare
from softleap.fitting.problem import Problem
from softleap.fitting.progress import Progress
from softleap.fitting.run import Options, Sampler, State
from softleap.fitting.weights import ClassWeight
from softleap.kernels import backend_for
from softleap.model.gates import Groups
from softleap.model.likelihoods.custom import Loss
from softleap.model.sampled import PriorChoice
from softleap.model.trained import Pretrained
from softleap.posterior import diagnostics, storage
from softleap.posterior.posterior import Posterior

_MAX_SEED = 2**63 - 1
_SAMPLERS: dict[str, Callable[[Problem, Options, State | None], Sampler]] = {
    "exact": ExactSampler,
    "minibatch": MinibatchSampler,
}


def _choose_method(problem: Problem, asked: str, backend: str) -> str:
    if problem.likelihood.couples_rows:
        if asked == "minibatch":
            raise ValueError(
                "the likelihood is not a sum over the examples: it couples them, as Cox's does, so "
                'minibatches would sample another posterior. Use method="exact"'
            )
        return "exact"
    if asked == "auto":
        return "exact" if is_affordable(problem, backend) else "minibatch"
    return asked


@contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Whatever mode the caller is in."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":  # a seed must reproduce, and an exact energy be precise
            cudnn = torch.backends.cudnn
            stack.enter_context(cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=False))
        yield


def fit(
    model: nn.Module,
    data: Any,
    likelihood: str | Loss,
    noise: GivenNoise | None = None,
    method: str = "auto",
    prior: PriorChoice = "auto",
    sparsity: float | None = None,
    temperature: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    draws: int | None = None,
    chains: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    progress: bool = True,
    backend: str = "auto",
    *,
    validation: Any = None,
    callback: Callable[[Progress], object] | None = None,
    patience: int | None = None,
    class_weight: ClassWeight = None,
    sample_weight: Any = None,
    target: str | None = None,
    output: int | str | None = None,
    warmup: int | None = None,
    target_accept: float | None = None,
    pretrained: Pretrained = None,
    keep_zeros: bool = False,
    budget: str = "weights",
    select: str | None = None,
    groups: Groups = None,
) -> Posterior:
    """Sample the posterior of a model's weights. The model itself is left as it was.

    Args:
        model: Any module. Parameters that do not require a gradient stay frozen.
        data: A DataLoader, a Dataset, ``(X, y)`` as tensors, arrays or frames, or a dict of them.
        likelihood: "categorical", "bernoulli", "gaussian", or ``f(output, target)`` that returns
            the negative log likelihood summed over the batch.
        noise: The Gaussian likelihood's sigma, in the targets' units. None infers it.
        method: "exact", "minibatch" (approximate), or "auto" to choose by cost.
        prior: "auto", one prior, or a dict from parameter name, module name or glob to prior.
        sparsity: The share of weights to make exactly zero. It implies "minibatch".
        temperature: 1 is the Bayesian posterior. None is 1 too, except that a minibatch fit of
            a network, or with ``sparsity``, then tunes itself on held-out examples.
        epochs: Passes over the data ("minibatch").
        batch_size: Examples per step ("minibatch").
        lr: The peak learning rate ("minibatch").
        draws: Draws to keep per chain.
        chains: Independent chains.
        checkpoint: A file to save progress in, and to resume from if it exists. More
            ``epochs`` or ``draws`` than a finished one had continue it.
        seed: Reproduces the fit. None takes one from torch's global generator.
        progress: Show a progress bar.
        backend: The sampler's kernels: "auto", "native" or "reference" (plain PyTorch).
        validation: Data to score the fit on as it goes, or a share of the examples to hold out.
            None lets a fit that tunes itself hold some out, and False does not.
        callback: Called with a ``Progress`` about once an epoch.
        patience: Stop when that many held-out scores in a row have not improved on the best.
        class_weight: "balanced", a dict from label to weight, or a weight for each class.
        sample_weight: A weight for each example. A weight of 2 counts as two such examples.
        budget: What ``sparsity`` is a share of: "weights", or "multiply-adds" for the fastest
            network rather than the smallest.
        select: "inputs" gives each input feature a spike-and-slab gate: see ``features()``.
        groups: Under ``select``, the columns that share a gate: a dict from a feature's name to
            its columns, or the feature's name for each column.
        target: The key of the targets in batches that are dicts, if it is not a usual one.
        output: The index or key of the output that a named likelihood reads, if there is a choice.
        warmup: The transitions that tune the exact sampler before its draws. It implies "exact".
        target_accept: The acceptance rate at which its step size aims. It implies "exact".
        pretrained: The names or globs of the parameters or modules that are already trained, True
            for all or False for none. None measures it on the data.
        keep_zeros: The weights that are zero in the model's matrices stay so ("minibatch").
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    arguments.check_likelihood(likelihood, noise)
    path = arguments.checkpoint_path(checkpoint)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of one argument, not {callback!r}")
    arguments.check_validation(validation, patience)
    arguments.check_budget(budget, sparsity)
    arguments.check_selection(select, groups, sparsity)
    if select and temperature is None:
        temperature = 1.0  # or inclusion would be no probability
    stored = Stored.at(path)
    seed = arguments.whole("seed", seed, 0, _MAX_SEED)
    options = Options(
        progress=bool(progress),
        draws=arguments.whole("draws", draws),
        chains=arguments.whole("chains", chains),
        temperature=arguments.real("temperature", temperature),
        sparsity=arguments.real("sparsity", sparsity, below=1),
        epochs=arguments.whole("epochs", epochs),
        batch_size=arguments.whole("batch_size", batch_size),
        lr=arguments.real("lr", lr),
        warmup=arguments.whole("warmup", warmup),
        target_accept=arguments.target_accept(target_accept),
        checkpoint=path,
        may_hold_out=validation is None and (stored is None or stored.may_hold_out),
        callback=callback,
        patience=arguments.whole("patience", patience),
        pretrained=arguments.pretrained(pretrained),
        keep_zeros=True if keep_zeros else None,
        backend=backend,
        seed=seed if seed is not None else stored.seed if stored else int(torch.randint(2**31, ())),
    )
    method = arguments.required_method(method, options)
    device = next((p.device for p in model.parameters() if p.device.type != "meta"), None)
    device = device or torch.device("cpu")
    backend_for(device, backend)  # refused now, if at all
    # Dropout changes the target, so a choice made on cost alone must not switch it on.
    dropout = stored.dropout if stored and method == "auto" else method == "minibatch"
    rescales_outputs = stored is None or stored.rescales_outputs

    with _plain_arithmetic(device):
        with seeded(options.seed, device, reads_data=not is_in_memory(data)):
            problem = prepare(
                model,
                data,
                likelihood,
                noise=noise,
                prior=prior,
                sparsity=options.sparsity,
                validation=validation,
                class_weight=class_weight,
                sample_weight=sample_weight,
                target=target,
                output=output,
                budget=budget,
                select=select,
                groups=groups,
                batch_size=options.batch_size,
                seed=options.seed,
                rescales_outputs=rescales_outputs,
                pretrained=options.pretrained,
            )
            problem.model.set_mode(dropout=dropout)
            method = _choose_method(
                problem, stored.method if stored and method == "auto" else method, backend
            )
            problem = holding_out(problem, options) if method == "minibatch" else problem
            if options.patience and problem.held_out is None:
                raise ValueError("patience= watches the held-out NLL, so it needs validation=")
            make, saved = partial(_SAMPLERS[method], problem, options), None
            if path is not None:
                setup = {"method": method, "dropout": dropout, "may_hold_out": options.may_hold_out}
                setup["rescales_outputs"] = rescales_outputs
                saved, stored = Checkpoint(problem, options, setup, stored), None
            sampler = saved.resume(make) if saved else make(None)
            rehearse(problem, sampler.latest())
        if path is not None and saved and (packed := saved.ended_early()):
            function = None if isinstance(likelihood, str) else likelihood
            contents = storage.unpack(packed, path, model, function)
        else:
            contents = Driver(problem, sampler, options, saved).run()

    for message in diagnostics.trouble(contents.record, contents.monitors.predictions):
        warnings.warn(message, diagnostics.SamplingWarning, stacklevel=2)
    return Posterior(contents)
