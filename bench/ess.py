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
        """The root mean square difference of the means, in standard errors: near 1 if they agree."""
        variance = sum(r.values.var((0, 1)) / r.ess("mean") for r in (self, other))
        difference = self.values.mean((0, 1)) - other.values.mean((0, 1))
        return float(np.sqrt(np.mean(difference**2 / variance)))


def measure(problem: Problem, sampler: Sampler, seed: int) -> Result:
    start = time.process_time()
    draws = sampler(seed)
    seconds = time.process_time() - start
    return Result(seconds, problem.quantities(draws).astype(np.float64))


def contenders(problem: Problem) -> dict[str, Sampler]:
    """A dense mass is the peers' best on the regressions, and cannot be learned for the network."""
    ours = ess_samplers.softleap_fit(problem)
    if problem.held_out is not None:
        return {
            "softleap": ours,
            "Pyro": ess_samplers.pyro_nuts(problem, chains=1, dense=False, depth=7),
            "NumPyro": ess_samplers.numpyro_nuts(problem, chains=2, dense=False, depth=7),
        }
    compiled = ess_samplers.numpyro_nuts(problem, chains=4, dense=True)
    return {
        "softleap": ours,
        "Pyro": ess_samplers.pyro_nuts(problem, chains=1, dense=True),
        "NumPyro": compiled,
        "NumPyro, compiled already": compiled,
    }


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
    for sampler in contenders(replace(every[0], draws=10, warmup=10)).values():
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
