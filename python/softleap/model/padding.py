"""Hold an embedding's ``padding_idx`` row fixed, as training by gradients does.

Torch gives that row no gradient, so a sampler would let it wander under its prior while the model
still reads it. Instead the model reads a constant, and each stored draw gets that constant back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _pad(row: Tensor, layer: nn.Embedding, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    tokens = args[0] if args else kwargs["input"]
    return torch.where((tokens == layer.padding_idx)[..., None], row, output)


class Padding:
    """A table that another layer shares is left alone: that layer trains its row."""

    def __init__(self, model: nn.Module) -> None:
        names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
        owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
        self._rows: dict[str, tuple[int, Tensor]] = {}
        for layer in model.modules():
            if not isinstance(layer, nn.Embedding) or layer.padding_idx is None:
                continue
            is_plain = type(layer).forward is nn.Embedding.forward
            if is_plain and id(layer.weight) in names and owners[id(layer.weight)] == 1:
                row = layer.weight[layer.padding_idx].detach().clone()
                self._rows[names[id(layer.weight)]] = layer.padding_idx, row
                hook = partial(_pad, row)
                layer.register_forward_hook(hook, prepend=True, with_kwargs=True)

    def restored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights with their padding rows back. They may have a leading draw dimension."""
        restored = dict(weights)
        for name, (index, row) in self._rows.items():
            restored[name] = weights[name].clone()
            restored[name][..., index, :] = row
        return restored
