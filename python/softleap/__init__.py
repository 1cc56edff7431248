"""IHL-Adam and sparse Bayesian networks by ns-HMC, on fused C++ kernels for PyTorch."""

import importlib
from typing import TYPE_CHECKING

# First, so that the extension binds to torch's OpenMP runtime and loads no second one.
import torch  # noqa: F401

from softleap import kernels
from softleap.optim.ihl_adam import IHLAdam
from softleap.optim.nshmc import NSHMC
from softleap.optim.order import CostOrder, StagedOrder
from softleap.optim.stochastic_nshmc import StochasticNSHMC
from softleap.priors import DoublePareto, Flat, Laplace, Normal, SpikeSlab

if TYPE_CHECKING:
    from softleap.compression.compressed import Compressed
    from softleap.compression.front import compress
    from softleap.fitting.front import fit
    from softleap.fitting.progress import Progress
    from softleap.loading import load
    from softleap.posterior.diagnostics import SamplingWarning
    from softleap.posterior.posterior import Posterior
    from softleap.posterior.prediction import Prediction

__version__ = "0.1.0"

__all__ = [
    "NSHMC",
    "Compressed",
    "CostOrder",
    "DoublePareto",
    "Flat",
    "IHLAdam",
    "Laplace",
    "Normal",
    "Posterior",
    "Prediction",
    "Progress",
    "SamplingWarning",
    "SpikeSlab",
    "StagedOrder",
    "StochasticNSHMC",
    "compress",
    "fit",
    "kernels",
    "load",
]

# Imported when first used, so that a user of the optimizers does not wait for them.
_HOMES = {
    "Compressed": "softleap.compression.compressed",
    "compress": "softleap.compression.front",
    "fit": "softleap.fitting.front",
    "Progress": "softleap.fitting.progress",
    "load": "softleap.loading",
    "SamplingWarning": "softleap.posterior.diagnostics",
    "Posterior": "softleap.posterior.posterior",
    "Prediction": "softleap.posterior.prediction",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'softleap' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
