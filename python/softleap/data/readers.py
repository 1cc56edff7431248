"""Rows by index: from memory, from a data set, or from batches that differ in shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from softleap.data.columns import Rows, join, take
from softleap.data.fields import Fields, Names, as_fields, collate, rows_in, shapes_of, take_apart
from softleap.data.loaders import altered, has_own_loop, worker_options


@dataclass(frozen=True)
class Columns:
    """Data in memory."""

    fields: Fields

    def __len__(self) -> int:
        return rows_in(self.fields)

    def read(self, parts: Iterable[Rows]) -> Iterator[Fields]:
        for rows in parts:
            yield {key: take(field, rows) for key, field in self.fields.items()}


class Pieces:
    """Batches in memory that cannot be joined. Rows that are read together must share one."""

    def __init__(self, batches: Sequence[Fields]) -> None:
        self._batches = batches
        sizes = torch.tensor([rows_in(batch) for batch in batches])
        self.groups = list(torch.arange(int(sizes.sum())).split(sizes.tolist()))
        self._owners = torch.repeat_interleave(sizes)

    def __len__(self) -> int:
        return len(self._owners)

    def read(self, parts: Iterable[Rows]) -> Iterator[Fields]:
        for part in parts:
            rows = torch.arange(len(self))[part] if isinstance(part, slice) else part
            owner = int(self._owners[rows[0]])
            yield from Columns(self._batches[owner]).read([rows - self.groups[owner][0]])


@dataclass(frozen=True)
class Streamed:
    """A map-style data set that is read again on every pass."""

    dataset: Any
    indices: Sequence[Any]
    collate: Callable[[list[Any]], Any] = collate
    loader: DataLoader[Any] | None = None
    names: Names = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    def collated(self, parts: Iterable[Rows]) -> Iterator[tuple[int, Any]]:
        """Each part's size, and the batch as the user's loop would get it."""
        keys = [
            list(self.indices[rows])
            if isinstance(rows, slice)
            else [self.indices[row] for row in rows.tolist()]
            for rows in parts
        ]
        workers: dict[str, Any] = {}
        if self.loader is not None and len(keys) > 1:
            workers = worker_options(self.loader)
        # Starting a pass takes a seed for the workers. Without any, spare the global generator.
        generator = None if workers.get("num_workers") else torch.Generator()
        if self.loader is not None and has_own_loop(self.loader):
            count = workers.get("num_workers", 0)
            own = altered(self.loader, batch_sampler=keys, generator=generator, num_workers=count)
            return zip(map(len, keys), itertools.islice(own, len(keys)), strict=True)
        loader = DataLoader(
            self.dataset,
            batch_sampler=keys,
            collate_fn=self.collate,
            generator=generator,
            **workers,
        )
        return zip(map(len, keys), loader, strict=True)

    def read(self, parts: Iterable[Rows]) -> Iterator[Fields]:
        for wanted, batch in self.collated(parts):
            fields = as_fields(take_apart(batch)[0], self.names)
            if rows_in(fields) != wanted:
                raise ValueError(
                    f"{wanted} examples were collated into {rows_in(fields)} rows: the first "
                    "dimension must count the examples"
                )
            yield fields


Reader = Columns | Pieces | Streamed


def in_memory(batches: Sequence[Fields]) -> Columns | Pieces:
    if not batches:
        raise ValueError("the data is empty")
    if any(shapes_of(batch) != shapes_of(batches[0]) for batch in batches):
        return Pieces(batches)
    return Columns({key: join([batch[key] for batch in batches]) for key in batches[0]})
