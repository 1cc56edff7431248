"""Gibbs steps for the hyperparameters that a prior leaves as ``None``.

Each tensor has its own: ``scale ~ InvGamma(2, hyper_scale)`` (for ``Normal``, ``scale**2 ~
InvGamma(2, hyper_scale**2)``) and ``inclusion ~ Beta(1, rarity)``. The conditionals depend on
the weights only through the sums of the ``ENERGY`` kernel, and broadcast over NumPy arrays.
A temperature divides the energy of the weights, not the hyperpriors or normalising constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from softleap.kernels.force import dead_zone, energy_coefficient, force_of
from softleap.priors import Flat, Normal, Prior, SpikeSlab

Array = NDArray[np.float64]

HYPER_SHAPE = 2.0


def fan_in_scale(shape: Sequence[int]) -> float:
    """The default ``hyper_scale``: the size of weight that keeps a layer's output near 1."""
    return 1.0 / math.sqrt(max(1, math.prod(shape[1:])))


def draw_inverse_gamma(rng: np.random.Generator, shape: ArrayLike, rate: ArrayLike) -> Array:
    """Independent ``InvGamma(shape, rate)`` draws, one for each element of ``rate``."""
    rates: Array = np.asarray(rate, dtype=np.float64)
    return rates / rng.standard_gamma(np.asarray(shape), size=rates.shape)


def draw_noise(
    rng: np.random.Generator,
    squared_errors: Array,
    count: float,
    hyperprior: tuple[float, ArrayLike],
    temperature: float = 1.0,
) -> Array:
    """A Gaussian likelihood's sigma, given ``sigma**2 ~ InvGamma(*hyperprior)``.

    The temperature divides the whole likelihood, so sigma stays at the size of the residuals.
    """
    shape, rate = hyperprior
    rate = np.asarray(rate) + squared_errors / (2 * temperature)
    return np.sqrt(draw_inverse_gamma(rng, shape + count / (2 * temperature), rate))


class Hyperparameters:
    """The scale and inclusion of each tensor's prior in each chain, as (tensors, chains) arrays."""

    def __init__(
        self,
        priors: Sequence[Prior],
        sizes: Sequence[int],
        hyper_scales: Sequence[float],
        chains: int = 1,
        rarities: Sequence[float] = (1.0,),
    ) -> None:
        def column(values: Sequence[float]) -> Array:
            return np.repeat(np.array(values, dtype=np.float64).reshape(-1, 1), chains, axis=1)

        scales = [getattr(prior, "scale", 1.0) for prior in priors]
        inclusions = [getattr(prior, "inclusion", 1.0) for prior in priors]
        self.infers_scale = column([scale is None for scale in scales]) > 0
        self.infers_inclusion = column([inclusion is None for inclusion in inclusions]) > 0
        self.scale = column([s or h for s, h in zip(scales, hyper_scales, strict=True)])
        self._rarity = column(rarities)
        given = column([inclusion or 0.0 for inclusion in inclusions])
        self.inclusion = np.where(self.infers_inclusion, 1 / (1 + self._rarity), given)
        self.shape = column([getattr(prior, "shape", 1.0) for prior in priors])

        self._flat, self._normal, self._sparse = (
            column([isinstance(prior, kind) for prior in priors]) > 0
            for kind in (Flat, Normal, SpikeSlab)
        )
        self._force = column([force_of(prior) for prior in priors])
        self._sizes = column(sizes)
        # Laplace and Normal share one form: energy = statistic / scale**power.
        self._power = 1.0 + self._normal
        self._hyper_rate = column(hyper_scales) ** self._power
        self._known_scales, self._known = b"", (self.scale, self.scale)
        self._any_scale = bool(self.infers_scale.any())
        self._any_inclusion = bool(self.infers_inclusion.any())

    @property
    def kernel_settings(self) -> Array:
        """The settings of the ``ENERGY`` kernel."""
        return self._for_scales()[0]

    @property
    def threshold(self) -> Array:
        """Half the width of the latent's dead zone; 0 for priors without a spike."""
        return dead_zone(self.scale, self.inclusion)

    @property
    def coefficient(self) -> Array:
        """The prior's energy per unit of its statistic."""
        return self._for_scales()[1]

    def _for_scales(self) -> tuple[Array, Array]:
        """Kept while the scales stay the same: it would be much of a small model's transition."""
        if (scales := self.scale.tobytes()) != self._known_scales:
            settings = np.empty((*self.scale.shape, 3))
            settings[..., 0], settings[..., 1] = self._force, self.scale
            settings[..., 2] = self.shape
            self._known = settings, energy_coefficient(self._force, self.scale, self.shape)
            self._known_scales = scales
        return self._known

    def information(self, temperature: float = 1.0) -> Array:
        """About the mean squared slope of each prior: the curvature it lends to the posterior."""
        return np.where(self._flat, 0.0, self.scale**-2.0 * temperature ** (-2.0 / self._power))

    def draw(
        self, rng: np.random.Generator, statistic: Array, nonzero: Array, temperature: float = 1.0
    ) -> None:
        """Redraw what is inferred, given the weights. Latents must be rebuilt afterwards."""
        if self._any_scale:
            shape, rate = self._scale_conditional(statistic / temperature, nonzero)
            drawn = draw_inverse_gamma(rng, shape, rate) ** (1.0 / self._power)
            np.copyto(self.scale, drawn, where=self.infers_scale & np.isfinite(drawn))
        if self._any_inclusion:
            drawn = rng.beta(1.0 + nonzero, self._rarity + self._sizes - nonzero)
            np.copyto(self.inclusion, drawn, where=self.infers_inclusion)

    def marginal_energy(self, statistic: Array, nonzero: Array) -> Array:
        """The prior's energy with an inferred scale integrated out, up to a constant."""
        shape, rate = self._scale_conditional(statistic, nonzero)
        return np.where(self.infers_scale, shape * np.log(rate), self.coefficient * statistic)

    def _scale_conditional(self, statistic: Array, nonzero: Array) -> tuple[Array, Array]:
        count = np.where(self._sparse, nonzero, self._sizes)
        return HYPER_SHAPE + count / self._power, self._hyper_rate + statistic
