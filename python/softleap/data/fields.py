"""Takes apart the tuples, lists and dicts that hold a user's arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from softleap.data.columns import Column, as_column, by_name, is_array, names_of, stacked

Fields = dict[str, Column]  # by their key in a dict, or else as "#0", "#1", ...
Names = Mapping[Any, list[str] | None]  # the columns to take from the fields that are frames
Nesting = Any  # the same lists and dicts as the user's, with keys in place of the arrays


def is_positional(key: str) -> bool:
    return key.startswith("#")


def keys_of(nesting: Nesting) -> Iterator[Any]:
    if isinstance(nesting, list | dict):
        for part in nesting.values() if isinstance(nesting, dict) else nesting:
            yield from keys_of(part)
    else:
        yield nesting


def filled(nesting: Nesting, values: Any) -> Any:
    """The nesting with ``values[key]`` in place of each key."""
    if isinstance(nesting, dict):
        return {name: filled(part, values) for name, part in nesting.items()}
    if isinstance(nesting, list):
        return [filled(part, values) for part in nesting]
    return values[nesting]


def _holds_fields(value: Any, rows: int | None) -> bool:
    """A sequence may hold fields or the rows of one. ``rows`` is None in a collated batch."""
    if not isinstance(value, tuple | list):
        return False
    if not value:
        return True
    first = value[0]
    if isinstance(first, str | bytes | int | float | np.generic):
        return False
    if isinstance(value, tuple) or isinstance(first, Mapping):
        return True
    if rows is None:
        return is_array(first) or _holds_fields(first, None)
    return is_array(first) and np.shape(first)[:1] == (rows,) and len(value) != rows


def take_apart(data: Any, rows: int | None = None) -> tuple[dict[str, Any], Nesting]:
    """The arrays by key, and how they were nested."""
    found: dict[str, Any] = {}

    def visit(value: Any, name: str | None) -> Nesting:
        prefix = "" if name is None else f"{name}."
        if isinstance(value, Mapping):
            return {str(k): visit(v, f"{prefix}{k}") for k, v in value.items() if v is not None}
        if _holds_fields(value, rows):
            return [visit(v, name and f"{prefix}{place}") for place, v in enumerate(value)]
        key = name or f"#{sum(map(is_positional, found))}"
        while key in found:  # two dicts with the same keys
            key += "'"
        found[key] = value
        return key

    nesting = visit(data, None)
    return found, nesting


def names_in(arrays: Mapping[str, Any]) -> dict[str, list[str]]:
    return {key: names for key, value in arrays.items() if (names := names_of(value))}


def as_fields(arrays: Mapping[str, Any], names: Names) -> Fields:
    fields = {key: as_column(by_name(value, names.get(key))) for key, value in arrays.items()}
    if any(isinstance(field, Tensor) and field.is_complex() for field in fields.values()):
        raise TypeError("the data is complex: give its real and imaginary parts as features")
    if any(field.ndim == 0 for field in fields.values()):
        raise ValueError("the data needs a first dimension that counts the examples")
    lengths = [len(field) for field in fields.values()]
    if len(set(lengths)) > 1:
        raise ValueError(f"inputs and targets have mismatched lengths: {lengths}")
    if not any(lengths):
        raise ValueError("the data is empty")
    return fields


def rows_in(fields: Fields) -> int:
    return len(next(iter(fields.values())))


def shapes_of(fields: Fields) -> dict[str, tuple[int, ...]]:
    return {key: tuple(field.shape[1:]) for key, field in fields.items()}


def bytes_in(fields: Fields) -> int:
    return sum(field.nbytes for field in fields.values())


def copied(fields: Fields) -> Fields:
    return {k: f.clone() if isinstance(f, Tensor) else f.copy() for k, f in fields.items()}


def are_equal(first: Fields, second: Fields) -> bool:
    return shapes_of(first) == shapes_of(second) and all(
        bool(torch.as_tensor((a == b) | (a != a)).all())
        for a, b in zip(first.values(), second.values(), strict=True)
    )


def collate(examples: list[Any]) -> Any:
    """Like torch's default, but a list of numbers is one vector and not many fields."""
    first = examples[0]
    if isinstance(first, Mapping):
        return {k: collate([e[k] for e in examples]) for k, v in first.items() if v is not None}
    is_vector = isinstance(first, list) and first and isinstance(first[0], int | float | np.number)
    if isinstance(first, tuple | list) and not is_vector:
        return [collate(list(field)) for field in zip(*examples, strict=True)]
    has_shape = is_vector or (is_array(first) and np.ndim(first))
    if has_shape and len(shapes := sorted({tuple(np.shape(each)) for each in examples})) > 1:
        raise ValueError(
            f"the examples differ in shape, such as {shapes[0]} and {shapes[1]}: give a DataLoader "
            "with a collate_fn that pads them, or with batch_size=1"
        )
    if isinstance(first, torch.Tensor):
        return default_collate(examples)
    return stacked(examples)
