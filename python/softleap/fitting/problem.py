"""A model, data and a likelihood, checked against each other and in the samplers' units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from softleap._support import memory
from softleap.data.batch import Batch
from softleap.model.intake import Data
from softleap.model.likelihoods.base import Likelihood
from softleap.model.network import Model
from softleap.model.noise import Noise
from softleap.model.rescaling import Rescaling
from softleap.posterior.store import NOISE, DrawStore, Slot, draw_bytes
from softleap.priors import Prior, SpikeSlab


@dataclass(frozen=True)
class Problem:
    model: Model
    data: Data
    sample: Data  # a random one of the training data, held in memory
    noise: Noise
    user_priors: dict[str, Prior]
    held_out: Data | None = None
    pretrained: frozenset[str] = frozenset()
    chose_held_out: bool = False  # the fit did, and not the user
    whole: Data | None = None  # with the held-out rows, if the last steps may train on them

    @property
    def examples(self) -> int:
        return (self.whole or self.data).size

    @property
    def likelihood(self) -> Likelihood:
        return self.data.intake.likelihood

    @property
    def rescaling(self) -> Rescaling:
        return self.data.intake.rescaling

    def terms(self, batch: Batch) -> Tensor:
        """At the model's present weights."""
        return self.likelihood.terms(self.model(batch.inputs), batch)

    def with_fixed_data(self) -> Problem:
        """With one reading of random data, since an exact energy must be deterministic."""
        if not self.data.source.random:
            return self
        source = self.data.source.held('the data set is random and method="exact" needs it fixed')
        return replace(self, data=self.data.over(source))

    @property
    def slots(self) -> dict[str, Slot]:
        gated = self.rescaling.gates.readers if self.rescaling.gates else []
        slots = {
            s.name: Slot(tuple(s.value.shape), isinstance(s.prior, SpikeSlab) or s.name in gated)
            for s in self.model.sampled
            if s.name in self.user_priors
        }
        return slots if self.noise.scale is None else {**slots, NOISE: Slot(self.noise.start.shape)}

    def new_store(self, chains: int, draws: int, zeros: float = 0.0) -> DrawStore:
        """Room for the draws, or a MemoryError. ``zeros`` is their expected share. It takes
        weights and a sigma in the samplers' units, and holds them in the user's."""
        dtype = self.model.dtype
        return DrawStore(self.slots, chains, draws, dtype, zeros=zeros, convert=self._to_user)

    def store_of(self, chains: Sequence[tuple[Sequence[Tensor], Any]]) -> DrawStore:
        """One draw for each pair of weights and sigma."""
        store = self.new_store(len(chains), 1)
        for chain, (weights, sigma) in enumerate(chains):
            store.append(chain, weights, torch.from_numpy(sigma))
        return store.rectangle()[0]

    def _to_user(self, weights: list[Tensor], noise: Tensor | None) -> list[Tensor]:
        named = {s.name: weight for s, weight in zip(self.model.sampled, weights, strict=True)}
        values = list(self.model.padding.restored(self.rescaling.to_user(named)).values())
        if self.noise.scale is None:
            return values
        sigma = torch.from_numpy(self.noise.start) if noise is None else noise
        return [*values, (sigma * torch.from_numpy(self.noise.scale)).expand(len(weights[0]), -1)]

    def affordable_draws(self, chains: int, wanted: int, zeros: float = 0.0) -> int:
        each = chains * draw_bytes(self.slots, self.model.dtype, zeros)
        return max(1, min(wanted, int(memory.DEFAULT_DRAWS_BYTES / each)))
