"""Every accepted form of data, as a ``Source``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils import data as td

from softleap._support import memory
from softleap.data.batch import Schema
from softleap.data.columns import by_name, is_array, names_of
from softleap.data.fields import (
    are_equal,
    as_fields,
    bytes_in,
    collate,
    copied,
    rows_in,
    shapes_of,
    take_apart,
)
from softleap.data.loaders import coverage
from softleap.data.readers import Columns, Pieces, Streamed
from softleap.data.sources import Source, hold

_PROBE_ROWS = 32


def _last_length(data: Any) -> int:
    if isinstance(data, Mapping) and data:
        return _last_length(tuple(data.values()))
    if isinstance(data, tuple) and data:
        return _last_length(data[-1])
    return len(data) if isinstance(data, list) else next(iter(getattr(data, "shape", ())), 0)


def _open_arrays(data: Any, schema: Schema | None) -> Source:
    arrays, nesting = take_apart(data, _last_length(data))
    if schema is not None:
        wanted = schema.columns_for(list(arrays))
        arrays = {key: by_name(value, wanted.get(key)) for key, value in arrays.items()}
    columns = {key: names for key, value in arrays.items() if (names := names_of(value))}
    return Source(Columns(as_fields(arrays)), nesting, columns)


def _open_stream(batches: Iterable[Any]) -> Source:
    apart = map(take_apart, batches)
    first = next(apart, None)
    if first is None:
        raise ValueError("the data is empty")
    fields = (as_fields(arrays) for arrays, _ in itertools.chain([first], apart))
    reader = hold(fields, "the data cannot be read by index")
    if not isinstance(reader, Pieces):
        return Source(reader, first[1])
    return Source(reader, first[1], batch_size=max(map(len, reader.groups)), groups=reader.groups)


def _shapes_differ(source: Source) -> bool:
    shapes = map(shapes_of, source.read(source.parts(1)))
    first = next(shapes)
    return any(other != first for other in shapes) or shapes_of(source.first(1)) != first


def _look_alike(reader: Streamed) -> bool:
    """Spares the commonest loader a whole pass: its shapes can differ only by whole batches."""
    rows = range(0, len(reader), len(reader) // _PROBE_ROWS + 1)
    shapes = [shapes_of(next(reader.read([slice(row, row + 1)]))) for row in rows]
    return all(shape == shapes[0] for shape in shapes)


def _open_dataset(reader: Streamed, keep: bool, **batching: Any) -> Source:
    dataset = reader.dataset
    if not len(reader):
        raise ValueError("the data is empty")
    whole = reader.indices == range(len(dataset)) and reader.collate is collate
    if type(dataset) is td.TensorDataset and whole:
        return replace(_open_arrays(tuple(dataset.tensors), None), weights=batching.get("weights"))
    source = Source(reader, take_apart(next(reader.collated([slice(0, 1)]))[1])[1], **batching)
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


def _open_loader(loader: td.DataLoader[Any], keep: bool, batch_size: int | None) -> Source:
    if loader.batch_sampler is None:
        return _open_stream(loader)
    join = collate if loader.collate_fn is td.default_collate else loader.collate_fn
    if isinstance(loader.dataset, td.IterableDataset):
        return _open_stream(td.DataLoader(loader.dataset, loader.batch_size, collate_fn=join))
    found = coverage(loader)
    plain = type(loader.batch_sampler) is td.BatchSampler and found.batch_size > 1
    reader = Streamed(loader.dataset, found.indices, join, loader)
    in_order = plain and join is collate and type(loader.sampler) is td.SequentialSampler
    source = _open_dataset(
        reader,
        keep,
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
        return _open_loader(data, keep, batch_size)
    if isinstance(data, td.IterableDataset):
        return _open_stream(td.DataLoader(data, _PROBE_ROWS, collate_fn=collate))
    if is_in_memory(data):
        return _open_arrays(data, schema)
    if isinstance(data, list) and data:
        is_batch = isinstance(data[0], Mapping) and is_array(data[-1])
        if is_batch or (is_array(data[0]) and np.ndim(data[0]) > 0):  # as a loader gives one
            return _open_arrays(tuple(data), schema)
    if hasattr(data, "__getitem__") and not isinstance(data, str | bytes):
        return _open_dataset(Streamed(data, range(len(data))), keep)
    raise TypeError(f"data must be a DataLoader, a Dataset or (X, y), not {type(data).__name__}")
