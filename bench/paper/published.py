"""The figures that Fakhfakh, Chaari and others (2022) report in their Tables 5 to 10."""

import csv
from pathlib import Path

_KEYS = ("table", "network", "label")


def published(table: str, network: str, label: str) -> dict[str, float]:
    """The paper's figures for one of our rows: none if it has no such row."""
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if tuple(row.pop(key) for key in _KEYS) == (table, network, label):
                return {name: float(value) for name, value in row.items() if value}
    return {}
