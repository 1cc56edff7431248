"""What a DataLoader's sampler says: which examples there are, and how much each counts."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as td

_PASSES = 8  # over a sampler that leaves some examples out of each
_MOST_REPEATS = 100  # of each example in one pass, beyond which a sampler is taken to be endless
_WORKER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "pin_memory")


def worker_options(loader: td.DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _WORKER_OPTIONS}


def has_own_loop(loader: td.DataLoader[Any]) -> bool:
    """Whether it is a subclass that may change each batch, and no mere wrapper of a loader."""
    return type(loader).__iter__ is not td.DataLoader.__iter__ and "batch_sampler" in vars(loader)


def altered(loader: td.DataLoader[Any], **changes: Any) -> td.DataLoader[Any]:
    """A copy of the same class. A loader refuses to have its samplers set."""
    twin = copy.copy(loader)
    vars(twin).update(changes, persistent_workers=False)
    return twin


@dataclass(frozen=True)
class _ByBatch(td.Dataset[Any]):
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[Any]) -> Any:
        return self.dataset[indices]


def with_batch_sampler(loader: td.DataLoader[Any]) -> td.DataLoader[Any]:
    """For ``batch_size=None``, where the sampler gives each batch's indices."""
    dataset, batches = _ByBatch(loader.dataset), loader.sampler
    return altered(loader, dataset=dataset, batch_sampler=batches)


@dataclass(frozen=True)
class Coverage:
    indices: Sequence[Any]  # in the data set's order
    batch_size: int
    weights: Tensor | None = None
    groups: list[Tensor] | None = None  # None if any examples may share a batch


def _mean_one(weights: Any) -> Tensor | None:
    values = torch.as_tensor(weights, dtype=torch.float64)
    return None if values.min() == values.max() else values / values.mean()


def _one_pass(loader: td.DataLoader[Any]) -> list[list[Any]]:
    batches: Any = loader.batch_sampler
    if type(batches) is td.BatchSampler:
        batches = td.BatchSampler(batches.sampler, batches.batch_size, drop_last=False)
    found: list[list[Any]] = []
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else math.inf
    room = _MOST_REPEATS * max(size, 1000)
    for batch in batches:
        found.append([i.item() if hasattr(i, "item") else i for i in batch])
        if (room := room - len(batch)) < 0:
            raise ValueError("the DataLoader's sampler never ends: pass loader.dataset")
    return found


def _observed(loader: td.DataLoader[Any], sampler: Any) -> Coverage:
    """Only running a sampler of another kind can tell what it does."""
    batches, again = _one_pass(loader), _one_pass(loader)
    counts, others = (Counter(i for batch in each for i in batch) for each in (batches, again))
    if not counts:
        raise ValueError("the data is empty")
    if counts != others:
        if max(counts.values()) > 1:
            raise ValueError(
                "the DataLoader's sampler draws with replacement, and does not say how often: "
                "pass loader.dataset with sample_weight=, or use a WeightedRandomSampler"
            )
        batches += again + [batch for _ in range(_PASSES) for batch in _one_pass(loader)]
    indices = sorted({i for batch in batches for i in batch})
    left = {index: place for place, index in enumerate(indices)}
    groups = [[left.pop(i) for i in batch if i in left] for batch in batches]
    # A DistributedSampler repeats a few examples only to make the ranks' shares equal.
    repeats = counts == others and not isinstance(sampler, td.DistributedSampler)
    return Coverage(
        indices,
        max(map(len, batches)),
        _mean_one([counts[index] for index in indices]) if repeats else None,
        [torch.tensor(group) for group in groups if group],
    )


def coverage(loader: td.DataLoader[Any]) -> Coverage:
    """Shuffling, a dropped last batch and an epoch's length are the loop's, not the data's."""
    batches: Any = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is td.BatchSampler else None
    if type(sampler) is td.RandomSampler:
        return Coverage(range(len(sampler.data_source)), batches.batch_size)
    if type(sampler) is td.WeightedRandomSampler:
        weights = sampler.weights
        only_shuffles = not sampler.replacement and len(sampler) == len(weights)
        counts = None if only_shuffles else _mean_one(weights)
        return Coverage(range(len(weights)), batches.batch_size, counts)
    if type(sampler) is td.SequentialSampler:
        size = len(sampler)
        groups = list(torch.arange(size).split(batches.batch_size))
        return Coverage(range(size), batches.batch_size, groups=groups)
    return _observed(loader, sampler)
