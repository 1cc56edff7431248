"""A prior in the terms that kernels take."""

from __future__ import annotations

from enum import IntEnum
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from softleap.priors import DoublePareto, Flat, Laplace, Normal, Prior, SpikeSlab

Array = NDArray[np.float64]
Values = TypeVar("Values", float, Array)


class Force(IntEnum):
    """In the order of ``Force`` in csrc/rules/prior.hpp."""

    FLAT = 0
    NORMAL = 1
    LAPLACE = 2
    SPIKE_SLAB = 3
    DOUBLE_PARETO = 4
    SPRING = 5  # the ns-HMC paper's frozen force


_FORCES = {
    Flat: Force.FLAT,
    Normal: Force.NORMAL,
    Laplace: Force.LAPLACE,
    SpikeSlab: Force.SPIKE_SLAB,
    DoublePareto: Force.DOUBLE_PARETO,
}


def force_of(prior: Prior) -> Force:
    return _FORCES[type(prior)]


def energy_coefficient(force: ArrayLike, scale: ArrayLike, shape: ArrayLike) -> Array:
    """A prior's energy per unit of the statistic that the ``ENERGY`` rule sums."""
    power = 1.0 + np.equal(force, Force.NORMAL)
    coefficient = np.power(scale, -power)
    return np.where(np.equal(force, Force.DOUBLE_PARETO), np.add(shape, 1.0), coefficient)


def dead_zone(scale: Values, inclusion: Values) -> Values:
    """The soft threshold that gives a spike-and-slab prior this inclusion probability."""
    return scale * (1.0 / inclusion - 1.0)
