"""``keep_zeros=True``: the weights that are zero at the start stay so."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from softleap.model.network import Model


class KeptZeros:
    def __init__(self, model: Model) -> None:
        """Make it before the model moves. A matrix of nothing but zeros is an initialiser's."""
        matrices = (w for w in model.weights if w.ndim > 1)
        self._masks = [(w, w == 0) for w in matrices if 0 < w.count_nonzero() < w.numel()]

    def of_gradients(self) -> None:
        for weight, zeros in self._masks:
            assert weight.grad is not None
            weight.grad.masked_fill_(zeros, 0)

    @torch.no_grad()
    def of_weights(self, states: dict[Tensor, dict[str, Any]]) -> None:
        """Noise has moved them. A latent that was left would come back when its cutoff fell."""
        for weight, zeros in self._masks:
            weight.masked_fill_(zeros, 0)
            if (latent := states[weight].get("latent")) is not None:
                latent.masked_fill_(zeros, 0)
