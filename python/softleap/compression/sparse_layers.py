"""Linear and convolutional layers that hold only their non-zero weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from softleap.compression.lowering import Stage
from softleap.compression.runner import Runner
from softleap.layers import kinds
from softleap.layers.modules import window_of

# A layer may run sparse if it has at most this share of its weights, and a few more for each
# output, which pay for the pass over memory that fusing saves; or if calls are most of its cost.
_DENSEST, _SPARE_TERMS, _SMALL = 0.4, 32, 1 << 14


@dataclass(frozen=True)
class NonZeros:
    positions: Tensor  # in the flattened tensor, rising
    values: Tensor

    @staticmethod
    def of(tensor: Tensor) -> NonZeros:
        flat = tensor.detach().reshape(-1).numpy()
        positions = np.flatnonzero(flat != 0)
        return NonZeros(torch.from_numpy(positions), torch.from_numpy(flat[positions]))

    def expand(self, shape: tuple[int, ...]) -> Tensor:
        flat = self.values.new_zeros(math.prod(shape))
        return flat.index_copy_(0, self.positions.long(), self.values).view(shape)


def is_thin(size: int, non_zeros: float) -> bool:
    """Whether the zeros alone would make a weight faster."""
    return non_zeros <= _DENSEST * size


def may_pay(shape: tuple[int, ...], non_zeros: float) -> bool:
    """Whether a weight could run faster sparse. Each shape of input then has the last word."""
    size = math.prod(shape)
    worth = size <= _SMALL or is_thin(size, non_zeros - _SPARE_TERMS * shape[0])
    return worth and 0 < size < 2**31


class SparseLayer(nn.Module):
    """Made by changing a layer's class, so that it keeps its settings and its hooks."""

    weight_shape: tuple[int, ...]
    positions: Tensor
    values: Tensor
    kernel = "sparse"  # what ran it on the latest new shape of input

    def hold(self, weight: NonZeros) -> None:
        self.register_buffer("positions", weight.positions.int())
        self.register_buffer("values", weight.values)

    @property
    def weight(self) -> Tensor:
        """Expanded for what the kernels do not take, and for modules that read it themselves."""
        known = vars(self).get("_expanded")
        if known is None or known[0] is not self.values:
            with torch.inference_mode(False):
                dense = NonZeros(self.positions, self.values).expand(self.weight_shape)
            known = vars(self)["_expanded"] = self.values, dense
        return known[1]

    @property
    def layer(self) -> kinds.Layer | None:
        """None if only a padded copy of the input can go to the kernels."""
        return kinds.Linear("weight", "bias")

    @cached_property
    def runner(self) -> Runner:
        return Runner([Stage(kinds.Linear("weight", "bias"), (0,), self)])

    def forward(self, input: Tensor) -> Tensor:
        output = self.runner.run(input)
        return super().forward(input) if output is None else output

    def forget(self) -> None:
        """Drops what was derived from the weights."""
        for name in _DERIVED:
            vars(self).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in _DERIVED}


_DERIVED = ("runner", "_expanded", "kernel")


class SparseLinear(SparseLayer, nn.Linear):  # type: ignore[override]
    pass


class _SparseConvolution(SparseLayer):
    groups: int
    padding_mode: Any

    @cached_property
    def _window(self) -> kinds.Window:
        return window_of(self)  # type: ignore[arg-type]

    @property
    def layer(self) -> kinds.Layer | None:
        if self.padding_mode != "zeros":
            return None
        return kinds.Convolution("weight", "bias", self._window, self.groups)

    @cached_property
    def runner(self) -> Runner:
        none = (0,) * len(self._window.size)
        bare = kinds.Window(
            self._window.size, self._window.stride, self._window.dilation, none, none
        )
        layer = self.layer or kinds.Convolution("weight", "bias", bare, self.groups)
        return Runner([Stage(layer, (0,), self)])

    def forward(self, input: Tensor) -> Tensor:
        window, x = self._window, input
        if self.padding_mode != "zeros":
            sides = zip(reversed(window.before), reversed(window.after), strict=True)
            x = nn.functional.pad(x, [side for pair in sides for side in pair], self.padding_mode)
        batched = x.ndim != len(window.size) + 1
        output = self.runner.run(x if batched else x[None])
        if output is None:
            return super(SparseLayer, self).forward(input)  # type: ignore[no-any-return]
        return output if batched else output[0]


class SparseConv1d(_SparseConvolution, nn.Conv1d):  # type: ignore[override]
    pass


class SparseConv2d(_SparseConvolution, nn.Conv2d):  # type: ignore[override]
    pass


_SPARSE_CLASS: dict[type, type] = {
    nn.Linear: SparseLinear,
    nn.Conv1d: SparseConv1d,
    nn.Conv2d: SparseConv2d,
}


def can_be_sparse(module: nn.Module) -> bool:
    """A subclass may compute anything, and a hook may set a weight that is no parameter."""
    return (
        type(module) in _SPARSE_CLASS
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
    )


def make_sparse(module: Any, weight: NonZeros) -> None:
    module.weight_shape = tuple(module.weight.shape)
    del module.weight
    module.__class__ = _SPARSE_CLASS[type(module)]
    module.hold(weight)
