"""Opens whatever softleap has stored."""

from __future__ import annotations

from torch import nn

from softleap._support import files
from softleap._support.files import FilePath
from softleap.fitting import checkpoint
from softleap.model.likelihoods.custom import Loss
from softleap.posterior import storage
from softleap.posterior.posterior import Posterior


def load(path: FilePath, model: nn.Module, *, likelihood: Loss | None = None) -> Posterior:
    """Open a saved posterior, or a fit's checkpoint as its result so far.

    ``model`` gives the architecture, the frozen parameters and the device, and is left as it was.
    A callable likelihood is not stored: pass it again if you want ``evaluate``.
    """
    if files.label(path)[0] == checkpoint.KIND:
        packed = checkpoint.read_result(path)
    else:
        packed = files.read(path, storage.KIND, storage.VERSION)
    return Posterior(storage.unpack(packed, path, model, likelihood))
