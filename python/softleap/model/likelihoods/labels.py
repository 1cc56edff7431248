"""From a user's labels, in any spelling, to class numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from softleap.data.columns import Column

IGNORED = -100  # as in torch's cross_entropy


def _as_array(labels: Column) -> NDArray[Any]:
    if not isinstance(labels, Tensor):
        return labels
    return labels.to("cpu", torch.float64 if labels.is_floating_point() else torch.int64).numpy()


def tally(labels: Column, weight: Tensor | None) -> Counter[Any]:
    """Each label's total weight."""
    values = _as_array(labels)
    kinds, places = np.unique(values.ravel(), return_inverse=True)
    each = None if weight is None else np.repeat(weight.numpy(), values[0].size)
    return Counter(dict(zip(kinds.tolist(), np.bincount(places, each).tolist(), strict=True)))


def name_classes(
    seen: Sequence[Any], count: int, known: Mapping[str, int] | None = None
) -> tuple[Any, ...] | None:
    """The label of each class, or None if labels are class numbers already. ``known`` is the
    model's own table of them, if it has one."""
    labels = sorted(label for label in seen if label != IGNORED)
    if not labels:
        raise ValueError(f"every label is {IGNORED}, which means to ignore it")
    if isinstance(labels[0], str):
        if known and sorted(known.values()) == list(range(count)) and set(labels) <= set(known):
            return tuple(sorted(known, key=known.__getitem__))
    else:
        if any(label % 1 for label in labels):
            raise ValueError('class labels must be whole numbers: for real values use "gaussian"')
        labels = [int(label) for label in labels]
        if labels[0] >= 0 and labels[-1] < count:
            return None
        if labels[0] >= 1 and labels[-1] == count:
            return tuple(range(1, count + 1))
    if len(labels) != count:
        shown = ", ".join(map(repr, labels[:8])) + ", ..." * (len(labels) > 8)
        raise ValueError(
            f"the model tells {count} classes apart, but the data has {len(labels)} labels "
            f"({shown}), and they are not numbers from 0 to {count - 1}"
        )
    return tuple(labels)


def class_numbers(given: Column, count: int, classes: Sequence[Any] | None) -> Tensor:
    if classes is None and isinstance(given, Tensor):
        if given.is_floating_point() and (given != given.round()).any():
            raise ValueError('class labels must be whole numbers: for real values use "gaussian"')
        numbers = given.long()
        low, high = map(int, numbers.aminmax())
        if low < 0:
            low = int(numbers.masked_fill(numbers == IGNORED, 0).min())
        if low < 0 or high >= count:
            raise ValueError(
                f"label {low if low < 0 else high} is out of range: the model tells {count} "
                f"classes apart, so labels run from 0 to {count - 1}"
            )
        return numbers
    values = _as_array(given)
    kinds, places = np.unique(values.ravel(), return_inverse=True)
    table = {IGNORED: IGNORED} | {label: number for number, label in enumerate(classes or ())}
    if unknown := [label for label in kinds.tolist() if label not in table]:
        known = list(classes or range(count))
        raise ValueError(f"label {unknown[0]!r} is not among the fit's classes, {known[:20]}")
    numbers = torch.tensor([table[label] for label in kinds.tolist()])
    return numbers[torch.from_numpy(places)].reshape(values.shape)
