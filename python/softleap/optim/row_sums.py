"""A kernel's sums for each tensor, brought to the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from softleap.kernels import launch
from softleap.kernels.rules import Rule
from softleap.mcmc.hyperparameters import Array


def real_size(tensor: Tensor) -> int:
    """Kernels count a complex number as two real ones."""
    return tensor.numel() * (1 + tensor.is_complex())


def row_sums(
    rule: Rule, rows: Sequence[Sequence[Tensor | None]], settings: Array, backend: str
) -> Array:
    """``(rows, sums)`` for ``(rows, settings)``. It waits for each device that holds a row."""
    places = defaultdict(list)
    for place, row in enumerate(rows):
        assert row[0] is not None
        places[row[0].device].append(place)
    found = np.empty((len(rows), len(rule.sums)))
    for device, chosen in places.items():
        sums = torch.empty((len(chosen), len(rule.sums)), dtype=torch.float64, device=device)
        columns = [list(column) for column in zip(*(rows[i] for i in chosen), strict=True)]
        launch(rule, columns, settings[chosen], sums=sums, backend=backend)
        found[chosen] = sums.cpu().numpy()
    return found
