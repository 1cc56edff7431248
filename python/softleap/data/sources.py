"""Every accepted form of data, as rows that can be read by index."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from softleap._support import memory

Fields = tuple[Tensor, ...]  # the model's inputs, then the targets if there are any
Rows = Tensor | slice

_READ_ROWS = 256
_PROBE_ROWS = 32


def as_tensor(value: Any) -> Tensor:
    """A tensor that shares the value's memory where torch can."""
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    if isinstance(value, Mapping):
        raise TypeError(
            f"the data holds a mapping with keys {list(value)}, and there is no telling which "
            "are inputs: give (inputs, targets) pairs, for example through a collate_fn"
        )
    if np.ma.is_masked(value):
        raise ValueError("the data has masked values: drop or fill them")
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return torch.stack(value).detach()
    array = np.asarray(value)
    if array.dtype == object and array.ndim:  # a data frame with mixed column types
        array = np.array(array.tolist())
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"the data must be dense and numeric, but a {type(value).__name__} in it holds "
            f"{array.dtype} values (encode labels as 0, 1, 2, ...)"
        )
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _checked(fields: Fields) -> Fields:
    if any(field.is_complex() for field in fields):
        raise TypeError("the data is complex: give its real and imaginary parts as features")
    if any(field.ndim == 0 for field in fields):
        raise ValueError("the data needs a first dimension that counts the examples")
    lengths = [len(field) for field in fields]
    if len(set(lengths)) > 1:
        raise ValueError(f"inputs and targets have mismatched lengths: {lengths}")
    return fields


def _batch_fields(batch: Any) -> Fields:
    """Collation turns tuples into lists, so in a batch both hold fields."""
    if not isinstance(batch, (tuple, list)):
        return (as_tensor(batch),)
    if batch and isinstance(batch[0], (str, bytes, int, float)):
        return (as_tensor(list(batch)),)
    return tuple(field for item in batch for field in _batch_fields(item))


def _collate(examples: list[Any]) -> Any:
    """Like torch's default, but a list of numbers is one vector and not many fields."""
    first = examples[0]
    if isinstance(first, list) and first and isinstance(first[0], (int, float)):
        return as_tensor(examples)
    if isinstance(first, (tuple, list)):
        return [_collate(list(field)) for field in zip(*examples, strict=True)]
    return torch_data.default_collate(examples)


@dataclass
class Columns:
    """Data in memory."""

    fields: Fields
    random = False

    def __len__(self) -> int:
        return len(self.fields[0])

    def read(self, batches: Iterable[Rows]) -> Iterator[Fields]:
        for rows in batches:
            if isinstance(rows, slice):
                yield tuple(field[rows] for field in self.fields)
            else:
                yield tuple(
                    # A blocking copy would make the host wait for the GPU at every batch.
                    field.index_select(0, rows.to(field.device, non_blocking=field.is_cuda))
                    for field in self.fields
                )


@dataclass
class Streamed:
    """A map-style data set that is read again on every pass."""

    dataset: Any
    indices: Sequence[Any]
    collate: Callable[[list[Any]], Any] = _collate
    loader: torch_data.DataLoader[Any] | None = None
    random: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, batches: Iterable[Rows]) -> Iterator[Fields]:
        keys = [
            list(self.indices[rows])
            if isinstance(rows, slice)
            else [self.indices[row] for row in rows.tolist()]
            for rows in batches
        ]
        workers: dict[str, Any] = {}
        if self.loader is not None and len(keys) > 1:
            names = ("num_workers", "worker_init_fn", "multiprocessing_context", "pin_memory")
            workers = {name: getattr(self.loader, name) for name in names}
        # A generator of its own, or merely starting a pass would advance the global one.
        generator = None if self.random else torch.Generator()
        loader = torch_data.DataLoader(
            self.dataset,
            batch_sampler=keys,
            collate_fn=self.collate,
            generator=generator,
            **workers,
        )
        for wanted, batch in zip(keys, loader, strict=True):
            fields = _checked(_batch_fields(batch))
            if len(fields[0]) != len(wanted):
                raise ValueError(
                    f"{len(wanted)} examples were collated into shape {tuple(fields[0].shape)}: "
                    "the first dimension must count the examples"
                )
            yield fields


Source = Columns | Streamed


