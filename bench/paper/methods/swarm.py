"""The whale, dragonfly and salp-swarm trainers, on MEALPY, with the paper's Table 3 settings."""

import math
from typing import Any

import numpy as np
import torch
from mealpy import DO, SSO, FloatVar, Optimizer, Problem

from bench.paper.job import Job, Trained
from bench.paper.methods.objective import Objective

BOUND = 2.0
SPIRAL = 3.0


def whale(job: Job) -> Trained:
    return _search(job, SpiralWhales, agents=30)


def dragonfly(job: Job) -> Trained:
    # MEALPY scores each dragonfly's step as well as its position.
    return _search(job, DO.OriginalDO, agents=15, evaluations_per_agent=2)


def salp_swarm(job: Job) -> Trained:
    return _search(job, SSO.OriginalSSO, agents=30)


class SpiralWhales(Optimizer):
    """The whale algorithm with Table 3's spiral parameter, which MEALPY's whales fix at 1."""

    def __init__(self, epoch: int, pop_size: int) -> None:
        super().__init__()
        self.epoch, self.pop_size, self.sort_flag = epoch, pop_size, False

    def evolve(self, epoch: int) -> None:
        reach = 2 * (1 - epoch / self.epoch)
        random, best = self.generator, self.g_best.solution
        for index, agent in enumerate(self.pop):
            if random.random() < 0.5:
                stride = random.uniform(-reach, reach)
                other = self.pop[random.integers(self.pop_size)].solution
                leader = best if abs(stride) < 1 else other
                moved = leader - stride * np.abs(random.uniform(0, 2) * leader - agent.solution)
            else:
                turn = random.uniform(-1, 1)
                radius = math.exp(SPIRAL * turn) * math.cos(2 * math.pi * turn)
                moved = best + radius * np.abs(best - agent.solution)
            self.pop[index] = self.generate_agent(self.correct_solution(moved))


class _WeightSearch(Problem):
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        limits = np.full(len(objective.weights()), BOUND)
        super().__init__(FloatVar(-limits, limits), minmax="min", log_to=None)

    def obj_func(self, x: np.ndarray) -> float:
        return self.objective(torch.from_numpy(x))

    def correct_solution(self, x: np.ndarray) -> np.ndarray:
        return x.clip(-BOUND, BOUND)  # MEALPY's own goes through a Python list of every weight


def _search(
    job: Job, algorithm: type[Optimizer], agents: int, evaluations_per_agent: int = 1
) -> Trained:
    objective = Objective(job)
    # Scoring the first, random generation takes its share of the budget too.
    generations = max(1, round(objective.evaluations / (agents * evaluations_per_agent)) - 1)

    class Monitored(algorithm):  # type: ignore[valid-type, misc]
        def track_optimize_step(self, pop: Any, epoch: int, runtime: float) -> None:
            """Our curve, in place of MEALPY's history, which keeps four agents a generation."""
            for name in ("global_best", "current_best", "global_worst", "current_worst"):
                del getattr(self.history, f"list_{name}")[:-1]
            objective.record(torch.from_numpy(self.g_best.solution), epoch / generations)

        def track_optimize_process(self) -> None:
            """There is no history to summarise."""

    swarm = Monitored(epoch=generations, pop_size=agents)
    best = swarm.solve(_WeightSearch(objective), seed=job.seed)
    return objective.finish(torch.from_numpy(best.solution), generations=generations)
