"""A run of layers in the terms of csrc/sparse/layer.hpp."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from softleap.layers.kinds import Activation, Window

Axis = tuple[int, int, int, int, int]  # size, stride, dilation, padding before and after
Curve = tuple[int, float, float]

# In the order of `Curve` in csrc/sparse/steps.hpp.
CURVES = ("clamp", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "hardswish")
NO_CURVE: Curve = (0, -math.inf, math.inf)
ONE_PIXEL: Axis = (1, 1, 1, 0, 0)
WHOLE_IMAGE: Axis = (0, 1, 1, 0, 0)


class Kind(IntEnum):
    CONVOLUTION = 0
    LINEAR = 1
    COPY = 2
    MAX_POOL = 3
    MEAN_POOL = 4


@dataclass
class NativeLayer:
    kind: Kind
    input: int  # 0 is the run's input, and i + 1 the result of layer i
    y: Axis = ONE_PIXEL
    x: Axis = ONE_PIXEL
    groups: int = 1
    columns: int = 0
    positions: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    weights: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    bias: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    residual: int = -1
    activation: Curve = NO_CURVE

    @property
    def is_pool(self) -> bool:
        return self.kind in (Kind.MAX_POOL, Kind.MEAN_POOL)


def curve_of(activation: Activation) -> Curve | None:
    if activation.function == "relu":
        return (0, 0.0, math.inf)
    if activation.function not in CURVES:
        return None
    low, high, *_ = (*activation.settings, 0.0, 0.0)
    return CURVES.index(activation.function), float(low), float(high)


def axes_of(window: Window | None) -> tuple[Axis, Axis]:
    """A signal is an image of one row."""
    if window is None:
        return WHOLE_IMAGE, WHOLE_IMAGE
    fields = window.size, window.stride, window.dilation, window.before, window.after
    *_, y, x = ONE_PIXEL, *zip(*fields, strict=True)
    return y, x
