"""The change from the user's units to the samplers', and back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softleap.data.batch import Batch, Inputs
from softleap.model import head, models, probes
from softleap.model.features import Features, find_features
from softleap.model.gates import GATE, Gates
from softleap.model.likelihoods.base import Likelihood
from softleap.model.likelihoods.custom import Custom
from softleap.model.likelihoods.gaussian import Gaussian
from softleap.model.network import Model
from softleap.model.units import Units, find_units

_LEEWAY = 3.0  # in the log of a squared size: training can leave weights four times larger
_SEARCHED_ROWS = 256


@dataclass(frozen=True)
class Rescaling:
    features: Features | None = None
    units: Units | None = None  # of Gaussian targets
    outputs: Units | None = None  # of the last layers, under a callable likelihood
    gates: Gates | None = None

    def inputs(self, given: Inputs) -> Inputs:
        return given if self.features is None else (self.features.standardise(given[0]),)

    def to_user(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted = dict(weights)
        for change in (self.gates, self.features, self.units, self.outputs):
            converted |= change.to_user(converted) if change else {}
        if self.gates is not None:
            del converted[GATE]
        return converted

    def to_internal(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted = dict(weights)
        for change in (self.outputs, self.units, self.features, self.gates):
            converted |= change.to_internal(converted) if change else {}
        return converted


def choose_rescaling(
    model: Model,
    likelihood: Likelihood,
    sample: Batch,
    *,
    of_outputs: bool = True,
    of_inputs: bool = False,
) -> Rescaling:
    """``sample`` is a random one of the data, in the user's units."""
    found = Rescaling(find_features(model, sample.inputs, always=of_inputs))
    if isinstance(likelihood, Gaussian):
        assert likelihood.moments is not None
        probe = found.inputs(model.probe)
        in_order = sorted(model.sampled, key=lambda s: model.footprint.last_use.get(id(s.value), 0))
        with models.restoring(model.weights):
            probes.perturb(model.weights, spread=0.3)
            units = find_units(
                lambda: model(probe).reshape(-1, likelihood.columns),
                in_order[::-1],
                *likelihood.moments[:2],
            )
        return replace(found, units=units)
    if isinstance(likelihood, Custom) and of_outputs and head.are_unusual(sample.target):
        few = sample.take(slice(min(_SEARCHED_ROWS, model.chunk_rows)))._replace(weight=None)
        inputs = found.inputs(few.inputs)
        outputs = head.rescale_outputs(
            model, lambda: likelihood.terms(model(inputs), few)[0], few.target[0].numel()
        )
        return replace(found, outputs=outputs)
    return found


def _reads_user_units(
    features: Features, weights: Mapping[str, Tensor], pretrained: Collection[str]
) -> bool:
    """Whether a trained first layer has a natural size once its inputs are standardised."""

    def oddness(values: Mapping[str, Tensor]) -> float:
        rows = torch.cat([values[name] for name in features.readers])
        return abs(float(rows.square().sum(1).mean().log()))

    is_trained = all(name in pretrained for name in features.readers)
    return is_trained and oddness(features.to_internal(weights)) < oddness(weights) + _LEEWAY


@torch.no_grad()
def set_start(
    model: Model,
    rescaling: Rescaling,
    likelihood: Likelihood,
    batch: Batch,
    pretrained: Collection[str],
) -> None:
    """Keep a trained model's predictions, and a trained body's features. Fresh weights have no
    units, so they stay as they are. ``batch`` is in the samplers' units."""
    if not any(vars(rescaling).values()):
        return
    live = {s.name: s.value for s in model.sampled}
    converted = [
        value.to(live[name], copy=True) for name, value in rescaling.to_internal(live).items()
    ]
    if rescaling.features is not None and _reads_user_units(rescaling.features, live, pretrained):
        models.assign(model.module, rescaling.features.to_internal(live))
    with models.restoring(model.weights):
        models.assign(model.module, dict(zip(live, converted, strict=True)))
        loss = likelihood.terms(model(batch.inputs), batch).sum()
    as_fresh = model(batch.inputs)
    fresh_loss = likelihood.terms(as_fresh, batch).sum()
    if rescaling.units is None:
        trained = fresh_loss - loss > 0.1 * len(batch.target)
    else:
        size = likelihood.terms(torch.zeros_like(as_fresh), batch).sum()
        # Fresh weights may explain a little by luck; a weak model is known by its output's size.
        trained = loss < fresh_loss and loss < size * (0.95 if fresh_loss > 10 * size else 0.5)
        if not trained:  # it may have been trained on other targets
            for name in rescaling.units.head:
                live[name].div_(as_fresh.square().mean().sqrt().clamp_min(1))
    if trained:
        models.assign(model.module, dict(zip(live, converted, strict=True)))
