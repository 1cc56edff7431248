"""The minibatch sampler's kernel on single buffers."""

from __future__ import annotations

import math

import torch

from softleap.kernels import rules
from softleap.kernels.buffers import Buffer, check_range, run_flat
from softleap.kernels.flat import check_latent, prior_settings
from softleap.priors import Flat, Prior

NO_CUTOFF = -1.0  # the setting for a row that is not pruned to a target sparsity
_FLAT = Flat()
# How far rounding alone can take a weight from its latent's image, relative to its size.
LATENT_TOLERANCE = {
    dtype: torch.finfo(dtype).eps * (4 if dtype.to_real().itemsize == 2 else 16)
    for dtype in (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex32, torch.complex64, torch.complex128),
    )
}


def stochastic_step_(
    weight: Buffer,
    grad: Buffer,
    momentum: Buffer,
    grad_rms: Buffer,
    latent: Buffer | None = None,
    *,
    step: int,
    num_data: float,
    seed: int,
    key: int = 0,
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    prior: Prior = _FLAT,
    temperature: float = 1.0,
    warmup: int = 1000,
    backend: str = "auto",
) -> None:
    """The minibatch sampler's update number ``step``, counted from 1.

    ``grad`` is the gradient of the mean loss. ``momentum``, ``grad_rms`` and, under
    ``SpikeSlab``, ``latent`` start as zeros. The noise is a function of ``(seed, step, key)``.
    """
    check_range(0, lr=lr, temperature=temperature, warmup=warmup)
    check_range(0, 1, beta1=betas[0], beta2=betas[1])
    check_range(1, step=step, num_data=num_data)
    terms = prior_settings(prior)
    check_latent(terms[0], latent)
    is_double = getattr(weight, "itemsize", None) == 8
    tolerance = LATENT_TOLERANCE[torch.float64 if is_double else torch.float32]
    no_pruning = (NO_CUTOFF, tolerance, 1.0, 0.0)
    settings = (lr, *betas, temperature, num_data, warmup, math.inf, *terms, *no_pruning)
    buffers = (weight, grad, momentum, grad_rms, latent)
    run_flat(rules.STOCHASTIC_STEP, buffers, settings, backend, seed=seed, step=step, key=key)
