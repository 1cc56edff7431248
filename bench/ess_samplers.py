"""Each library at its best: a function from a problem to draws (chains, draws, weights).

The peers get a hand-written energy of one flat vector, free of their modelling languages' overhead.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
import pyro.infer
import torch
from torch import Tensor, nn
from torch.nn import functional

import softleap as sl
from bench.ess_problems import NOISE, Array, Problem

Sampler = Callable[[int], Array]  # takes a seed


def _starts(problem: Problem, chains: int, seed: int) -> Array:
    return np.random.default_rng(seed).normal(0, 0.1, (chains, problem.size)).astype(np.float32)


def softleap_fit(problem: Problem) -> Sampler:
    def sample(seed: int) -> Array:
        torch.manual_seed(seed)
        layers = [m for a, b in pairwise(problem.widths) for m in (nn.Tanh(), nn.Linear(a, b))]
        model = nn.Sequential(*layers[1:])
        posterior = sl.fit(
            model,
            (problem.x, problem.y),
            likelihood=problem.likelihood,
            noise=NOISE if problem.likelihood == "gaussian" else None,
            prior=sl.Laplace(problem.scale),
            method="exact",
            draws=problem.draws,
            seed=seed,
            progress=False,
        )
        draws = [posterior.draws[name].flatten(2) for name, _ in model.named_parameters()]
        return torch.cat(draws, 2).numpy()

    return sample


def pyro_nuts(problem: Problem, chains: int, dense: bool, depth: int = 10) -> Sampler:
    x, y = torch.from_numpy(problem.x), torch.from_numpy(problem.y)

    def energy(flat: Tensor) -> Tensor:
        output = problem.forward(flat, x, torch.tanh)
        if problem.likelihood == "gaussian":
            loss = functional.mse_loss(output[:, 0], y, reduction="sum") / (2 * NOISE**2)
        elif problem.likelihood == "bernoulli":
            loss = functional.binary_cross_entropy_with_logits(output[:, 0], y, reduction="sum")
        else:
            loss = functional.cross_entropy(output, y, reduction="sum")
        return loss + flat.abs().sum() / problem.scale

    def sample(seed: int) -> Array:
        pyro.set_rng_seed(seed)
        starts = torch.from_numpy(_starts(problem, chains, seed))
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(energy, starts[0])  # what Pyro's jit_compile=True does
        draws = []
        for start in starts:
            kernel = pyro.infer.NUTS(
                potential_fn=lambda z: traced(z["w"]), full_mass=dense, max_tree_depth=depth
            )
            mcmc = pyro.infer.MCMC(
                kernel, problem.draws, problem.warmup, {"w": start}, disable_progbar=True
            )
            mcmc.run()
            draws.append(mcmc.get_samples()["w"].numpy())
        return np.stack(draws)

    return sample


def numpyro_nuts(
    problem: Problem, chains: int, dense: bool, depth: int = 10, method: str = "sequential"
) -> Sampler:
    """The whole run is one XLA program, compiled at the first call."""
    x, y = jnp.asarray(problem.x), jnp.asarray(problem.y)

    def energy(flat: Any) -> Any:
        output = problem.forward(flat, x, jnp.tanh)
        if problem.likelihood == "gaussian":
            loss = jnp.square(output[:, 0] - y).sum() / (2 * NOISE**2)
        elif problem.likelihood == "bernoulli":
            loss = (jax.nn.softplus(output[:, 0]) - y * output[:, 0]).sum()
        else:
            loss = -(jax.nn.log_softmax(output) * jax.nn.one_hot(y, output.shape[1])).sum()
        return loss + jnp.abs(flat).sum() / problem.scale

    def one_chain(key_and_start: Any) -> Any:
        kernel = numpyro.infer.NUTS(potential_fn=energy, dense_mass=dense, max_tree_depth=depth)
        mcmc = numpyro.infer.MCMC(
            kernel, num_warmup=problem.warmup, num_samples=problem.draws, progress_bar=False
        )
        mcmc.run(key_and_start[0], init_params=key_and_start[1])
        return mcmc.get_samples()

    vectorized = method == "vectorized"
    run = jax.jit(jax.vmap(one_chain) if vectorized else lambda each: jax.lax.map(one_chain, each))

    def sample(seed: int) -> Array:
        keys = jax.random.split(jax.random.key(seed), chains)
        return np.asarray(run((keys, _starts(problem, chains, seed))))

    return sample
