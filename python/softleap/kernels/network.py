"""A stack of dense layers and its data, in the form that csrc/network takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from softleap import _native

# In the order of the enumerations in csrc/network/passes.hpp.
FUNCTIONS = (
    *("none", "relu", "clamp", "leaky_relu", "elu", "gelu", "gelu_tanh"),
    *("silu", "tanh", "sigmoid", "hardswish", "softplus"),
)
LIKELIHOODS = ("gaussian", "bernoulli", "categorical")
_LINE_BYTES = 64


class Dense(NamedTuple):
    """A linear layer and its activation. Tensors go by number: sampled ones, then constants."""

    inputs: int
    outputs: int
    weight: int
    bias: int | None = None
    function: str = "none"
    settings: tuple[float, ...] = ()


@dataclass(frozen=True)
class Network:
    """With ``gates``, feature ``i`` is first multiplied by that tensor's element ``gate_of[i]``."""

    layers: Sequence[Dense]
    constants: Sequence[Tensor] = ()
    gates: int | None = None
    gate_of: Sequence[int] = ()

    @property
    def is_single_layer(self) -> bool:
        return len(self.layers) == 1 and self.gates is None


class Rows(NamedTuple):
    """Each row's loss counts ``weights`` times. Categorical targets are one-hot."""

    likelihood: str
    inputs: Tensor  # (rows, features)
    targets: Tensor  # (rows, outputs)
    weights: Tensor | None = None


def _tiled(table: Tensor, tile: int, dtype: torch.dtype) -> Tensor:
    """``(tiles, columns, tile)``, padded with zeros: rows lie along the vector lanes."""
    whole, rest = divmod(len(table), tile)
    tiles = torch.zeros(whole + bool(rest), table.shape[1], tile, dtype=dtype)
    tiles[:whole] = table[: whole * tile].unflatten(0, (whole, tile)).mT
    tiles[whole:, :, :rest] = table[whole * tile :].T
    return tiles


def compile_chains(
    network: Network, rows: Rows, weights: Sequence[Tensor]
) -> _native.NetworkChains32:
    """Chains that read and write ``weights``: contiguous, with a leading chain dimension."""
    dtype, count = weights[0].dtype, len(rows.inputs)
    line = _LINE_BYTES // dtype.itemsize
    tile = min(_native.NETWORK_TILE_BYTES // dtype.itemsize, -(-count // line) * line)
    counted = torch.ones(count) if rows.weights is None else rows.weights
    tables = rows.inputs, rows.targets, counted[:, None]
    layers = [
        (
            *(layer.inputs, layer.outputs, layer.weight, -1 if layer.bias is None else layer.bias),
            *(FUNCTIONS.index(layer.function), *(*layer.settings, 0.0, 0.0)[:2]),
        )
        for layer in network.layers
    ]
    kind = _native.NetworkChains64 if dtype == torch.float64 else _native.NetworkChains32
    return kind(
        layers,
        -1 if network.gates is None else network.gates,
        list(network.gate_of),
        LIKELIHOODS.index(rows.likelihood),
        count,
        *(_tiled(table.detach(), tile, dtype).numpy() for table in tables),
        [weight.numpy() for weight in weights],
        [constant.detach().to(dtype).contiguous().numpy() for constant in network.constants],
    )
