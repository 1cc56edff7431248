"""Which input features matter: how often each is used, and a linear model's coefficients."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from softleap.model.calls import REFUSALS
from softleap.posterior.storage import Contents

if TYPE_CHECKING:
    import pandas

Array = NDArray[np.float64]


@dataclass(frozen=True)
class FeatureTable:
    """A row for each feature; for a linear model, for each of its columns and outputs."""

    names: list[str]
    outputs: list[str] | None  # of each row, if there are several
    values: dict[str, Array]
    level: float

    @property
    def labels(self) -> list[str]:
        if self.outputs is None:
            return self.names
        return [f"{name} ({output})" for name, output in zip(self.names, self.outputs, strict=True)]

    def foremost(self, count: int) -> list[int]:
        """The rows that are most often included, and among equals furthest from zero."""
        values = self.values
        certainty = abs(values["mean"]) / values["sd"].clip(1e-300) if "mean" in values else 0
        inclusion = values["inclusion"]
        return list(np.lexsort((-(certainty + 0 * inclusion), -inclusion.round(2)))[:count])

    def to_frame(self) -> pandas.DataFrame:
        import pandas

        index = pandas.Index(self.names, name="feature")
        if self.outputs is not None:
            index = pandas.MultiIndex.from_arrays(
                [index, self.outputs], names=["feature", "output"]
            )
        return pandas.DataFrame(self.values, index)


def readers_of(contents: Contents) -> list[str]:
    """The weights of the linear layers that read a table of inputs. None if there is no table."""
    shapes = contents.record.input_shapes
    if len(shapes) == 1 and len(shapes[0]) == 1:
        with suppress(*REFUSALS):
            ensemble = contents.ensemble
            found = ensemble.input_readers(torch.zeros(1, *shapes[0], dtype=ensemble.store.dtype))
            return [name for name in found if name in ensemble.store.slots]
    return []


def is_linear(contents: Contents, readers: list[str]) -> bool:
    parameters = dict(contents.ensemble.model.named_parameters())
    return len(readers) == 1 and parameters.keys() <= {readers[0], f"{readers[0][:-6]}bias"}


def output_names(contents: Contents, count: int) -> list[str]:
    schema, labels = contents.ensemble.interface.schema, contents.likelihood.labels
    names = (
        labels if contents.likelihood.name == "categorical" else schema.columns.get(schema.target)
    )
    return [str(name) for name in (names if names and len(names) == count else range(count))]


def _inclusion(contents: Contents, readers: list[str], places: list[int]) -> Array:
    """Over all chains: unlike a weight, it does not depend on the order of a network's units."""
    store, index = contents.ensemble.store, torch.tensor(places)
    total = torch.zeros(max(places) + 1, dtype=torch.float64)
    for chain in range(len(store.counts)):
        by_reader = (torch.cat([b.any(1) for b in store.blocks(name, chain)]) for name in readers)
        used = torch.stack(list(by_reader)).any(0).double()
        total += (used.new_zeros(len(used), len(total)).index_add_(1, index, used) > 0).sum(0)
    return (total / contents.ensemble.size).numpy()


def feature_table(contents: Contents, level: float) -> FeatureTable | None:
    """None unless the model is linear, or a table's first layers can hold exact zeros."""
    store, readers = contents.ensemble.store, readers_of(contents)
    linear = is_linear(contents, readers)
    if not linear and not (readers and all(store.slots[name].sparse for name in readers)):
        return None
    schema = contents.ensemble.interface.schema
    columns = schema.column_names(store.slots[readers[0]].shape[1])
    features = contents.record.features or columns
    numbers = {name: number for number, name in enumerate(dict.fromkeys(features))}
    places = [numbers[name] for name in features]
    if not linear:
        inclusion = _inclusion(contents, readers, places)
        return FeatureTable(list(numbers), None, {"inclusion": inclusion}, level)

    draws = store.whole(readers[0]).flatten(0, 1).mT.numpy()  # (draws, columns, outputs)
    count, draws = draws.shape[2], draws.reshape(len(draws), -1)
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    values = {
        "inclusion": (draws != 0).mean(0),
        "mean": draws.mean(0, np.float64),
        "sd": draws.std(0, np.float64),
        "low": low,
        "high": high,
    }
    is_named = schema.inputs[0] in schema.columns
    names = columns if is_named or len(numbers) < len(columns) else features
    outputs = output_names(contents, count) * len(names) if count > 1 else None
    return FeatureTable([name for name in names for _ in range(count)], outputs, values, level)
