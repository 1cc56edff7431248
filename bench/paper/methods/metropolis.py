"""Independent and random-walk Metropolis-Hastings on the paper's posterior."""

import math
from collections.abc import Callable, Iterator

import torch

from bench.paper.job import Job, Trained
from bench.paper.methods.objective import PRIOR_SCALE, Objective

Chain = Iterator[tuple[torch.Tensor, bool]]  # each draw, and whether it was just accepted


def independent(job: Job, sigma: float = 3.0) -> Trained:
    return _sample(job, sigma, random_walk=False)


def random_walk(job: Job, sigma: float = 5.0) -> Trained:
    return _sample(job, sigma, random_walk=True)


def metropolis_chain(
    energy: Callable[[torch.Tensor], float], start: torch.Tensor, sigma: float, random_walk: bool
) -> Chain:
    """Draws from exp(-energy), by normal proposals centred on the last draw or else on zero."""

    def weighed_energy(weights: torch.Tensor) -> float:
        if random_walk:
            return energy(weights)
        return energy(weights) - float(weights.double().square().sum()) / (2 * sigma**2)

    draw, level = start, weighed_energy(start)
    while True:
        proposal = sigma * torch.randn_like(draw) + (draw if random_walk else 0)
        proposed_level = weighed_energy(proposal)
        accepted = float(torch.rand(())) < math.exp(min(level - proposed_level, 0.0))
        if accepted:
            draw, level = proposal, proposed_level
        yield draw, accepted


def mmse_estimate(objective: Objective, chain: Chain, length: int) -> Trained:
    """The paper's estimator: the mean of the draws after burn-in, here the chain's first half."""
    burn_in = length // 2
    total = torch.zeros_like(objective.weights(), dtype=torch.float64)
    acceptances = 0
    for index, (draw, accepted) in zip(range(length), chain, strict=False):
        if index >= burn_in:
            total += draw
            acceptances += accepted
        objective.record(draw, (index + 1) / length)
    kept = length - burn_in
    return objective.finish(total / kept, acceptance=acceptances / kept, transitions=length)


def _sample(job: Job, sigma: float, random_walk: bool) -> Trained:
    objective = Objective(job)

    def energy(weights: torch.Tensor) -> float:
        return objective(weights) + float(weights.double().abs().sum()) / PRIOR_SCALE

    chain = metropolis_chain(energy, objective.weights(), sigma, random_walk)
    return mmse_estimate(objective, chain, objective.evaluations)
