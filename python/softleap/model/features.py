"""Standardise a table of inputs whose columns are in wildly different units.

One prior scale per tensor would shrink away the large coefficient of a feature in small units,
and a column like "year" ties its weight to the bias. Where linear layers read the table, the
samplers see standardised columns, and those layers absorb the change in each stored draw.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softleap.data.batch import Inputs
from softleap.model import models, probes
from softleap.model.network import Model
from softleap.model.outputs import leaves_of

# Inputs within these bounds are in usable units already, and are left exactly as they are.
_WIDEST, _NARROWEST, _MAX_RATIO, _MAX_CENTRE = 50.0, 0.5, 30.0, 5.0
_MIN_SHARING = 16


@dataclass(frozen=True)
class Features:
    """``internal = (user - centre) / scale``; readers map each weight to its bias, if centred."""

    scale: Tensor
    centre: Tensor
    readers: dict[str, str | None]

    def standardise(self, table: Tensor) -> Tensor:
        return (table - self.centre.to(table)).div_(self.scale.to(table))

    def to_user(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The changed tensors, in float64 on the CPU. They may have a leading draw dimension."""
        changed = {name: weights[name].cpu() / self.scale for name in self.readers}
        for name, bias in self.readers.items():
            if bias is not None:
                changed[bias] = weights[bias].cpu() - changed[name] @ self.centre
        return changed

    def to_internal(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return replace(self, scale=1 / self.scale, centre=-self.centre / self.scale).to_user(
            weights
        )


def _ranges(table: Tensor) -> Tensor:
    """Where many columns have one range, as pixels do, those that rarely light up share it."""
    low, high = table.aminmax(dim=0)
    lit = high > low
    if not lit.any():
        return high - low
    floor, top = low[lit].mode().values, high[lit].mode().values
    if ((low == floor) & (high == top)).sum() >= _MIN_SHARING:
        high = torch.where(low == floor, high.maximum(top), high)
    return high - low


def _is_usable(ranges: Tensor, mean: Tensor) -> bool:
    varying = ranges[ranges > 0]
    if not len(varying):
        return True
    alike = _NARROWEST <= varying.max() <= min(_WIDEST, _MAX_RATIO * float(varying.min()))
    return bool(alike and (mean.abs() <= (2 * ranges).clamp_min(_MAX_CENTRE)).all())


def _absorbs(model: Model, readers: dict[str, str | None], like: Tensor) -> bool:
    """Whether these layers are all that reads the table, tried on a made-up change of units."""
    scale = 1 + torch.rand(like.shape[1], dtype=torch.float64)
    trial = Features(scale, scale * all(readers.values()), readers)
    table, live = torch.randn_like(like), {s.name: s.value for s in model.sampled}

    def run(x: Tensor) -> Tensor:
        return torch.cat([t.flatten() for t in leaves_of(model((x,)))])

    with models.restoring(list(live.values())):
        probes.perturb(live.values(), spread=0.3)
        internal = run(trial.standardise(table))
        models.assign(model.module, trial.to_user(live))
        return bool((run(table) - internal).abs().max() <= 1e-3 * internal.abs().max())


def find_features(model: Model, inputs: Inputs, always: bool = False) -> Features | None:
    """``inputs`` are a random sample of the data. ``always`` standardises usable ones too."""
    table, reads = inputs[0], model.footprint.input_readers
    if len(inputs) > 1 or table.ndim != 2 or not table.is_floating_point():
        return None
    by_id = {id(s.value): s for s in model.sampled}
    if not reads or any(key not in by_id or by_id[key].has_fixed_scale for key in reads):
        return None
    values = table.to("cpu", torch.float64)
    variance, mean = torch.var_mean(values, 0, correction=0)
    ranges = _ranges(values)
    if not always and _is_usable(ranges, mean):
        return None

    centred = all(bias in by_id and by_id[bias].may_shift for bias in reads.values())
    readers = {by_id[w].name: by_id[b].name if centred else None for w, b in reads.items()}
    if not _absorbs(model, readers, table[:16]):
        return None
    centre = mean * (ranges > 0) * centred
    # The deviation alone would blow up a column that is nearly always the same.
    scale = (variance + (mean - centre).square()).sqrt().maximum(ranges / 6)
    rounded = (part.to(table.dtype).double() for part in (scale.where(scale > 0, 1.0), centre))
    return Features(next(rounded), next(rounded), readers)
