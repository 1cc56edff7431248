"""A user's examples, and the ways in which they may be cut into batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from softleap._support import memory
from softleap.data.columns import Rows
from softleap.data.fields import Fields, Nesting, bytes_in, copied, rows_in
from softleap.data.readers import Columns, Pieces, Reader, in_memory

READ_ROWS = 256
_SAMPLE_ROWS = 2048


def slices(size: int, rows: int) -> list[slice]:
    """Cut ``range(size)`` into near-equal parts of at most ``rows``."""
    parts = -(-size // rows)
    return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def shuffled(size: int, seed: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


def hold(batches: Iterable[Fields], why: str) -> Columns | Pieces:
    held, total = [], 0
    limit = memory.available_bytes() // 4
    for fields in batches:
        if (total := total + bytes_in(fields)) > limit:
            raise MemoryError(
                f"{why}, so it must be held in memory, but it takes more than "
                f"{memory.format_bytes(limit)}"
            )
        held.append(copied(fields))  # a reader may reuse its buffer
    return in_memory(held)


@dataclass(frozen=True)
class Source:
    """Where examples differ in shape, what a batch holds depends on its members. Then
    ``batch_size`` or ``groups`` keeps the batches that the user's own loop would see."""

    reader: Reader
    nesting: Nesting
    columns: dict[str, list[str]] = field(default_factory=dict)  # of the fields that were frames
    weights: Tensor | None = None  # of the examples
    batch_size: int | None = None
    groups: list[Tensor] | None = None
    random: bool = False  # an example changes between readings, as under augmentation
    rows: Tensor | None = None  # the reader's, in a subset

    def __len__(self) -> int:
        return len(self.reader if self.rows is None else self.rows)

    @property
    def is_ragged(self) -> bool:
        return self.batch_size is not None

    def parts(self, rows: int, seed: int | None = None) -> list[Rows]:
        """Every example once, ``rows`` at a time where that is free. A seed shuffles them."""
        if self.groups is not None:
            count = len(self.groups)
            order = range(count) if seed is None else shuffled(count, seed).tolist()
            return [self.groups[place] for place in order]
        parts = slices(len(self), self.batch_size or rows)
        if seed is None:
            return list(parts)
        mixed = shuffled(len(self), seed)
        return [mixed[part] for part in parts]

    def read(self, parts: Iterable[Rows]) -> Iterator[Fields]:
        own = self.rows
        return self.reader.read(parts if own is None else (own[part] for part in parts))

    def first_rows(self, rows: int) -> Rows:
        """At most this many examples that may share a batch."""
        if self.groups is not None:
            return self.groups[0][:rows]
        return slice(0, min(rows, self.batch_size or rows, len(self)))

    def first(self, rows: int) -> Fields:
        return next(self.read([self.first_rows(rows)]))

    def subset(self, rows: Tensor) -> Source:
        groups = self.groups
        if groups is not None:
            places = torch.full((len(self),), -1).index_put_((rows,), torch.arange(len(rows)))
            groups = [kept for g in groups if len(kept := places[g][places[g] >= 0])]
        return replace(
            self,
            rows=rows if self.rows is None else self.rows[rows],
            weights=None if self.weights is None else self.weights[rows],
            groups=groups,
        )

    def repeating(self, counts: Tensor) -> Source:
        """Each example that many times, without weights."""
        rows, groups = torch.repeat_interleave(counts), self.groups
        if groups is not None:
            places = torch.arange(len(rows)).split(counts.tolist())
            joined = (torch.cat([places[row] for row in group.tolist()]) for group in groups)
            groups = [part for g in joined if len(g) for part in g.split(self.batch_size or len(g))]
        own = rows if self.rows is None else self.rows[rows]
        return replace(self, rows=own, weights=None, groups=groups)

    def head(self, rows: int) -> Source:
        return self if rows >= len(self) else self.subset(torch.arange(rows))

    def sample(self, rows: int) -> Source:
        """A random sample, the same on every call."""
        if self.groups is None:
            return self.subset(shuffled(len(self), 0)[:rows])
        return self.subset(
            torch.cat([self.groups[i] for i in shuffled(len(self.groups), 0)])[:rows]
        )

    def small_sample(self) -> Source:
        """A random one that is held in memory."""
        first = self.first(1)
        fitting = 4 * memory.CHUNK_BYTES * rows_in(first) // bytes_in(first)
        return self.sample(max(min(_SAMPLE_ROWS, fitting), 64)).held()

    def split(self, share: float, seed: int) -> tuple[Source, Source]:
        """The rest, and a random share of the examples."""
        count = max(round(share * len(self)), 1)
        if count >= len(self):
            raise ValueError(f"validation={share} leaves none of the {len(self)} examples to fit")
        held, rest = shuffled(len(self), seed).tensor_split([count])
        return self.subset(rest.sort().values), self.subset(held.sort().values)

    def held(self, why: str = "a sample of the data is needed") -> Source:
        """One reading, in memory. Fixed batches come one after another."""
        parts = self.parts(READ_ROWS)
        reader, weights = hold(self.read(parts), why), self.weights
        if weights is not None:
            weights = torch.cat([weights[part] for part in parts])
        groups = reader.groups if isinstance(reader, Pieces) else None
        return replace(self, reader=reader, weights=weights, groups=groups, random=False, rows=None)
