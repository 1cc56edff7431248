"""The front door."""

from __future__ import annotations

import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from softleap._support.seeding import seeded
from softleap.fitting import arguments
from softleap.fitting.checkpoint import stored_seed
from softleap.fitting.exact.sampler import sample_exact
from softleap.fitting.finish import finish
from softleap.fitting.minibatch.sampler import sample_minibatch
from softleap.fitting.problem import Noise, Problem
from softleap.fitting.run import Options
from softleap.model.likelihoods import Loss
from softleap.model.sampled import PriorChoice
from softleap.posterior import diagnostics
from softleap.posterior.posterior import Posterior

# The work of one forward pass over the data, up to which "auto" samples exactly.
EXACT_COST_LIMIT = 6e6
# A single layer needs about a tenth of a network's gradients per draw.
_SINGLE_LAYER_ALLOWANCE = 10
_MAX_SEED = 2**63 - 1


def _affordable_method(problem: Problem) -> str:
    allowance = _SINGLE_LAYER_ALLOWANCE if len(problem.sampled) <= 2 else 1
    cheap = problem.work <= allowance * EXACT_COST_LIMIT
    return "exact" if cheap and not problem.random_data else "minibatch"


@contextmanager
def _surviving_one_interrupt() -> Iterator[None]:
    """A Ctrl-C that comes just too late for the loop must not discard its draws. A second does."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def fit(
    model: nn.Module,
    data: Any,
    likelihood: str | Loss,
    noise: Noise | None = None,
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
) -> Posterior:
    """Sample the posterior of a model's weights. The model itself is left as it was.

    Args:
        model: Any module. Parameters that do not require a gradient stay frozen.
        data: A DataLoader, a Dataset, or ``(X, y)`` as tensors or arrays.
        likelihood: "categorical", "bernoulli", "gaussian", or ``f(output, target)`` that returns
            the negative log likelihood summed over the batch.
        noise: The Gaussian likelihood's sigma, in the targets' units. None infers it.
        method: "exact", "minibatch" (approximate), or "auto" to choose by cost.
        prior: "auto", one prior, or a dict from parameter name, module name or glob to prior.
        sparsity: The share of weights to make exactly zero. It implies "minibatch".
        temperature: 1 is the Bayesian posterior, and the default without ``sparsity``.
        epochs: Passes over the data ("minibatch").
        batch_size: Examples per step ("minibatch").
        lr: The peak learning rate ("minibatch").
        draws: Draws to keep per chain.
        chains: Independent chains.
        checkpoint: A file to save progress in, and to resume from if it exists ("minibatch").
        seed: Reproduces the fit. None takes one from torch's global generator.
        progress: Show a progress bar.
        backend: The sampler's kernels: "auto", "native" or "reference" (plain PyTorch).
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    arguments.check_likelihood(likelihood, noise)
    path = arguments.checkpoint_path(checkpoint)
    known_seed = stored_seed(path) if seed is None else arguments.whole("seed", seed, 0, _MAX_SEED)
    options = Options(
        progress=bool(progress),
        draws=arguments.whole("draws", draws),
        chains=arguments.whole("chains", chains),
        temperature=arguments.real("temperature", temperature),
        sparsity=arguments.real("sparsity", sparsity, below=1),
        epochs=arguments.whole("epochs", epochs),
        batch_size=arguments.whole("batch_size", batch_size),
        lr=arguments.real("lr", lr),
        checkpoint=path,
        seed=int(torch.randint(2**31, ())) if known_seed is None else known_seed,
    )
    method = arguments.required_method(method, options)
    device = next((p.device for p in model.parameters() if p.device.type != "meta"), None)
    device = device or torch.device("cpu")

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        seeded(options.seed, device),
    ):
        problem = Problem(
            model,
            data,
            likelihood,
            noise=noise,
            prior=prior,
            sparsity=options.sparsity,
            backend=backend,
        )
        # Dropout changes the target, so a choice made on cost alone must not switch it on.
        problem.set_mode(dropout=method == "minibatch")
        if method == "auto":
            method = _affordable_method(problem)
        run = (sample_exact if method == "exact" else sample_minibatch)(problem, options)
        if not any(run.draws.counts):
            raise KeyboardInterrupt("fit was interrupted before its first draw")
        with _surviving_one_interrupt():
            contents = finish(problem, run, options.seed)

    for message in diagnostics.trouble(contents.record, contents.monitors.predictions):
        warnings.warn(message, diagnostics.SamplingWarning, stacklevel=2)
    return Posterior(contents)
