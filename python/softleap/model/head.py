"""Gives a callable likelihood's network outputs of the size that it asks for.

Only the callable knows what its targets mean, so they cannot be standardised. Instead each last
linear or convolutional layer's output is multiplied and shifted, by amounts that minimising the
loss shows, and that layer absorbs them in each stored draw.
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
_MOST_OUTPUTS = 16  # that are searched one by one
_KINDS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

Layer = Any  # one of those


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


def _column_dim(layer: Layer) -> int:
    return 1 - int(layer.weight.ndim)


def _last_layers(model: Model, loss: Callable[[], Tensor]) -> dict[Layer, Tensor]:
    """The layers that run once and feed no other, and their outputs with the columns last."""
    layers: list[Layer] = [m for m in model.module.modules() if type(m) in _KINDS + _TRANSPOSED]
    calls: list[tuple[int, Tensor, Tensor]] = []
    with torch.enable_grad(), _hooked(layers, lambda i, _, x, y: calls.append((i, x[0], y))):
        loss()
        fed = [x.sum() for _, x, _ in calls if x.requires_grad]
    by_id, found = {id(s.value): s for s in model.sampled}, {}
    for place, _, output in calls[-_MOST_OUTPUTS:]:
        layer = layers[place]
        weight, bias = by_id.get(id(layer.weight)), by_id.get(id(layer.bias))
        if weight is None or weight.has_fixed_scale:
            continue
        if layer.bias is not None and (bias is None or not bias.may_shift):
            continue
        if isinstance(layer, _TRANSPOSED) and layer.groups > 1:
            continue
        is_last = (
            not fed or torch.autograd.grad(fed, output, None, True, allow_unused=True)[0] is None
        )
        if is_last and sum(place == other for other, _, _ in calls) == 1:
            found[layer] = output.detach().movedim(_column_dim(layer), -1)
    return found


def _search(outputs: dict[Layer, Tensor], loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """For each output: how far the rows' own best values lie from the best constant, and that.
    Without a bias, the constant is 0."""
    layers, like = list(outputs), next(iter(outputs.values()))
    widths = [output.shape[-1] for output in outputs.values()]
    has_bias = torch.tensor([layer.bias is not None for layer in layers])
    has_bias = has_bias.repeat_interleave(torch.tensor(widths)).to(like.device)

    def loss_at(values: Tensor) -> Tensor:
        parts = values.to(like).split(widths, -1)

        def replaced(place: int, layer: Layer, inputs: Any, y: Tensor) -> Tensor:
            output: Tensor = parts[place].expand_as(outputs[layer]).movedim(-1, _column_dim(layer))
            return output.clone(memory_format=torch.contiguous_format)

        with _hooked(layers, replaced):
            return loss()

    offset, found = settle(loss_at, like.new_zeros(sum(widths)))
    scale, columns = torch.ones_like(offset), found.nonzero()[:, 0]
    same_rows = all(output.shape[:-1] == like.shape[:-1] for output in outputs.values())
    together = 1 if len(offset) <= _MOST_OUTPUTS else len(offset)
    for moved in columns.split(together) if same_rows and len(columns) else ():
        start = offset.expand(*like.shape[:-1], -1)
        moves, settled = settle(
            lambda move: loss_at(start.index_add(-1, moved, move)),  # noqa: B023
            like.new_zeros((*like.shape[:-1], len(moved))),
        )
        distances = (moves + (offset * ~has_bias)[moved]).abs().where(settled, torch.nan)
        size = distances.reshape(-1, len(moved)).nanmedian(0).values
        is_known = (settled.reshape(-1, len(moved)).double().mean(0) > 0.5) & (size > 0)
        scale[moved] = (1.5 * size).where(is_known, 1)  # a normal's deviation, from that median
    (low, high), offset = _USUAL_SIZES, offset * has_bias
    needed = found & ((offset.abs() > high / 4) | (scale > high / 4) | (scale < low))
    return scale.where(needed, 1).cpu().double(), offset.where(needed, 0).cpu().double()


def _rescaled(scale: Tensor, offset: Tensor, layer: nn.Module, inputs: Any, y: Tensor) -> Tensor:
    return y * scale + offset


def rescale_outputs(model: Model, loss: Callable[[], Tensor], targets: int) -> Units | None:
    """Adds the hooks, if any are needed. ``loss`` runs the model on a sample of the data, in which
    each example has that many ``targets``."""
    outputs = _last_layers(model, loss)
    widths = [output.shape[-1] for output in outputs.values()]
    # More than a location and a spread for each target are scores of classes.
    if not outputs or sum(widths) > max(_MOST_OUTPUTS, 2 * targets):
        return None
    scale, offset = _search(outputs, loss)
    if (scale == 1).all() and not offset.any():
        return None
    names, head = {id(s.value): s.name for s in model.sampled}, {}
    for layer, times, plus in zip(outputs, scale.split(widths), offset.split(widths), strict=True):
        shape = -1, *[1] * (layer.weight.ndim - 2)
        hook = partial(_rescaled, *(v.to(layer.weight).reshape(shape) for v in (times, plus)))
        layer.register_forward_hook(hook, prepend=True)
        factor = times.reshape(shape).unsqueeze(0 if isinstance(layer, _TRANSPOSED) else 1)
        head[names[id(layer.weight)]] = factor, torch.zeros(())
        if layer.bias is not None:
            head[names[id(layer.bias)]] = times, plus
    return Units(scale, offset, head)
