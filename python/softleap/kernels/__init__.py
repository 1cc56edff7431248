"""The kernels themselves, in place on flat NumPy arrays or tensors."""

from softleap.kernels import rules
from softleap.kernels.flat import (
    draw_momentum_,
    energy,
    ihl_adam_,
    keep_or_restore_,
    leapfrog_,
    lift_,
    metropolis_,
    soft_threshold_,
)
from softleap.kernels.launcher import backend_for, launch
from softleap.kernels.stochastic import stochastic_step_

__all__ = [
    "backend_for",
    "draw_momentum_",
    "energy",
    "ihl_adam_",
    "keep_or_restore_",
    "launch",
    "leapfrog_",
    "lift_",
    "metropolis_",
    "rules",
    "soft_threshold_",
    "stochastic_step_",
]
