"""A data frame's columns of any type as numbers, by scikit-learn's own transformers."""

from __future__ import annotations

from itertools import compress
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

MOST_LEVELS = 32  # rarer ones share a column
_MISSING = "(missing)"
_MICROSECONDS_A_DAY = 86_400e6


def as_frame(table: Any) -> nw.DataFrame[Any] | None:
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _kind(column: nw.Series[Any]) -> str:
    dtype = column.dtype
    if dtype == nw.Object:  # pandas keeps booleans with gaps, and dates, as objects
        present = column.drop_nulls().to_list()
        if present and hasattr(present[0], "toordinal"):
            return "date"
        return "level" if any(isinstance(value, str) for value in present) else "number"
    if dtype in (nw.Date, nw.Datetime):
        return "date"
    if dtype.is_numeric() or dtype in (nw.Boolean, nw.Duration):
        return "number"
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        return "level"
    raise TypeError(f"the column {column.name!r} holds {dtype} values, which cannot be features")


def _level(value: Any) -> str:
    """A gap turns pandas's whole numbers into floats, which must stay the same levels."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _values(column: nw.Series[Any], kind: str) -> NDArray[Any]:
    """Text for levels, and otherwise numbers with NaN in the gaps. Times are in days."""
    is_null = column.is_null().to_numpy().astype(bool)
    present = column.drop_nulls()
    if kind == "level":
        values = np.full(len(column), _MISSING, dtype=object)
        values[~is_null] = [_level(value) for value in present.to_list()]
        return values
    values = np.full(len(column), np.nan)
    if not len(present):
        return values
    if _kind(present) != kind:
        raise TypeError(f"the column {column.name!r} held {kind}s, but now holds {column.dtype}")
    if present.dtype == nw.Duration:
        values[~is_null] = present.to_numpy() / np.timedelta64(1, "D")
    elif kind == "date" and present.dtype == nw.Object:
        values[~is_null] = np.array(present.to_list(), "datetime64[us]").astype(float)
    elif kind == "date":
        values[~is_null] = present.dt.timestamp("us").to_numpy()
    else:
        values[~is_null] = present.to_numpy()
    if np.isinf(values).any():
        raise ValueError(f"the column {column.name!r} holds an infinite value")
    return values / _MICROSECONDS_A_DAY if kind == "date" else values


class Encoder:
    """A gap in a number becomes the median, with a column that marks it. A level that was not
    seen counts as none of the others. ``features`` has the feature that each column came from."""

    def __init__(self, table: Any, names: list[str], contrasts: bool = False) -> None:
        """``table`` is a frame, or an array of numbers. ``contrasts`` leaves out each feature's
        commonest level, so that the others' coefficients are differences from it."""
        frame, self._names = as_frame(table), names
        self._kinds = ["number"] * len(names)
        if frame is not None:
            self._kinds = [_kind(column) for column in frame.iter_columns()]
        levels = [place for place, kind in enumerate(self._kinds) if kind == "level"]
        numbers = [place for place, kind in enumerate(self._kinds) if kind != "level"]
        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        one_hot = OneHotEncoder(
            handle_unknown="infrequent_if_exist", max_categories=MOST_LEVELS, sparse_output=False
        )
        steps = [("numbers", imputer, numbers), ("levels", one_hot, levels)]
        self._transformer = ColumnTransformer(steps).set_output(transform="default")
        totals = self._transformer.fit_transform(self._plain(table)).sum(0)
        fitted = self._transformer.named_transformers_

        self.features = [names[place] for place in numbers]
        self.columns = list(self.features)
        for place in fitted["numbers"].indicator_.features_ if numbers else ():
            self.features.append(names[numbers[place]])
            self.columns.append(f"{self.features[-1]} is missing")
        marks = [str(place) for place in levels]
        for column in fitted["levels"].get_feature_names_out(marks) if levels else ():
            place, _, level = column.partition("_")
            self.features.append(names[int(place)])
            self.columns.append(
                f"{self.features[-1]}={level.replace('infrequent_sklearn', '(rare)')}"
            )

        self._kept = np.ones(len(self.columns), bool)
        for place in levels if contrasts else ():
            if len(own := np.flatnonzero(np.array(self.features) == names[place])) > 1:
                self._kept[own[totals[own].argmax()]] = False
        self.features = list(compress(self.features, self._kept))
        self.columns = list(compress(self.columns, self._kept))

    def _plain(self, table: Any) -> NDArray[Any]:
        if (frame := as_frame(table)) is None:
            return np.asarray(table, dtype=np.float64)
        pairs = zip(frame.iter_columns(), self._kinds, strict=True)
        return np.column_stack([_values(column, kind) for column, kind in pairs])

    def __call__(self, table: Any) -> NDArray[np.float64]:
        if as_frame(table) is None and set(self._kinds) != {"number"}:
            raise TypeError("the fit had columns of text, levels or dates: give a data frame")
        return np.asarray(
            self._transformer.transform(self._plain(table))[:, self._kept], np.float64
        )
