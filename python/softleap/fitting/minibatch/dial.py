"""One number that sets all of a tuned chain's regularisation, and how held-out rows turn it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from softleap.fitting.minibatch.plan import Plan, growth
from softleap.fitting.minibatch.settings import SETTINGS
from softleap.model.sampled import Sampled
from softleap.priors import Normal, SpikeSlab


@dataclass(frozen=True)
class Dial:
    plan: Plan
    value: float

    def turned(self, overfit: float) -> Dial:
        if not math.isfinite(overfit):
            return self
        usual = 1 if self.plan.trained_lrs else SETTINGS.usual_dial
        turn = math.exp(SETTINGS.gain * min(max(overfit, -1), 1))
        value = self.value * turn * (usual / self.value) ** SETTINGS.leak
        return replace(self, value=min(max(value, 1), SETTINGS.most_dial))

    @property
    def temperature(self) -> float:
        if self.plan.temperature is not None:
            return self.plan.temperature
        return min(SETTINGS.temperature * self.value**2, SETTINGS.most_temperature)

    @property
    def prior_scale(self) -> float:
        return self._widest / self.value

    @property
    def _widest(self) -> float:
        return SETTINGS.prior_scale * growth(self.plan.sparsity)

    @property
    def decay(self) -> float:
        """It shrinks the outputs, which calibration undoes for logits but not for a regression."""
        decay = SETTINGS.decay * (self.value if self.plan.has_logits else 0.5)
        return decay * SETTINGS.most_lr / max(self.plan.lr, SETTINGS.most_lr)  # it acts times lr

    def lr_of(self, sampled: Sampled) -> float:
        """A unit adds up the steps of all its inputs, so wide layers take shorter ones. Trained
        weights are regularised by staying where they are."""
        plan, trained = self.plan, self.plan.trained_lrs.get(sampled.name)
        lr = plan.lr if trained is None else trained
        if plan.obeys_lr or not plan.is_tuned:
            return lr
        lr *= min(sampled.hyper_scale * math.sqrt(SETTINGS.narrow_fan_in), 1)
        return lr if trained is None else lr / self.value

    def options_of(self, sampled: Sampled) -> dict[str, Any]:
        """For the tensor's group in the optimizer. A scale that the user gave is left alone."""
        prior, is_trained = sampled.prior, sampled.name in self.plan.trained_lrs
        is_weight = sampled.value.ndim > 1 or isinstance(prior, SpikeSlab)
        is_open = getattr(prior, "scale", 0) is None and (is_weight or is_trained)
        if is_open and is_trained and not self.plan.temperature:
            prior = Normal(SETTINGS.trained_scale)
        elif is_open:
            scale = self._widest if is_trained else self.prior_scale
            prior = replace(prior, scale=scale)  # type: ignore[call-arg]
        decay = self.decay if is_open and not is_trained else 0.0
        return {
            "prior": prior.to_plain(),
            "temperature": (self.plan.temperature or 0.0) if is_trained else self.temperature,
            "prune_decay": decay,
            "weight_decay": decay,
        }

    def describe(self, tensors: list[Sampled]) -> dict[str, float]:
        is_set = any(self.options_of(sampled)["weight_decay"] for sampled in tensors)
        return {"dial": self.value} | (
            {"decay": self.decay, "prior scale": self.prior_scale} if is_set else {}
        )
