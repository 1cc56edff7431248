"""Every accepted form of data, as a ``Source``."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import data as td

from softleap._support import memory
from softleap.data.batch import Schema
from softleap.data.columns import is_array
from softleap.data.fields import (
    Fields,
    Names,
    are_equal,
    as_fields,
    bytes_in,
    collate,
    copied,
    names_in,
    rows_in,
    shapes_of,
    take_apart,
)
from softleap.data.loaders import altered, coverage, has_own_loop, with_batch_sampler
from softleap.data.readers import Columns, Pieces, Streamed
from softleap.data.sources import Source, hold

_PROBE_ROWS = 32


def _last_length(data: Any) -> int:
    if isinstance(data, Mapping) and data:
        return _last_length(tuple(data.values()))
    if isinstance(data, tuple) and data:
        return _last_length(data[-1])
    return len(data) if isinstance(data, list) else next(iter(getattr(data, "shape", ())), 0)


def _wanted(arrays: Mapping[str, Any], schema: Schema | None) -> Names:
    return names_in(arrays) if schema is None else schema.columns_for(list(arrays))


def _open_arrays(data: Any, schema: Schema | None) -> Source:
    arrays, nesting = take_apart(data, _last_length(data))
    return Source(Columns(as_fields(arrays, _wanted(arrays, schema))), nesting, names_in(arrays))


def _open_stream(
    batches: Iterable[Any], schema: Schema | None, weights: torch.Tensor | None = None
) -> Source:
    """``weights`` has one for each batch."""
    apart = map(take_apart, batches)
    first = next(apart, None)
    if first is None:
        raise ValueError("the data is empty")
    names, sizes = _wanted(first[0], schema), []

    def read() -> Iterator[Fields]:
        for arrays, _ in itertools.chain([first], apart):
            fields = as_fields(arrays, names)
            sizes.append(rows_in(fields))
            yield fields

    reader = hold(read(), "the data cannot be read by index")
    weights = None if weights is None else weights.repeat_interleave(torch.tensor(sizes))
    source = Source(reader, first[1], names_in(first[0]), weights)
    if not isinstance(reader, Pieces):
        return source
    return replace(source, batch_size=max(sizes), groups=reader.groups)


def _shapes_differ(source: Source) -> bool:
    shapes = map(shapes_of, source.read(source.parts(1)))
    first = next(shapes)
    return any(other != first for other in shapes) or shapes_of(source.first(1)) != first


def _look_alike(reader: Streamed) -> bool:
    """Spares the commonest loader a whole pass: its shapes can differ only by whole batches."""
    rows = range(0, len(reader), len(reader) // _PROBE_ROWS + 1)
    shapes = [shapes_of(next(reader.read([slice(row, row + 1)]))) for row in rows]
    return all(shape == shapes[0] for shape in shapes)


def _open_dataset(reader: Streamed, keep: bool, schema: Schema | None, **batching: Any) -> Source:
    dataset = reader.dataset
    if not len(reader):
        raise ValueError("the data is empty")
    whole = reader.indices == range(len(dataset)) and reader.collate is collate
    if type(dataset) is td.TensorDataset and whole:
        return replace(_open_arrays(tuple(dataset.tensors), None), weights=batching.get("weights"))
    arrays, nesting = take_apart(next(reader.collated([slice(0, 1)]))[1])
    if columns := names_in(arrays):  # a Series' index may instead differ from row to row
        last = names_in(take_apart(next(reader.collated([slice(-1, None)]))[1])[0])
        columns = {k: names for k, names in columns.items() if set(names) == set(last.get(k, ()))}
        reader = replace(reader, names=columns if schema is None else _wanted(arrays, schema))
    source = Source(reader, nesting, columns, **batching)
    # Stacking several examples at random shows by itself that they all have one shape.
    stacks = reader.collate is collate and source.groups is None and source.batch_size != 1
    if source.is_ragged and (stacks or not _shapes_differ(source)):
        source = replace(source, batch_size=None, groups=None)
    if not keep:
        return source
    first = copied(source.first(_PROBE_ROWS))
    if not are_equal(first, source.first(_PROBE_ROWS)):
        return replace(source, random=True)  # holding it would freeze its augmentation
    small = bytes_in(first) / rows_in(first) * len(source) <= memory.HELD_DATA_BYTES
    return source.held("the data is small") if small and not source.is_ragged else source


def _obeys_its_sampler(reader: Streamed) -> bool:
    """A loader's own loop may fetch its batches in some other way."""
    parts = [slice(0, rows) for rows in (1, 2)]
    batches = ((rows, take_apart(b)[0]) for p in parts for rows, b in reader.collated([p]))
    return all(rows == rows_in(as_fields(arrays, {})) for rows, arrays in batches)


