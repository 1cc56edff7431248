"""``python -m bench.compress``: trains what is missing, times it, and prints a table."""

import argparse
import json
import os
import sys

import torch

from bench.compress import peers, report, speed, tradeoff
from bench.compress.trained import RESULTS

PARTS = {
    "goals": speed.goals,
    "goals-uncompiled": speed.uncompiled_goals,
    "others": speed.others,
    "floor": speed.floor,
    "draws": speed.draws,
    "tradeoff": tradeoff.contests,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.compress", description=__doc__)
    parser.add_argument("part", choices=list(PARTS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--avx2", action="store_true", help="use no AVX-512")
    options = parser.parse_args()
    if options.avx2 and not peers.AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | peers.AVX2)  # they are read on import

    torch.set_num_threads(options.threads)
    with torch.no_grad():
        results = [contest.result() for contest in PARTS[options.part]()]
    RESULTS.mkdir(exist_ok=True)
    name = f"{options.part}-{options.threads}{'-avx2' * options.avx2}"
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1))
    if options.part == "tradeoff":
        tradeoff.draw(results, RESULTS / f"{name}.png")
    print((tradeoff if options.part == "tradeoff" else report).table(results))


if __name__ == "__main__":
    main()
