"""IHL-Adam and sparse Bayesian networks by ns-HMC, on fused C++ kernels for PyTorch."""

# First, so that the extension binds to torch's OpenMP runtime and loads no second one.
import torch  # noqa: F401

from softleap import kernels
from softleap.compression.compressed import Compressed
from softleap.compression.front import compress
from softleap.fitting.front import fit
from softleap.fitting.progress import Progress
from softleap.loading import load
from softleap.optim.ihl_adam import IHLAdam
from softleap.optim.nshmc import NSHMC
from softleap.optim.order import CostOrder, StagedOrder
from softleap.optim.stochastic_nshmc import StochasticNSHMC
from softleap.posterior.diagnostics import SamplingWarning
from softleap.posterior.posterior import Posterior
from softleap.posterior.prediction import Prediction
from softleap.priors import DoublePareto, Flat, Laplace, Normal, SpikeSlab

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
