"""``class_weight=`` and ``sample_weight=``. A weight multiplies a log likelihood."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from softleap.data.columns import as_column, numeric
from softleap.data.sources import READ_ROWS, Source
from softleap.model.intake import Intake
from softleap.model.likelihoods.base import Likelihood
from softleap.model.likelihoods.classes import Classifier

ClassWeight = str | Mapping[Any, float] | Sequence[float] | Tensor | None


def _checked(name: str, given: Any, count: int, of: str) -> Tensor:
    values = numeric(as_column(given), f"{name} values").to("cpu", torch.float64)
    if values.numel() != count or count not in values.shape:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but there are {count} {of}")
    if not (values.isfinite() & (values >= 0)).all() or not values.any():
        raise ValueError(f"{name} must be finite and at least 0, and not all 0")
    return values.flatten()


def with_sample_weight(source: Source, given: Any) -> Source:
    if given is None:
        return source
    weights = _checked("sample_weight", given, len(source), "examples")
    return replace(source, weights=weights if source.weights is None else weights * source.weights)


def resampled(source: Source, intake: Intake) -> tuple[Source, float] | None:
    """The examples, repeated in proportion to their weights, so that plain scores judge what a
    weighted fit aims at; and how many independent ones they are worth. None if the labels within
    an example differ in weight."""
    if source.weights is None and intake.class_weight is None:
        return source, len(source)
    weights, parts = torch.zeros(len(source), dtype=torch.float64), source.parts(READ_ROWS)
    for part, fields in zip(parts, source.read(parts), strict=True):
        batch = intake(fields, None if source.weights is None else source.weights[part])
        assert batch.weight is not None
        is_soft = intake.class_weight is not None and batch.target.is_floating_point()
        if is_soft or batch.weight.numel() != len(batch.target):
            return None
        weights[part] = batch.weight.flatten().cpu().double()
    if not weights.any():
        return None
    ends = (weights.cumsum(0) * len(source) / weights.sum()).round().long()
    counts = ends.diff(prepend=ends.new_zeros(1))
    return source.repeating(counts), len(source) ** 2 / float(counts.square().sum())


def class_weights(given: ClassWeight, likelihood: Likelihood) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(likelihood, Classifier):
        raise ValueError('class_weight= needs likelihood="categorical" or "bernoulli"')
    labels, totals = likelihood.labels, likelihood.totals
    assert totals is not None
    if isinstance(given, str):
        if given != "balanced":
            raise ValueError(f'class_weight must be "balanced", a dict or a list, not {given!r}')
        return (totals.sum() / (totals.count_nonzero() * totals)).where(totals > 0, 1.0)
    if hasattr(given, "to_dict"):  # a pandas Series by label, as value_counts makes
        by_label = given.to_dict()
        is_numbered = list(by_label) == list(range(len(labels))) and set(by_label) != set(labels)
        given = given if is_numbered else by_label
    if isinstance(given, Mapping):
        if unknown := [label for label in given if label not in labels]:
            raise ValueError(f"class_weight names {unknown}, but the classes are {labels[:20]}")
        given = [given.get(label, 1.0) for label in labels]
    return _checked("class_weight", given, len(labels), "classes")
