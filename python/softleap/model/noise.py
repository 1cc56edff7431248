"""The part of a likelihood that is sampled: how much each of its terms counts."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from softleap.mcmc.hyperparameters import Array, draw_noise


@dataclass(frozen=True)
class Noise:
    """The negative log likelihood is ``sum(factor * terms / sigma**2 + count * log(sigma))`` and a
    constant, with a term for each column of Gaussian targets. The defaults describe every other
    likelihood: one term, whose sigma stays 1. A sigma may have chains in front."""

    start: Array = field(default_factory=lambda: np.ones(1))
    is_inferred: bool = False
    factor: float = 1.0
    count: float = 0.0  # of the values in each column
    prior: tuple[float, Array] = field(default_factory=lambda: (1.0, np.zeros(1)))
    scale: Array | None = None  # the user's units over the samplers'

    def term_weights(self, sigma: Array) -> Array:
        return self.factor / sigma**2

    def nll(self, terms: Array, sigma: Array) -> Array:
        """Of all the data, in the user's units."""
        user = sigma if self.scale is None else sigma * self.scale
        each = terms * self.term_weights(sigma) + self.count * np.log(user * math.sqrt(2 * math.pi))
        return np.asarray(each.sum(-1))

    def redrawn(
        self, sigma: Array, terms: Array, rng: np.random.Generator, temperature: float
    ) -> Array:
        """The Gibbs step, given the terms on all the data."""
        if not self.is_inferred:
            return sigma
        if temperature == 0:
            return np.asarray(np.sqrt((2 * self.prior[1] + terms) / self.count))
        return draw_noise(rng, terms, self.count, self.prior, temperature)

    def marginal_energy(self, terms: Array) -> Array:
        """With an inferred sigma integrated out, up to a constant."""
        shape, rate = self.prior
        if self.is_inferred:
            return np.asarray(((shape + self.count / 2) * np.log(rate + terms / 2)).sum(-1))
        return np.asarray((terms * self.term_weights(self.start)).sum(-1))
