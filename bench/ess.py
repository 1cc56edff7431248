"""Effective samples per second beside compiled peers: ``python -m bench.ess [--uci FOLDER]``.

Every sampler gets one core, the same posterior, and as many chains and draws. Processor time counts
warm-up, and for softleap a whole call of ``fit``. It does not count imports or compilation.
"""

from __future__ import annotations

import argparse
import os
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from arviz_stats.base import array_stats

from bench import ess_gibbs, ess_samplers
from bench.ess_problems import Array, Problem, problems
from bench.ess_samplers import Sampler

SEEDS = 1, 2, 3
_DEPTHS = {"digits": 7, "boston": 8}  # of NUTS's trees, which a network always fills


@dataclass(frozen=True)
class Result:
    seconds: float
    values: Array  # (chains, draws, quantities)

    def ess(self, method: str = "bulk") -> Array:
        options = {"prob": (0.05, 0.95)} if method == "tail" else {}
        return array_stats.ess(self.values, 0, 1, method=method, **options)

    def distance(self, other: Result) -> float:
        """The means' root mean square difference in standard errors: near 1 if they agree."""
        variance = sum(r.values.var((0, 1)) / r.ess("mean") for r in (self, other))
        difference = self.values.mean((0, 1)) - other.values.mean((0, 1))
        return float(np.sqrt(np.mean(difference**2 / variance)))


def measure(problem: Problem, sampler: Sampler, seed: int, kept: Path | None) -> Result:
    if kept and kept.exists():
        with np.load(kept) as found:
            return Result(float(found["seconds"]), found["values"])
    start = time.process_time()
    draws = sampler(seed)
    seconds = time.process_time() - start
    result = Result(seconds, problem.quantities(draws).astype(np.float64))
    if kept:
        np.savez(kept, **vars(result))
    return result


def peers(problem: Problem) -> dict[str, Sampler]:
    if problem.inclusion < 1:
        return {"Gibbs, Numba": ess_gibbs.gibbs(problem)}
    nutpie, numpyro = ess_samplers.nutpie_nuts(problem), ess_samplers.numpyro_nuts
    if problem.is_network:  # too many weights for a dense mass
        return {
            "nutpie": nutpie(low_rank=False, depth=_DEPTHS[problem.name]),
            "NumPyro": numpyro(problem, dense=False, vectorized=False, depth=_DEPTHS[problem.name]),
        }
    return {
        "nutpie, diagonal": nutpie(low_rank=False),
        "nutpie, low rank": nutpie(low_rank=True),
        "NumPyro, diagonal": numpyro(problem, dense=False, vectorized=False),
        "NumPyro, dense": numpyro(problem, dense=True, vectorized=False),
        "NumPyro, dense, vectorized": numpyro(problem, dense=True, vectorized=True),
    }


def report(problem: Problem, folder: Path | None) -> None:
    samplers = {"softleap": ess_samplers.softleap_fit(problem), **peers(problem)}
    runs = [
        {
            name: measure(
                problem, sampler, seed, folder and folder / f"{problem.name} {name} {seed}.npz"
            )
            for name, sampler in samplers.items()
        }
        for seed in SEEDS
    ]

    def rates(name: str, method: str) -> Array:
        return np.array([run[name].ess(method).min() / run[name].seconds for run in runs])

    for name in samplers:
        bulk, tail = rates(name, "bulk"), rates(name, "tail")
        ratios = (
            rates("softleap", "bulk").mean() / bulk.mean(),
            rates("softleap", "tail").mean() / tail.mean(),
        )
        rhat = max(array_stats.rhat(run[name].values, 0, 1).max() for run in runs)
        print(
            f"| {problem.name} | {name} | {np.mean([run[name].seconds for run in runs]):.2f} "
            f"| {bulk.mean():,.1f} ({bulk.min():,.0f} to {bulk.max():,.0f}) | {tail.mean():,.1f} "
            f"| {ratios[0]:.1f}, {ratios[1]:.1f} | {rhat:.3f} "
            f"| {np.mean([run[name].distance(run['softleap']) for run in runs]):.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--uci", type=Path, help="the folder that bench.uci takes")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, so that it can resume")
    given = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    every = problems(given.uci)
    ess_samplers.softleap_fit(every[0])(0)  # for the modules that it imports on first use
    print(
        "| Posterior | Sampler | Seconds | Least bulk ESS/s | Least tail ESS/s "
        "| softleap's ratios | R-hat | Distance |\n" + "|---" * 8 + "|"
    )
    for problem in every:
        if not given.names or problem.name in given.names:
            report(problem, given.keep)


if __name__ == "__main__":
    main()
