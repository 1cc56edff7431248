"""The change from the user's units to the samplers', and back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from softleap.model import models
from softleap.model.features import Features, find_features
from softleap.model.likelihoods import Gaussian, Likelihood
from softleap.model.models import Inputs
from softleap.model.sampled import Sampled
from softleap.model.units import Units, find_units

_LEEWAY = 3.0  # in the log of a squared size: training can leave weights four times larger


@dataclass(frozen=True)
class Rescaling:
    features: Features | None = None
    units: Units | None = None  # of Gaussian targets

    def inputs(self, given: Inputs) -> Inputs:
        return given if self.features is None else (self.features.standardise(given[0]),)

    def to_user(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted = dict(weights)
        for change in (self.features, self.units):
            converted |= change.to_user(converted) if change else {}
        return converted

    def to_internal(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted = dict(weights)
        for change in (self.units, self.features):
            converted |= change.to_internal(converted) if change else {}
        return converted


def _run(model: nn.Module, inputs: Inputs) -> Tensor:
    output: Tensor = model(*(x.clone() for x in inputs))
    return output


def choose_rescaling(
    model: nn.Module,
    sampled: Sequence[Sampled],
    likelihood: Likelihood,
    inputs: Inputs,
    target_moments: tuple[Tensor, Tensor],
) -> Rescaling:
    """``inputs`` are a random sample of the data."""
    probe = tuple(x[: models.PROBE_ROWS] for x in inputs)
    footprint = models.watch(model, probe)
    features = find_features(model, sampled, inputs, footprint.input_readers)
    if not isinstance(likelihood, Gaussian):
        return Rescaling(features)
    probe = Rescaling(features).inputs(probe)
    in_order = sorted(sampled, key=lambda s: footprint.last_use.get(id(s.value), 0))
    with models.restoring([s.value for s in sampled]):
        models.perturb([s.value for s in sampled], spread=0.3)
        units = find_units(
            lambda: _run(model, probe).reshape(-1, likelihood.columns),
            in_order[::-1],
            *target_moments,
        )
    return Rescaling(features, units)


def _reads_user_units(
    features: Features, weights: Mapping[str, Tensor], backbone: Collection[str]
) -> bool:
    """Whether a backbone's first layer has a natural size once its inputs are standardised."""

    def oddness(values: Mapping[str, Tensor]) -> float:
        rows = torch.cat([values[name] for name in features.readers])
        return abs(float(rows.square().sum(1).mean().log()))

    is_trained = all(name in backbone for name in features.readers)
    return is_trained and oddness(features.to_internal(weights)) < oddness(weights) + _LEEWAY


@torch.no_grad()
def set_start(
    model: nn.Module,
    rescaling: Rescaling,
    likelihood: Likelihood,
    inputs: Inputs,
    targets: Tensor,
    backbone: Collection[str],
) -> None:
    """Keep a trained model's predictions, and a backbone's features. Fresh weights have no units,
    so they stay as they are.

    ``inputs`` are in the user's units and ``targets`` in the samplers'.
    """
    if rescaling.features is None and rescaling.units is None:
        return
    as_trained, as_fresh = _run(model, inputs), _run(model, rescaling.inputs(inputs))
    live = dict(model.named_parameters())
    if rescaling.features is not None and _reads_user_units(rescaling.features, live, backbone):
        models.assign(model, rescaling.features.to_internal(live))
        as_fresh, rescaling = as_trained, Rescaling(None, rescaling.units)
    if isinstance(likelihood, Gaussian):
        assert rescaling.units is not None
        targets = targets.cpu()
        error, fresh_error = (
            (output - targets).square().mean() / targets.square().mean()
            for output in (rescaling.units.standardise(as_trained), as_fresh.cpu())
        )
        # Fresh weights may explain a little by luck; a weak model is known by its output's size.
        trained = error < fresh_error and error < (0.95 if fresh_error > 10 else 0.5)
        if not trained:  # it may have been trained on other targets
            for name in rescaling.units.head:
                live[name].div_(as_fresh.square().mean().sqrt().clamp_min(1))
    else:
        gain = likelihood.nll(as_fresh, targets) - likelihood.nll(as_trained, targets)
        trained = gain > 0.1 * len(targets)
    if trained:
        models.assign(model, rescaling.to_internal(live))
