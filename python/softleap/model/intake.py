"""Checked training data, as fixed chunks or shuffled batches in the model's type and place."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from softleap._support import memory
from softleap.data.sources import Columns, Fields, Rows, Source, slices
from softleap.model.likelihoods import Gaussian, Likelihood
from softleap.model.models import InputForm, Inputs
from softleap.model.rescaling import Rescaling

Batch = tuple[Inputs, Tensor]


def require_finite(values: Tensor, what: str, first_row: int) -> None:
    if not values.is_floating_point() or not values.numel() or values.sum().isfinite():
        return
    bad = ~values.isfinite()
    if bad.any():
        row = int(bad.reshape(len(bad), -1).any(1).nonzero()[0])
        value = values[row][bad[row]].flatten()[0].item()
        kind = "NaN" if value != value else f"an infinite value (as {values.dtype})"
        raise ValueError(f"the {what} hold {kind}, first in example {first_row + row}")


@dataclass(frozen=True)
class Intake:
    """Turns fields as the user gave them into a batch."""

    inputs: InputForm
    likelihood: Likelihood
    dtype: torch.dtype
    rescaling: Rescaling = field(default_factory=Rescaling)

    def __call__(self, fields: Fields) -> Batch:
        if self.rescaling.units is None:
            targets = self.likelihood.targets(fields[-1], self.dtype)
        else:  # in float64, or a large offset would round the signal away
            exact = self.likelihood.targets(fields[-1].cpu(), torch.float64)
            targets = self.rescaling.units.standardise(exact).to(self.dtype)
        return self.rescaling.inputs(self.inputs(fields[:-1])), targets.to(self.inputs.device)


def scan(source: Source, intake: Intake, rows: int) -> tuple[Tensor, Tensor]:
    """Check every example. Returns the mean and variance of Gaussian targets, by column."""
    likelihood = intake.likelihood
    columns = likelihood.columns if isinstance(likelihood, Gaussian) else 0
    mean, squares, count = *torch.zeros(2, columns, dtype=torch.float64), 0
    parts = slices(len(source), rows)
    for part, fields in zip(parts, source.read(parts), strict=True):
        require_finite(fields[-1], "targets", part.start)
        inputs, targets = intake(fields)
        require_finite(targets, "targets", part.start)
        for x in inputs:
            require_finite(x, "inputs", part.start)
        if columns:
            values = fields[-1].to("cpu", torch.float64).reshape(-1, columns)
            variance, centre = torch.var_mean(values, 0, correction=0)
            share = len(values) / (count + len(values))
            squares = squares + variance * len(values) + (centre - mean).square() * count * share
            mean, count = mean + (centre - mean) * share, count + len(values)
    return mean, squares / max(count, 1)


class Data:
    def __init__(self, source: Source, intake: Intake, chunk_rows: int, mix_chunks: bool) -> None:
        """``mix_chunks`` makes each chunk a random sample, as BatchNorm needs of sorted data."""
        self._source, self._intake, self._mix_chunks = source, intake, mix_chunks
        self._converted = False
        self._chunks: list[Rows] = list(self._parts(chunk_rows))
        if mix_chunks and len(self._chunks) > 1:
            self._chunks = self._shuffled(chunk_rows, seed=0)
        self.resident: list[Batch] | None = None
        if isinstance(source, Columns) and not intake.inputs.overwritten:
            size = sum(f.numel() for f in source.fields) * intake.dtype.itemsize
            if size <= memory.HELD_DATA_BYTES:
                inputs, targets = intake(source.fields)
                fields = (*inputs, targets)
                # Autograd cannot save tensors that were made in inference mode.
                fields = tuple(f.clone() if f.is_inference() else f.contiguous() for f in fields)
                self._source, self._converted = Columns(fields), True
                self.resident = list(self.chunks())

    def _parts(self, rows: int) -> list[slice]:
        parts = slices(len(self._source), rows)
        if self._mix_chunks and len(parts) > 1 and parts[0].stop == 1:  # one row has no variance
            return self._parts(rows + 1)
        return parts

    def _shuffled(self, rows: int, seed: int) -> list[Rows]:
        order = torch.randperm(len(self._source), generator=torch.Generator().manual_seed(seed))
        return [order[part] for part in self._parts(rows)]

    def _read(self, batches: Iterable[Rows]) -> Iterator[Batch]:
        for fields in self._source.read(batches):
            yield (fields[:-1], fields[-1]) if self._converted else self._intake(fields)

    def chunks(self) -> Iterator[Batch]:
        """All the data once, the same on every call."""
        return iter(self.resident) if self.resident else self._read(self._chunks)

    def batches(self, batch_size: int, seed: int) -> Iterator[Batch]:
        """One shuffled epoch, in batches of near-equal size."""
        return self._read(self._shuffled(batch_size, seed))

    def batch_count(self, batch_size: int) -> int:
        return len(self._parts(batch_size))


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        hashed.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
