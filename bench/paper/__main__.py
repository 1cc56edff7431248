"""Run one table of the ns-HMC paper, or the comparison of IHL-Adam's orders.

Finished runs are stored and never repeated: after an interruption, give the same command again.
A change to the code is not noticed: delete the results folder to run afresh.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path

from bench.paper.curves import draw_curves
from bench.paper.data import Splits
from bench.paper.fused import FUSED_HELP
from bench.paper.methods import METHODS, trainer
from bench.paper.networks import NETWORKS
from bench.paper.published import published
from bench.paper.report import Summary, markdown, measure
from bench.paper.runs import Result, Run, result_of
from bench.paper.tables import TABLES, Budget, Comparison, rows_of


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    table = TABLES[options.table]
    folder = options.data or table.default_folder
    if folder is None:
        parser.error(f"{options.table} needs --data, a folder with one folder of images per class")
    comparisons = _comparisons(options)
    try:
        for comparison in comparisons:
            for row in comparison.rows:
                trainer(row.method)  # a missing package should stop the first run, not the tenth
        splits = table.read(folder, options.image_size)
    except ModuleNotFoundError as error:
        parser.error(f"{error}: install softleap's `bench` extra")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for comparison in comparisons:
        _compare(options, comparison, comparison.budget.select(splits))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.paper", description=__doc__)
    add = parser.add_argument
    add("table", choices=TABLES, help="; ".join(f"{k}: {v.title}" for k, v in TABLES.items()))
    add("--data", type=Path, help="the data set's folder (Fashion-MNIST: Debian's by default)")
    add("--image-size", type=_count, default=32, help="the side that folders' images are given")
    add("--network", choices=NETWORKS, help="run this network only")
    add("--methods", nargs="+", choices=METHODS, metavar="METHOD", help=", ".join(METHODS))
    add("--results", type=Path, default=Path(__file__).parent / "results", help="output folder")
    add("--fused", action="store_true", help=FUSED_HELP)
    budget = parser.add_argument_group("budget", "the same for every method; defaults go by table")
    for field in fields(Budget):
        budget.add_argument(f"--{field.name.replace('_', '-')}", type=_count, metavar="N")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text}")
    return int(text)


def _comparisons(options: argparse.Namespace) -> list[Comparison]:
    """The table's comparisons, changed as the command line asks."""
    chosen = TABLES[options.table].comparisons
    if options.network:
        listed = [comparison for comparison in chosen if comparison.network == options.network]
        chosen = listed or [replace(chosen[0], network=options.network)]
    if options.methods:
        chosen = [replace(comparison, rows=rows_of(*options.methods)) for comparison in chosen]
    given = {f.name: count for f in fields(Budget) if (count := getattr(options, f.name))}
    return [replace(each, budget=replace(each.budget, **given)) for each in chosen]


def _compare(options: argparse.Namespace, comparison: Comparison, splits: Splits) -> None:
    table, folder = options.table, options.results
    network, budget = comparison.network, comparison.budget
    results: dict[str, list[Result]] = {row.label: [] for row in comparison.rows}
    for seed in range(budget.seeds):
        for row in comparison.rows:
            print(f"{table}, {network}, seed {seed}: {row.label}", file=sys.stderr, flush=True)
            length = budget.epochs, budget.batch_size
            run = Run(network, row.method, seed, *length, row.settings, options.fused)
            results[row.label].append(result_of(run, splits, folder / "runs"))
    adam: Sequence[Result | None] = results.get("adam", [None] * budget.seeds)
    summaries: list[Summary] = [
        {
            "label": label,
            "paper": published(table, network, label),
            "runs": [measure(r, splits.test.labels, adam[r.run.seed]) for r in runs],
        }
        for label, runs in results.items()
    ]
    train, held_out, test = (len(split.labels) for split in splits)
    budget = replace(budget, train_images=train, test_images=test, curve_images=held_out)
    title = f"{TABLES[table].title}, {network}"
    path = folder / f"{table}-{network}.json"
    path.write_text(json.dumps({"budget": asdict(budget), "rows": summaries}, indent=1))
    draw_curves(summaries, title, budget.epochs, path.with_suffix(".png"))
    print(f"\n## {title}\n\n{budget}\n\n{markdown(summaries)}\n", flush=True)


if __name__ == "__main__":
    main()