def slices(size: int, rows: int) -> list[slice]:
    """Cut ``range(size)`` into near-equal parts of at most ``rows``."""
    parts = -(-size // rows)
    return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def read_once(source: Source, rows: Rows) -> Fields:
    return next(source.read([rows]))


def _gather(batches: Iterable[Fields], limit: int) -> Columns | None:
    """All the batches as one, or None if they differ in shape or outgrow the limit."""
    held: list[Fields] = []
    total = 0
    for fields in batches:
        total += sum(field.nbytes for field in fields)
        if total > limit or (
            held and [f.shape[1:] for f in fields] != [f.shape[1:] for f in held[0]]
        ):
            return None
        held.append(tuple(field.clone() for field in fields))  # a reader may reuse its buffer
    if not held:
        raise ValueError("the data is empty")
    return Columns(tuple(torch.cat(parts) for parts in zip(*held, strict=True)))


def hold(batches: Iterable[Fields], why: str) -> Columns:
    limit = memory.available_bytes() // 4
    columns = _gather(batches, limit)
    if columns is None:
        raise ValueError(
            f"{why}, so it must be held in memory, but its batches differ in shape or take more "
            f"than {memory.format_bytes(limit)}"
        )
    return columns


def read_all(source: Source) -> Iterator[Fields]:
    return source.read(slices(len(source), _READ_ROWS))


def _loader_indices(loader: torch_data.DataLoader[Any]) -> Sequence[Any]:
    """The examples that a loader covers, without its shuffling or its dropped last batch."""
    batch_sampler: Any = loader.batch_sampler
    sampler: Any = batch_sampler.sampler if type(batch_sampler) is torch_data.BatchSampler else None
    if getattr(sampler, "replacement", False):
        raise ValueError(
            "the DataLoader samples with replacement, but a posterior counts each example once: "
            "pass loader.dataset"
        )
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    whole = range(len(loader.dataset))  # type: ignore[arg-type]
    ordinary = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
    if ordinary and len(sampler) == len(whole):
        return whole
    return list(sampler) if sampler is not None else [i for batch in batch_sampler for i in batch]


def _open_dataset(source: Streamed, keep: bool) -> Source:
    dataset = source.dataset
    whole = source.indices == range(len(dataset)) and source.collate is _collate
    if type(dataset) is torch_data.TensorDataset and whole:
        return Columns(_checked(tuple(map(as_tensor, dataset.tensors))))
    if not keep or not len(source):
        return source
    probe = slice(0, _PROBE_ROWS)
    first, again = read_once(source, probe), read_once(source, probe)
    # Holding an augmented data set would freeze its augmentation.
    source.random = not all(
        a.shape == b.shape and bool(((a == b) | (a != a)).all())
        for a, b in zip(first, again, strict=True)
    )
    size = sum(field.nbytes for field in first) / len(first[0]) * len(source)
    if source.random or size > memory.HELD_DATA_BYTES:
        return source
    return _gather(read_all(source), memory.HELD_DATA_BYTES) or source


def _open_stream(batches: Iterable[Any]) -> Columns:
    return hold((_checked(_batch_fields(b)) for b in batches), "the data cannot be read by index")


def _open_loader(loader: torch_data.DataLoader[Any], keep: bool) -> Source:
    if loader.batch_sampler is None:
        return _open_stream(loader)
    collate = _collate if loader.collate_fn is torch_data.default_collate else loader.collate_fn
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return _open_stream(
            torch_data.DataLoader(loader.dataset, loader.batch_size, collate_fn=collate)
        )
    return _open_dataset(Streamed(loader.dataset, _loader_indices(loader), collate, loader), keep)


def _columns(item: Any) -> Fields:
    if isinstance(item, tuple):
        return tuple(field for part in item for field in _columns(part))
    return (as_tensor(item),)


def _open(data: Any, keep: bool) -> Source:
    if isinstance(data, torch_data.DataLoader):
        return _open_loader(data, keep)
    if isinstance(data, torch_data.IterableDataset):
        return _open_stream(torch_data.DataLoader(data, _READ_ROWS, collate_fn=_collate))
    if isinstance(data, tuple) or (
        hasattr(data, "shape") and not isinstance(data, torch_data.Dataset)
    ):
        return Columns(_checked(_columns(data)))
    if isinstance(data, list) and data and hasattr(data[0], "shape"):  # a batch from a loader
        return Columns(_checked(_columns(tuple(data))))
    if hasattr(data, "__getitem__") and not isinstance(data, (str, bytes, Mapping)):
        return _open_dataset(Streamed(data, range(len(data))), keep)
    raise TypeError(f"data must be a DataLoader, a Dataset or (X, y), not {type(data).__name__}")


def open_source(data: Any, *, keep: bool) -> Source:
    """``keep`` says that there will be many passes, so a small data set is worth holding."""
    source = _open(data, keep)
    if (isinstance(source, Columns) and not source.fields) or not len(source):
        raise ValueError("the data is empty")
    return source
