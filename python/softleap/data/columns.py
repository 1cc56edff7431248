"""One array or data frame as a column of examples."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Column = Tensor | NDArray[np.str_]  # text is only ever a label
Rows = Tensor | slice


@dataclass(frozen=True)
class Labelled:
    """Stacked rows or windows of a data frame, whose last dimension keeps the columns' names."""

    values: NDArray[Any]
    names: list[str]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.asarray(self.values, dtype)


def _frame(value: Any) -> Any:
    """A pandas, polars or Arrow frame behind one interface, or None."""
    if not hasattr(value, "columns"):
        return None
    import narwhals

    if getattr(value.columns, "has_duplicates", False):  # pandas allows them
        names = list(map(str, value.columns))
        value = value.set_axis([n + "'" * names[:i].count(n) for i, n in enumerate(names)], axis=1)
    frame = narwhals.from_native(value, eager_only=True, pass_through=True)
    return frame if isinstance(frame, narwhals.DataFrame) else None


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def names_of(value: Any) -> list[str] | None:
    if isinstance(value, Labelled):
        return value.names
    frame = _frame(value)
    return None if frame is None else [str(name) for name in frame.columns]


def _labels_of(example: Any) -> list[str] | None:
    """A pandas row has the columns' names as its index."""
    if not hasattr(example, "iloc") or example.ndim != 1:
        return names_of(example)
    labels = example.index.tolist()
    return labels if example.index.is_unique and all(type(n) is str for n in labels) else None


def stacked(examples: list[Any]) -> Column | Labelled:
    if not (names := _labels_of(examples[0])):
        return as_column(examples)
    rows = [Labelled(np.asarray(each), _labels_of(each) or []) for each in examples]
    if any(row.names != names and set(row.names) != set(names) for row in rows):
        return as_column(examples)  # they name something else, such as days
    return Labelled(np.stack([by_name(row, names).values for row in rows]), names)


def _is_unnamed(names: Sequence[str]) -> bool:
    """A frame that was made from an array numbers its columns."""
    return all(name.removeprefix("column_") == str(place) for place, name in enumerate(names))


def by_name(value: Any, wanted: Sequence[str] | None) -> Any:
    """A frame's wanted columns, in that order. Arrays are read by position."""
    names = names_of(value)
    if wanted is None or names is None or names == wanted:
        return value
    places = {name: place for place, name in enumerate(names)}
    if missing := [name for name in wanted if name not in places]:
        if len(missing) == len(wanted) and (_is_unnamed(names) or _is_unnamed(wanted)):
            return value
        raise ValueError(f"the data frame lacks the columns {missing[:10]}, which the fit had")
    order = [places[name] for name in wanted]
    if isinstance(value, Labelled):
        return Labelled(value.values[..., order], list(wanted))
    return _frame(value)[:, order].to_native()


def _array(value: Any) -> NDArray[Any]:
    if (frame := _frame(value)) is not None:
        others = [n for n, kind in frame.schema.items() if kind.is_temporal()]
        if others:
            raise TypeError(f"the columns {others} hold dates or times: convert them to numbers")
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    if array.dtype.kind == "U" and isinstance(value, list | tuple):
        array = np.array(value, dtype=object)  # NumPy would spell a missing value as "nan"
    if array.dtype != object or not array.ndim:
        return array
    listed = np.array(array.tolist())  # mixed column types, or text
    if listed.dtype.kind in "biufc" or all(isinstance(v, str | np.ndarray) for v in array.flat):
        return listed
    if all(isinstance(v, numbers.Number) for v in array.flat):  # a database's decimals
        return array.astype(np.float64)
    first = min((v for v in array.flat if not isinstance(v, str)), key=_is_a_number)
    raise ValueError(f"the data mixes text, numbers or missing values, such as {first!r}")


def _is_a_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and value == value


def as_column(value: Any) -> Column:
    """It shares the value's memory where torch can."""
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    if np.ma.is_masked(value):
        raise ValueError("the data has masked values: drop or fill them")
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return torch.stack(value).detach()
    if (frame := _frame(value)) is not None and len(frame.columns) > 1:
        kinds = {name: str(kind) for name, kind in frame.schema.items()}
        if text := [n for n, kind in kinds.items() if kind == "String"]:
            raise TypeError(f"the columns {text} hold text, not numeric values: encode them")
    array = _array(value)
    if array.dtype.kind in "US":
        return array.astype(np.str_)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"the data must be numeric, but a {type(value).__name__} in it holds {array.dtype}"
        )
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def take(column: Any, rows: Rows) -> Any:
    if isinstance(rows, slice):
        return column[rows]
    if not isinstance(column, Tensor):
        return column[rows.numpy()]
    # A blocking copy would make the host wait for the GPU at every batch.
    return column.index_select(0, rows.to(column.device, non_blocking=column.is_cuda))


def join(parts: Sequence[Any]) -> Column:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def numeric(column: Column, what: str) -> Tensor:
    if not isinstance(column, Tensor):
        raise TypeError(f"the {what} must be numeric, but hold text such as {column.flat[0]!s}")
    return column


def require_finite(values: Column, what: str, rows: Rows) -> None:
    """``rows`` says which examples these are."""
    if not isinstance(values, Tensor) or not values.is_floating_point() or values.sum().isfinite():
        return
    bad = ~values.isfinite()
    if bad.any():
        row = int(bad.reshape(len(bad), -1).any(1).nonzero()[0])
        value = values[row][bad[row]].flatten()[0].item()
        kind = "NaN" if value != value else f"an infinite value (as {values.dtype})"
        example = rows.start + row if isinstance(rows, slice) else int(rows[row])
        raise ValueError(f"the {what} hold {kind}, first in example {example}")
