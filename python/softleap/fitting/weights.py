"""``class_weight=`` and ``sample_weight=``. A weight multiplies a log likelihood."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from softleap.data.columns import as_column, numeric
from softleap.data.sources import Source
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
    if isinstance(given, Mapping):
        if unknown := [label for label in given if label not in labels]:
            raise ValueError(f"class_weight names {unknown}, but the classes are {labels[:20]}")
        given = [given.get(label, 1.0) for label in labels]
    return _checked("class_weight", given, len(labels), "classes")
