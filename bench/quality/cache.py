"""Results kept in files, so that the benchmark can be stopped and started again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"


def kept(path: Path, make: Callable[[], object]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), partial := path.with_suffix(".partial"))
        partial.replace(path)
    return torch.load(path)
