"""Each library at its best: a function from a seed to draws (chains, draws, weights).

The peers get a hand-written energy of one flat vector, free of their modelling languages' overhead,
and are compiled before that function is returned.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
import nutpie
import pyarrow
import pymc
import pytensor.tensor as pt
import torch
from nutpie.compiled_pyfunc import from_pyfunc
from torch import nn

import softleap as sl
from bench.ess_problems import Array, Problem

Sampler = Callable[[int], Array]
WARMUP = 300  # the peers'; softleap chooses its own


def softleap_fit(problem: Problem) -> Sampler:
    activation = nn.Tanh if problem.activation == "tanh" else nn.ReLU
    is_sparse = problem.inclusion < 1
    prior = (
        sl.SpikeSlab(problem.scale, problem.inclusion) if is_sparse else sl.Laplace(problem.scale)
    )

    def sample(seed: int) -> Array:
        torch.manual_seed(seed)
        layers = [m for a, b in pairwise(problem.widths) for m in (activation(), nn.Linear(a, b))]
        model = nn.Sequential(*layers[1:])
        posterior = sl.fit(
            model,
            (problem.x, problem.y),
            problem.likelihood,
            noise=problem.noise,
            prior=prior,
            chains=problem.chains,
            draws=problem.draws,
            seed=seed,
            progress=False,
        )
        draws = [posterior.draws[name].flatten(2) for name, _ in model.named_parameters()]
        return torch.cat(draws, 2).numpy()

    return sample


def _jax_energy(problem: Problem) -> Callable[[Any], Any]:
    x, y = jnp.asarray(problem.x), jnp.asarray(problem.y)

    def energy(flat: Any) -> Any:
        output = problem.forward(flat, x, getattr(jax.nn, problem.activation))
        if problem.likelihood == "gaussian":
            loss = jnp.square(output[:, 0] - y).sum() / (2 * problem.noise**2)
        elif problem.likelihood == "bernoulli":
            loss = (jax.nn.softplus(output[:, 0]) - y * output[:, 0]).sum()
        else:
            loss = -(jax.nn.log_softmax(output) * jax.nn.one_hot(y, output.shape[1])).sum()
        return loss + jnp.abs(flat).sum() / problem.scale

    return energy


def numpyro_nuts(problem: Problem, dense: bool, vectorized: bool, depth: int = 10) -> Sampler:
    """The whole run is one XLA program."""
    energy = _jax_energy(problem)

    def one_chain(key_and_start: Any) -> Any:
        kernel = numpyro.infer.NUTS(potential_fn=energy, dense_mass=dense, max_tree_depth=depth)
        mcmc = numpyro.infer.MCMC(
            kernel, num_warmup=WARMUP, num_samples=problem.draws, progress_bar=False
        )
        mcmc.run(key_and_start[0], init_params=key_and_start[1])
        return mcmc.get_samples()

    def arguments(seed: int) -> tuple[Any, Array]:
        starts = np.random.default_rng(seed).normal(0, 0.1, (problem.chains, problem.size))
        return jax.random.split(jax.random.key(seed), problem.chains), starts.astype(np.float32)

    run = jax.jit(jax.vmap(one_chain) if vectorized else lambda each: jax.lax.map(one_chain, each))
    compiled = run.lower(arguments(0)).compile()
    return lambda seed: np.asarray(compiled(arguments(seed)))


def _compiled_by_numba(problem: Problem) -> Any:
    x, y = problem.x.astype(np.float64), problem.y.astype(np.float64)
    with pymc.Model() as model:
        flat = pymc.Flat("flat", shape=problem.size)
        output = pt.dot(x, flat[:-1]) + flat[-1]
        if problem.likelihood == "gaussian":
            loss = pt.square(output - y).sum() / (2 * problem.noise**2)
        else:
            loss = (pt.softplus(output) - y * output).sum()
        pymc.Potential("density", -loss - pt.abs(flat).sum() / problem.scale)
    return nutpie.compile_pymc_model(model)


def _compiled_by_jax(problem: Problem) -> Any:
    energy = jax.value_and_grad(_jax_energy(problem))
    both = jax.jit(lambda flat: -jnp.append(*energy(flat)))  # one transfer, not two
    both(np.zeros(problem.size, np.float32))

    def density(flat: Array) -> tuple[float, Array]:
        found = np.asarray(both(flat.astype(np.float32)), np.float64)
        return found[0], found[1:]

    return from_pyfunc(
        problem.size,
        lambda: density,
        lambda *_: lambda flat: {"flat": flat},
        [np.dtype(np.float64)],
        [(problem.size,)],
        ["flat"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).normal(0, 0.1, problem.size),
    )


def nutpie_nuts(problem: Problem) -> Callable[..., Sampler]:
    """A network's gradient comes from XLA in float32, and a single layer's from Numba."""
    model = (_compiled_by_jax if problem.is_network else _compiled_by_numba)(problem)

    def sampler(low_rank: bool, depth: int = 10) -> Sampler:
        def sample(seed: int) -> Array:
            trace = nutpie.sample(
                model,
                draws=problem.draws,
                tune=WARMUP,
                chains=problem.chains,
                cores=1,
                seed=seed,
                maxdepth=depth,
                low_rank_modified_mass_matrix=low_rank,
                save_warmup=False,
                progress_bar=False,
                return_raw_trace=True,
            )
            chains = [
                batch["flat"].flatten().to_numpy()
                for batch in map(pyarrow.record_batch, trace.get_arrow_trace()[0])
            ]
            return np.reshape(chains, (problem.chains, -1, problem.size))[:, -problem.draws :]

        return sample

    return sampler
