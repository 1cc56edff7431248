"""``python -m softleap demo`` and ``python -m softleap info``."""

from __future__ import annotations

import argparse
import importlib


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m softleap")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train, sample and sparsify networks on the digits data")
    commands.add_parser("info", help="print the version, instruction set, threads and back ends")
    importlib.import_module(f"softleap.{parser.parse_args().command}").main()


if __name__ == "__main__":
    main()
