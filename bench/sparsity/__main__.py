"""``python -m bench.sparsity``: run what is missing, then report. Stop and restart at will."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.paper.fused import FUSED_HELP
from bench.sparsity import experiment, report
from bench.sparsity.runs import EPOCHS, RESULTS


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sparsity", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=list(EPOCHS), default=list(EPOCHS))
    parser.add_argument("--report-only", action="store_true", help="train nothing")
    parser.add_argument("--picture", type=Path, default=RESULTS / "sparsity.png")
    parser.add_argument("--fused", action="store_true", help=FUSED_HELP)
    options = parser.parse_args(arguments)

    for network in options.networks:
        for series, sparsity in () if options.report_only else experiment.points():
            for run in experiment.candidates(network, series, sparsity):
                run.result(options.fused)
            for run in experiment.runs(network, series, sparsity):
                run.result(options.fused)
        print(f"\n{network}\n\n{report.table(network)}")
    options.picture.parent.mkdir(exist_ok=True)
    report.draw(options.picture)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # or the moments of pruned weights would slow Adam down
    main()
