"""``python -m bench.quality``: run what is missing, then report. Stop and restart at will."""

import argparse
from collections.abc import Sequence

import torch

from bench.quality import report
from bench.quality.tasks import TASKS


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    usual = [name for name, task in TASKS.items() if not task.set_aside]
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=usual)
    parser.add_argument("--all", action="store_true", help="with the tasks that are set aside")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--costly-seeds", type=int, default=3, help="for ensembles and fine-tuning")
    options = parser.parse_args(arguments)

    tasks = [TASKS[name] for name in (TASKS if options.all else options.tasks)]
    results = {task: report.measure(task, options.seeds, options.costly_seeds) for task in tasks}
    print(f"\n{report.tables(results)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or the moments of pruned weights would slow AdamW down
    main()
