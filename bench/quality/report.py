"""Tables of the runs, and the goals beside what was measured."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bench.quality import ours, runs, scores
from bench.quality.scores import Pool
from bench.quality.tasks import Task

PRUNERS = ("magnitude", "LAMP")
EQUAL_TIME = ("AdamW", "short ensemble", "IVON", "Laplace")


@dataclass
class Result:
    """Of one method on one task, by seed."""

    nlls: list[Tensor] = field(default_factory=list)  # of each test row
    scores: list[dict[str, float]] = field(default_factory=list)

    def add(self, test: Pool, strange: Pool, targets: Tensor, seconds: float) -> None:
        self.nlls.append(test.nlls(targets))
        self.scores.append(scores.scores(test, strange, targets) | {"seconds": seconds})

    def mean(self, name: str) -> float:
        return statistics.mean(each.get(name, math.nan) for each in self.scores)


Results = dict[Task, dict[str, Result]]


def measure(task: Task, seeds: int, costly_seeds: int) -> dict[str, Result]:
    """Runs whatever has no file yet. Fine-tuning and the full ensembles are the costly runs."""
    found: dict[str, Result] = defaultdict(Result)
    first = task.split(0).held_out[1]
    rivals = runs.rivals_of(task, lambda run: scores.held_out_nll(run.held_out, first))
    for seed in range(costly_seeds if task.fine_tunes else seeds):
        split = task.split(seed)
        for name, rival in rivals.items():
            if name == "ensemble" and seed >= costly_seeds:
                continue
            run = rival(seed)
            pools = (scores.calibrated(o, run.held_out, split.held_out[1]) for o in run[1:3])
            found[name].add(*pools, split.test[1], run.seconds)
        variants = ["dense", *["sparse"] * task.prunes]
        for variant in variants + ["four chains"] * (seed < costly_seeds and not task.fine_tunes):
            fit = ours.run(task, seed, variant)
            found[variant].add(fit.test, fit.strange, split.test[1], fit.seconds)
            if variant == "sparse" and fit.single:
                found["sparse_model()"].add(fit.single, fit.single, split.test[1], fit.seconds)
            for warning in fit.warnings:
                print(f"{task.name}, {variant}, seed {seed} warned: {warning}")
    return dict(found)


def log_ratio(task: Task, own: Result, other: Result) -> tuple[float, float]:
    """Of two NLLs, and its standard error: the larger of the test rows' and the seeds'. A
    regression's NLL may be negative, so its ratio is that of exp(NLL): of the errors' widths."""
    pairs = list(zip(own.nlls, other.nlls, strict=False))
    a, b = (torch.cat(side) for side in zip(*pairs, strict=True))
    by_seed = torch.stack([(x - y).mean() for x, y in pairs])
    error = max(float(d.std()) / math.sqrt(len(d)) for d in (a - b, by_seed) if len(d) > 1)
    if task.is_regression:
        return float((a - b).mean()), error
    return math.log(a.mean() / b.mean()), error / float(b.mean())


def _best(found: dict[str, Result], names: Iterable[str]) -> Result:
    return min((found[name] for name in names if name in found), key=lambda r: r.mean("nll"))


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _name(task: Task) -> str:
    return f"**{task.name}**" if task.set_aside else task.name


def _nll_table(
    results: Results, columns: tuple[str, ...], own: str, rivals: tuple[str, ...]
) -> str:
    rows = []
    for task, found in results.items():
        if own in found:
            cells = [f"{found[c].mean('nll'):.3f}" if c in found else "" for c in columns]
            ratio, error = log_ratio(task, found[own], _best(found, rivals))
            rows.append([_name(task), *cells, f"{math.exp(ratio):.2f} ± {error:.2f}"])
    return _table(["Task", *columns, f"{own} over the best rival"], rows)


def _calibration_table(results: Results) -> str:
    def cells(task: Task, result: Result | None) -> str:
        if result is None:
            return ""
        if task.is_regression:
            return f"covers {result.mean('coverage'):.1%}"
        ece, noise = result.mean("ece"), result.mean("ece noise")
        return f"{result.mean('accuracy'):.1%}, {ece:.3f} ({noise:.3f})"

    columns = ("AdamW", "dense", "sparse")
    rows = (
        [_name(task), *(cells(task, found.get(column)) for column in columns)]
        for task, found in results.items()
    )
    return _table(["Task", *columns], rows)


def _means(results: Results) -> Iterator[tuple[str, float]]:
    def ratio(own: str, rivals: tuple[str, ...]) -> float:
        logs = [
            log_ratio(task, found[own], _best(found, rivals))[0]
            for task, found in results.items()
            if own in found and found.keys() & rivals
        ]
        return math.exp(statistics.mean(logs or [math.nan]))

    for own in ("sparse", "sparse_model()"):
        yield f"NLL, {own} over each task's better pruner", ratio(own, PRUNERS)
    yield "NLL, dense over each task's best rival", ratio("dense", EQUAL_TIME)
    for rival in (*EQUAL_TIME, "ensemble"):
        yield f"NLL, dense over {rival}", ratio("dense", (rival,))
    yield "NLL, four chains over ensemble", ratio("four chains", ("ensemble",))
    classifiers = [found for task, found in results.items() if not task.is_regression]
    for name in ("dense", *EQUAL_TIME):
        aurocs = [found.get(name, found["AdamW"]).mean("auroc") for found in classifiers]
        yield f"AUROC, {name}", statistics.mean(aurocs or [math.nan])
    for name in ("dense", "sparse", *EQUAL_TIME[1:], "LAMP"):
        pairs = [(found[name], found["AdamW"]) for found in results.values() if name in found]
        ratios = [own.mean("seconds") / adam.mean("seconds") for own, adam in pairs]
        yield f"CPU time, {name} over AdamW", statistics.geometric_mean(ratios or [math.nan])


def _means_table(results: Results) -> str:
    groups = [{t: f for t, f in results.items() if t.set_aside == aside} for aside in (False, True)]
    columns = [dict(_means(group)) for group in (*groups, results)]
    rows = ([name, *(f"{column[name]:.3f}" for column in columns)] for name in columns[0])
    return _table(["Mean", "Tuned on", "Set aside", "All"], rows)


def tables(results: Results) -> str:
    """Tasks that are set aside are in bold. Calibration is accuracy, ECE (the test's noise)."""
    parts = (
        _means_table(results),
        _nll_table(results, (*PRUNERS, "sparse", "sparse_model()"), "sparse", PRUNERS),
        _nll_table(results, (*EQUAL_TIME, "dense"), "dense", EQUAL_TIME),
        _nll_table(results, ("ensemble", "four chains"), "four chains", ("ensemble",)),
        _calibration_table(results),
    )
    return "\n\n".join(parts)
