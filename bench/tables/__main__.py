"""``python -m bench.tables [real] [friedman] [calibration] [time]``. Finished runs are kept."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from bench.tables import simulated
from bench.tables.data import TABLES, split
from bench.tables.methods import METHODS, Task

RESULTS = Path(__file__).with_name("results")
SPLITS, SEEDS = range(2), range(3)
DATA_SETS = {(): 60, (32,): 15}


def kept(name: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    path = RESULTS / f"{name}.json"
    if not path.exists():
        began = time.process_time()
        result = {**run(), "seconds": time.process_time() - began}
        path.write_text(json.dumps(result, default=float))
    return json.loads(path.read_text())


def real() -> None:
    def run(table: str, method: str, seed: int) -> dict[str, Any]:
        task = Task(*split(table, seed), TABLES[table].is_classification, seed)
        return dict(zip(("log likelihood", "kept"), METHODS[method](task), strict=True))

    runs = [(table, method, seed) for seed in SPLITS for table in TABLES for method in METHODS]
    rows = [kept("-".join(map(str, each)), partial(run, *each)) for each in runs]
    means = pd.DataFrame(rows, pd.MultiIndex.from_tuples(runs)).groupby(level=[0, 1]).mean()
    for name in means:
        print(name, means[name].unstack().round(3).to_string(), sep="\n")
    ranks = means["log likelihood"].unstack().rank(axis=1, ascending=False).mean()
    print(means.groupby(level=1).mean().assign(rank=ranks).round(3))


def friedman() -> None:
    runs = [(features, seed) for features in (15, 50, 200) for seed in SEEDS]
    rows = [kept(f"friedman-{f}-{s}", partial(simulated.friedman, f, s)) for f, s in runs]
    print(pd.DataFrame(rows, pd.MultiIndex.from_tuples(runs)).round(3))


def calibration() -> None:
    for hidden, count in DATA_SETS.items():
        runs = (partial(simulated.inclusions, hidden, seed) for seed in range(count))
        found = [kept(f"inclusion-{len(hidden)}-{seed}", run) for seed, run in enumerate(runs)]
        rows = pd.concat([pd.DataFrame(each)[["claimed", "true"]] for each in found])
        bins = rows.groupby(pd.cut(rows["claimed"], [-1, 0.1, 0.3, 0.5, 0.7, 0.9, 1]).to_numpy())
        print(f"hidden={hidden}", bins.mean().assign(count=bins.size()).round(2), sep="\n")


def timing() -> None:
    print("seconds:", [round(simulated.seconds_for_a_table(seed), 1) for seed in SEEDS])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    RESULTS.mkdir(exist_ok=True)
    parts = {"real": real, "friedman": friedman, "calibration": calibration, "time": timing}
    for part in sys.argv[1:] or parts:
        parts[part]()
