"""One method on one task with one seed. Its outputs are kept in a file, so it is never repeated."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bench.quality import rivals
from bench.quality.cache import RESULTS, kept
from bench.quality.rivals import Predictor
from bench.quality.tasks import Split, Task

MEMBERS = 5
_IVON_SETTINGS = ((0.1, 0.1), (0.5, 0.5), (0.03, 0.01))  # lr, and the first Hessian


class Outputs(NamedTuple):
    """Each is (members, rows, columns). The seconds are the training's, in process time."""

    held_out: Tensor
    test: Tensor
    strange: Tensor
    seconds: float


def _run(task: Task, seed: int, name: str, train: Callable[[Split], Predictor]) -> Outputs:
    def make() -> tuple[object, ...]:
        split = task.split(seed)
        start = time.process_time()
        predict = train(split)
        seconds = time.process_time() - start
        print(f"{task.name}, {name}, seed {seed}: {seconds:.1f} s", flush=True)
        return *map(predict, (split.held_out[0], split.test[0], split.strange)), seconds

    return Outputs(*kept(RESULTS / task.name / f"{name}-{seed}.pt", make))


def adamw(
    task: Task, seed: int, lr: float, score: str | None = None, member: int = 0, parts: int = 1
) -> Outputs:
    """``parts`` networks share the steps of one."""
    name = f"{score or 'dense'}-{lr:g}-{member}of{parts}"

    def train(split: Split) -> Predictor:
        model = task.model(seed + 100 * member)
        predict = rivals.adamw(model, task, split, lr, task.steps // parts, score)
        if (score, member, parts) == (None, 0, 1):
            kept(RESULTS / task.name / f"{name}-{seed}.weights", model.state_dict)
        return predict

    return _run(task, seed, name, train)


def ensemble(task: Task, seed: int, lr: float, parts: int) -> Outputs:
    *outputs, seconds = zip(
        *(adamw(task, seed, lr, None, member, parts) for member in range(MEMBERS)), strict=True
    )
    return Outputs(*map(torch.cat, outputs), sum(seconds))


def laplace(task: Task, seed: int, lr: float) -> Outputs:
    trained = adamw(task, seed, lr)

    def train(split: Split) -> Predictor:
        model = task.model(seed)
        model.load_state_dict(torch.load(RESULTS / task.name / f"dense-{lr:g}-0of1-{seed}.weights"))
        return rivals.laplace(model, task, split)

    run = _run(task, seed, f"laplace-{lr:g}", train)
    return run._replace(seconds=run.seconds + trained.seconds)


def ivon(task: Task, seed: int, lr: float, hessian: float) -> Outputs:
    name = f"ivon-{lr:g}-{hessian:g}"
    return _run(task, seed, name, lambda s: rivals.ivon(task.model(seed), task, s, lr, hessian))


def rivals_of(task: Task, held_out_nll: Callable[[Outputs], float]) -> dict[str, Callable]:
    """Each rival, as a function of the seed. Its settings are the best on seed 0's held-out rows,
    and the search is not charged to it."""

    def best(method: Callable[..., Outputs], choices: list[tuple]) -> tuple:
        return min(choices, key=lambda choice: held_out_nll(method(task, 0, *choice)))

    def tuned(method: Callable[..., Outputs], choices: list[tuple]) -> Callable[[int], Outputs]:
        return lambda seed: method(task, seed, *best(method, choices))

    rates = [(task.lr,), (0.3 * task.lr,)]
    found = {
        "AdamW": tuned(adamw, rates),
        "Laplace": lambda seed: laplace(task, seed, *best(adamw, rates)),
    }
    if task.tries_ivon:
        found["IVON"] = tuned(ivon, list(_IVON_SETTINGS))
    if task.prunes:
        for label, score in (("magnitude", "magnitude"), ("LAMP", "lamp")):
            found[label] = tuned(adamw, [(*rate, score) for rate in rates])
    if not task.fine_tunes:
        found["short ensemble"] = tuned(ensemble, [(*rate, MEMBERS) for rate in rates])
        found["ensemble"] = lambda seed: ensemble(task, seed, *best(adamw, rates), 1)
    return found
