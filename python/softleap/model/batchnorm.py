"""BatchNorm: batch statistics while sampling, and running statistics of its own for each draw."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from softleap._support.torch_private import BatchNorm
from softleap.data.batch import Inputs
from softleap.model.calls import Call

_STATISTICS = ("running_mean", "running_var")


def live_layers(model: nn.Module) -> dict[str, BatchNorm]:
    """The layers whose statistics follow the weights. A frozen layer keeps its own."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm)
        and layer.running_mean is not None
        and (not layer.affine or any(p.requires_grad for p in layer.parameters()))
    }


def statistics(layers: dict[str, BatchNorm]) -> dict[str, Tensor]:
    return {
        f"{name}.{kind}".lstrip("."): getattr(layer, kind)
        for name, layer in layers.items()
        for kind in _STATISTICS
    }


def use_batch_statistics(layers: Iterable[BatchNorm], on: bool) -> None:
    """Without tracking, training mode is a pure function of the weights and the batch."""
    for layer in layers:
        layer.training = on
        layer.track_running_stats = not on


def recalibrate(model: nn.Module, call: Call, chunks: Iterable[Inputs]) -> None:
    """Set the running statistics to the mean over the chunks, which are random and equal."""
    layers = live_layers(model)
    momenta = [layer.momentum for layer in layers.values()]
    for layer in layers.values():
        layer.reset_running_stats()
        layer.momentum, layer.training = None, True
    try:
        with torch.no_grad():
            for inputs in chunks:
                call(model, inputs)
    finally:
        for layer, momentum in zip(layers.values(), momenta, strict=True):
            layer.momentum, layer.training = momentum, False
