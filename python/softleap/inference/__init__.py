"""From a model and data to a posterior."""

from softleap.inference.diagnostics import SamplingWarning
from softleap.inference.fitting import fit
from softleap.inference.posterior import Posterior, load
from softleap.inference.prediction import Prediction
from softleap.inference.summary import Summary

__all__ = ["Posterior", "Prediction", "SamplingWarning", "Summary", "fit", "load"]