def _open_loader(
    loader: td.DataLoader[Any], keep: bool, schema: Schema | None, batch_size: int | None
) -> Source:
    is_plain = loader.collate_fn is td.default_collate and not has_own_loop(loader)
    join = collate if is_plain else loader.collate_fn
    if isinstance(loader.dataset, td.IterableDataset):
        if loader.batch_sampler is None:
            return _open_stream(loader, schema)
        if has_own_loop(loader):
            return _open_stream(altered(loader, drop_last=False, num_workers=0), schema)
        stream = td.DataLoader(loader.dataset, loader.batch_size, collate_fn=join)
        return _open_stream(stream, schema)
    if loader.batch_sampler is None:
        can_look = not isinstance(loader.sampler, Iterator) and "sampler" in vars(loader)
        index = next(iter(loader.sampler), None) if can_look else None
        if isinstance(index, numbers.Integral):  # the data set's items are batches
            found = coverage(td.DataLoader(loader.dataset, sampler=loader.sampler))
            return _open_stream(altered(loader, sampler=found.indices), schema, found.weights)
        if not isinstance(index, list):
            return _open_stream(loader, schema)
        loader = with_batch_sampler(loader)
    found = coverage(loader)
    plain = type(loader.batch_sampler) is td.BatchSampler and found.batch_size > 1
    reader = Streamed(loader.dataset, found.indices, join, loader)
    if has_own_loop(loader) and not _obeys_its_sampler(reader):
        return _open_stream(itertools.islice(loader, len(loader)), schema)
    in_order = plain and join is collate and type(loader.sampler) is td.SequentialSampler
    source = _open_dataset(
        reader,
        keep,
        schema,
        weights=found.weights,
        batch_size=found.batch_size,
        groups=None if in_order and _look_alike(reader) else found.groups,
    )
    if source.is_ragged and batch_size is not None and plain:
        return replace(source, batch_size=batch_size, groups=None)
    return source


def is_in_memory(data: Any) -> bool:
    """Whether reading it runs none of the user's code."""
    return not isinstance(data, td.Dataset) and (
        isinstance(data, tuple | Mapping) or is_array(data)
    )


def open_source(
    data: Any, *, keep: bool, schema: Schema | None = None, batch_size: int | None = None
) -> Source:
    """``keep`` says that there will be many passes, so a small data set is worth holding.
    ``schema`` has the columns to take from data frames. ``batch_size`` overrides a loader's."""
    if isinstance(data, td.DataLoader):
        return _open_loader(data, keep, schema, batch_size)
    if isinstance(data, td.IterableDataset):
        return _open_stream(td.DataLoader(data, _PROBE_ROWS, collate_fn=collate), schema)
    if is_in_memory(data):
        return _open_arrays(data, schema)
    if isinstance(data, list) and data:
        is_batch = isinstance(data[0], Mapping) and is_array(data[-1])
        if is_batch or (is_array(data[0]) and np.ndim(data[0]) > 0):  # as a loader gives one
            return _open_arrays(tuple(data), schema)
    if hasattr(data, "__getitem__") and not isinstance(data, str | bytes):
        return _open_dataset(Streamed(data, range(len(data))), keep, schema)
    raise TypeError(f"data must be a DataLoader, a Dataset or (X, y), not {type(data).__name__}")
