"""Effective samples per second against Pyro's and NumPyro's NUTS: ``python -m bench.ess``.

Every sampler gets one core and the same posterior. Its processor time counts everything after the
imports: compilation, warm start and warm-up. Names of problems as arguments run only those.
"""

from __future__ import annotations

import os
import sys
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from arviz_stats.base import array_stats

from bench import ess_samplers
from bench.ess_problems import Array, Problem, problems
from bench.ess_samplers import Sampler


@dataclass(frozen=True)
class Result:
    seconds: float
    values: Array  # (chains, draws, quantities)

    def ess(self, method: str = "bulk") -> Array:
        """Summed over the chains, so that runs with different numbers of them compare."""
        each = [array_stats.ess(c[None], 0, 1, method=method) for c in self.values]
        return np.sum(each, axis=0)

    def distance(self, other: Result) -> float:
        """The means' root mean square difference in standard errors: near 1 if they agree."""
        variance = sum(r.values.var((0, 1)) / r.ess("mean") for r in (self, other))
        difference = self.values.mean((0, 1)) - other.values.mean((0, 1))
        return float(np.sqrt(np.mean(difference**2 / variance)))


def measure(problem: Problem, sampler: Sampler, seed: int) -> Result:
    start = time.process_time()
    draws = sampler(seed)
    seconds = time.process_time() - start
    return Result(seconds, problem.quantities(draws).astype(np.float64))


def contenders(problem: Problem) -> dict[str, Sampler]:
    """The peers run with each setting that came out best on some measure."""
    pyro, numpyro = (
        partial(f, problem) for f in (ess_samplers.pyro_nuts, ess_samplers.numpyro_nuts)
    )
    found = {"softleap": ess_samplers.softleap_fit(problem)}
    if problem.held_out is not None:  # too many weights for a dense mass
        found["Pyro, depth 8"] = pyro(chains=1, dense=False, depth=8)
        for depth in (7, 10):
            found[f"NumPyro, depth {depth}"] = numpyro(chains=1, dense=False, depth=depth)
        return found
    for mass, method in (("diagonal", "sequential"), ("dense", "vectorized")):
        if mass == "diagonal" or problem.name == "lasso":  # elsewhere dense is slower for Pyro
            found[f"Pyro, {mass}"] = pyro(chains=1, dense=mass == "dense")
        compiled = numpyro(chains=4, dense=mass == "dense", method=method)
        found[f"NumPyro, {mass}"] = found[f"NumPyro, {mass}, second call"] = compiled
    return found


def report(problem: Problem) -> None:
    ours = None
    for seed, (name, sampler) in enumerate(contenders(problem).items()):
        result = measure(problem, sampler, seed)
        ours = ours or result
        ess = result.ess()
        least, median = (pick(ess) / result.seconds for pick in (np.min, np.median))
        ratios = [pick(ours.ess()) / ours.seconds for pick in (np.min, np.median)]
        chains = len(result.values)
        rhat = f"{array_stats.rhat(result.values, 0, 1).max():.3f}" if chains > 1 else "-"
        print(
            f"| {problem.name} | {name} | {chains} | {result.seconds:.1f} | {least:.1f} "
            f"| {median:.1f} | {ratios[0] / least:.2f}, {ratios[1] / median:.2f} | {rhat} "
            f"| {result.distance(ours):.1f} |",
            flush=True,
        )


def main(names: list[str]) -> None:
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    every = problems()
    # A short run of each library first, for the modules that it imports on first use.
    for sampler in list(contenders(replace(every[0], draws=10, warmup=10)).values())[:3]:
        sampler(0)
    print(
        "| Posterior | Sampler | Chains | Seconds | Least ESS/s | Median ESS/s "
        "| softleap's ratios | R-hat | Distance |\n" + "|---" * 9 + "|"
    )
    for problem in every:
        if not names or problem.name in names:
            report(problem)


if __name__ == "__main__":
    main(sys.argv[1:])
