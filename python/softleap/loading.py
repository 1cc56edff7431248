"""Opens whatever softleap has stored."""

from __future__ import annotations

from typing import Any

from torch import nn

from softleap._support import files
from softleap._support.files import FilePath
from softleap.compression import storage as compressed_storage
from softleap.compression.compressed import Compressed
from softleap.fitting import checkpoint
from softleap.model.likelihoods.custom import Loss
from softleap.posterior import storage
from softleap.posterior.posterior import Posterior


def load(path: FilePath, model: nn.Module, *, likelihood: Loss | None = None) -> Any:
    """Open a saved posterior, a fit's checkpoint as its result so far, or a compressed module.

    The result is a ``Posterior``, or for the last a ``Compressed``: only the file says which.
    ``model`` gives the architecture, the frozen parameters and the device, and is left as it was.
    A callable likelihood is not stored: pass it again if you want ``evaluate``.
    """
    kind = files.label(path)[0]
    if kind == compressed_storage.KIND:
        if likelihood is not None:
            raise TypeError(f"{path} is a compressed module, which takes no likelihood")
        return Compressed(*compressed_storage.load(path, model))
    if kind == checkpoint.KIND:
        packed = checkpoint.read_result(path)
    else:
        packed = files.read(path, storage.KIND, storage.VERSION)
    return Posterior(storage.unpack(packed, path, model, likelihood))
