"""Checked data, as fixed chunks or shuffled batches in the model's type, place and units."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from softleap._support import memory
from softleap.data.batch import Batch
from softleap.data.columns import Column, Rows, require_finite
from softleap.data.fields import Fields, shapes_of
from softleap.data.readers import Streamed
from softleap.data.sources import Source
from softleap.model.calls import Call
from softleap.model.likelihoods.base import Likelihood, weighed
from softleap.model.likelihoods.classes import Classifier
from softleap.model.rescaling import Rescaling


def checked_targets(
    source: Source, call: Call, rows: int
) -> Iterator[tuple[Column, Tensor | None]]:
    """All the targets as the user gave them, and their weights. Checks every value on the way."""
    parts = source.parts(rows)
    for part, fields in zip(parts, source.read(parts), strict=True):
        for x in call.prepare(call.schema.inputs_of(fields)):
            require_finite(x, "inputs", part)
        targets = call.schema.target_of(fields)
        require_finite(targets, "targets", part)
        yield targets, None if source.weights is None else source.weights[part]


@dataclass(frozen=True)
class Intake:
    """Turns fields as the user gave them into a batch."""

    call: Call
    likelihood: Likelihood
    dtype: torch.dtype
    class_weight: Tensor | None = None
    rescaling: Rescaling = field(default_factory=Rescaling)

    def __call__(self, fields: Fields, weight: Tensor | None = None) -> Batch:
        call, given = self.call, self.call.schema.target_of(fields)
        if self.rescaling.units is None:
            targets = self.likelihood.targets(given, self.dtype)
        else:  # in float64, or a large offset would round the signal away
            exact = self.likelihood.targets(torch.as_tensor(given).cpu(), torch.float64)
            targets = self.rescaling.units.standardise(exact).to(self.dtype)
        is_plain = isinstance(self.likelihood, Classifier) and self.likelihood.is_plain
        if weight is None and is_plain and (targets < 0).any():
            weight = torch.ones(len(targets))  # held-out labels to ignore need the general formula
        targets = targets.to(call.device)
        weight = None if weight is None else weight.to(call.device, self.dtype)
        if self.class_weight is not None and isinstance(self.likelihood, Classifier):
            by_class = self.class_weight.to(call.device, self.dtype)
            weight = weighed(self.likelihood.label_weights(targets, by_class), weight)
            targets = self.likelihood.reweighted(targets, by_class)
        inputs = self.rescaling.inputs(call.prepare(call.schema.inputs_of(fields)))
        return Batch(inputs, targets, weight)


def _for_autograd(tensor: Any) -> Any:
    """It cannot save tensors that were made in inference mode."""
    if tensor is None:
        return None
    return tensor.clone() if tensor.is_inference() else tensor.contiguous()


class Data:
    """``resident`` has all the chunks, if they are few enough to hold and never change."""

    def __init__(self, source: Source, intake: Intake, chunk_rows: int, mix_chunks: bool) -> None:
        """``mix_chunks`` makes each chunk a random sample, as BatchNorm needs of sorted data."""
        self.source, self.intake, self.chunk_rows = source, intake, chunk_rows
        self.size, self._mix_chunks = len(source), mix_chunks
        self._chunks = self._parts(chunk_rows)
        if mix_chunks and len(self._chunks) > 1:
            self._chunks = self._parts(chunk_rows, seed=0)
        self._whole: Batch | None = None
        self.resident: list[Batch] | None = None
        if isinstance(source.reader, Streamed):
            return
        values = sum(math.prod(shape) for shape in shapes_of(source.first(1)).values())
        if self.size * values * intake.dtype.itemsize <= memory.HELD_DATA_BYTES:
            if not source.is_ragged:
                inputs, *others = next(self._read([slice(0, self.size)]))
                self._whole = Batch(tuple(map(_for_autograd, inputs)), *map(_for_autograd, others))
            self.resident = list(self.chunks())

    def _parts(self, rows: int, seed: int | None = None) -> list[Rows]:
        if self._mix_chunks and rows < 3 and self.size // -(-self.size // rows) == 1 < self.size:
            return self._parts(rows + 1, seed)  # one row has no variance
        return self.source.parts(rows, seed)

    def _read(self, parts: list[Rows]) -> Iterator[Batch]:
        if self._whole is not None:
            return map(self._whole.take, parts)
        weights = self.source.weights
        pairs = zip(self.source.read(parts), parts, strict=True)
        return (self.intake(f, None if weights is None else weights[part]) for f, part in pairs)

    def chunks(self) -> Iterator[Batch]:
        """All the data once, the same on every call."""
        return iter(self.resident) if self.resident else self._read(self._chunks)

    def batches(self, batch_size: int, seed: int) -> Iterator[Batch]:
        """One shuffled epoch, in batches of near-equal size."""
        return self._read(self._parts(batch_size, seed))

    def batch_count(self, batch_size: int) -> int:
        return len(self._parts(batch_size))

    def first(self, rows: int) -> Batch:
        """At most this many examples that may share a batch."""
        return next(self._read([self.source.first_rows(rows)]))

    def over(self, source: Source) -> Data:
        """Other examples, read in the same way."""
        return Data(source, self.intake, self.chunk_rows, self._mix_chunks)

    def subset(self, rows: Tensor) -> Data:
        return self.over(self.source.subset(rows))
