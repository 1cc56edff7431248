"""Gives a callable likelihood's network outputs of the size that it asks for.

Only the callable knows what its targets mean, so they cannot be standardised. Instead each last
linear layer's output is multiplied and shifted, by amounts that minimising the loss shows, and
that layer absorbs them in each stored draw.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from softleap.model.network import Model
from softleap.model.search import settle
from softleap.model.units import Units

_USUAL_SIZES = 0.05, 20.0  # outputs within these need no help
_MOST_OUTPUTS = 16


def are_unusual(targets: Tensor) -> bool:
    """Whether the search is worth its time."""
    values = targets.double().reshape(len(targets), -1).abs().amax(0)
    low, high = _USUAL_SIZES
    return bool(((values > high) | ((values < low) & (values > 0))).any())


@contextmanager
def _hooked(layers: Sequence[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for place, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_hook(partial(hook, place)))
        yield


def _last_layers(model: Model, loss: Callable[[], Tensor]) -> dict[nn.Linear, Tensor]:
    """The linear layers that run once and feed no other, with their outputs."""
    layers = [m for m in model.module.modules() if type(m) is nn.Linear]
    calls: list[tuple[int, Tensor, Tensor]] = []
    with torch.enable_grad(), _hooked(layers, lambda i, _, x, y: calls.append((i, x[0], y))):
        loss()
        fed = [x.sum() for _, x, _ in calls if x.requires_grad]
    by_id, found = {id(s.value): s for s in model.sampled}, {}
    for place, _, output in calls[-_MOST_OUTPUTS:]:
        layer = layers[place]
        weight, bias = by_id.get(id(layer.weight)), by_id.get(id(layer.bias))
        if weight is None or bias is None or weight.has_fixed_scale or not bias.may_shift:
            continue
        is_last = (
            not fed or torch.autograd.grad(fed, output, None, True, allow_unused=True)[0] is None
        )
        if is_last and sum(place == other for other, _, _ in calls) == 1:
            found[layer] = output.detach()
    return found if sum(layer.out_features for layer in found) <= _MOST_OUTPUTS else {}


def _search(outputs: dict[nn.Linear, Tensor], loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """For each output: how far the rows' own best values lie from the best constant, and that."""
    layers, like = list(outputs), next(iter(outputs.values()))
    widths = [layer.out_features for layer in layers]

    def loss_at(values: Tensor) -> Tensor:
        parts = values.to(like).split(widths, -1)
        with _hooked(layers, lambda place, _, x, y: parts[place].expand_as(y).clone()):
            return loss()

    offset, found = settle(loss_at, like.new_zeros(sum(widths)))
    scale = torch.ones_like(offset)
    same_rows = all(output.shape[:-1] == like.shape[:-1] for output in outputs.values())
    for column, alone in enumerate(torch.eye(len(offset)).to(like)):
        if found[column] and same_rows:
            moves, settled = settle(
                lambda move: loss_at(offset + move * alone),  # noqa: B023
                like.new_zeros((*like.shape[:-1], 1)),
            )
            if settled.double().mean() > 0.5 and (size := moves[settled].abs().median()) > 0:
                scale[column] = 1.5 * size  # a normal's deviation, from its median distance
    low, high = _USUAL_SIZES
    needed = found & ((offset.abs() > high / 4) | (scale > high / 4) | (scale < low))
    return scale.where(needed, 1).cpu().double(), offset.where(needed, 0).cpu().double()


def _rescaled(scale: Tensor, offset: Tensor, layer: nn.Module, inputs: Any, y: Tensor) -> Tensor:
    return y * scale + offset


def rescale_outputs(model: Model, loss: Callable[[], Tensor]) -> Units | None:
    """Adds the hooks, if any are needed. ``loss`` runs the model on a sample of the data."""
    if not (outputs := _last_layers(model, loss)):
        return None
    scale, offset = _search(outputs, loss)
    if (scale == 1).all() and not offset.any():
        return None
    names, head = {id(s.value): s.name for s in model.sampled}, {}
    widths = [layer.out_features for layer in outputs]
    for layer, times, plus in zip(outputs, scale.split(widths), offset.split(widths), strict=True):
        hook = partial(_rescaled, times.to(layer.weight), plus.to(layer.weight))
        layer.register_forward_hook(hook, prepend=True)
        head[names[id(layer.weight)]] = times[:, None], torch.zeros(())
        head[names[id(layer.bias)]] = times, plus
    return Units(scale, offset, head)
