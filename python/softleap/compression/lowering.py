"""Turns a run of layers into the fewest native ones, folding each into the one before it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from softleap.compression.native import NO_CURVE, Kind, NativeLayer, axes_of, curve_of
from softleap.layers import kinds


@dataclass(frozen=True)
class Stage:
    layer: kinds.Layer
    inputs: tuple[int, ...]  # 0 is the run's input, and i + 1 the result of stage i
    module: nn.Module | None = None  # which has its tensors


class UnsupportedError(Exception):
    """The kernels do not take the run at this rank. PyTorch may."""


@dataclass(frozen=True)
class _Value:
    index: int  # of the native value
    rank: int
    flattened: bool = False  # its features are not its native channels
    features: int | None = None  # how many a reshape has said that it has


def _array(tensor: Tensor, dtype: type = np.float32) -> NDArray[Any]:
    return tensor.numpy(force=True).astype(dtype, copy=False)


def _require(holds: object) -> None:
    if not holds:
        raise UnsupportedError


class Lowered:
    """The native layers of a run, for inputs with ``rank`` dimensions."""

    def __init__(self, stages: Sequence[Stage], rank: int) -> None:
        self.layers: list[NativeLayer] = []
        self._shared = {0}
        spatial = (kinds.Convolution, kinds.Pool)
        self._images = any(isinstance(stage.layer, spatial) for stage in stages)
        # Linear layers alone treat all dimensions but the last as counting examples.
        by_rank = (*spatial, kinds.Flatten, kinds.BatchNorm)
        self._by_last = not any(isinstance(stage.layer, by_rank) for stage in stages)
        _require(rank in (3, 4) if self._images else rank >= 2 - self._by_last)

        readers = Counter(source for stage in stages for source in stage.inputs)
        values = [_Value(0, 2 if self._by_last else rank)]
        for number, stage in enumerate(stages, start=1):
            values.append(self._add(stage, *(values[source] for source in stage.inputs)))
            if readers[number] > 1:
                self._shared.add(values[-1].index)
        self._output = values[-1]
        _require(self._output.index == len(self.layers))
        _require(all(np.isfinite(a).all() for x in self.layers for a in (x.weights, x.bias)))

    def native_shape(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        """Examples, channels, height and width."""
        if self._by_last:
            return math.prod(shape[:-1]), shape[-1], 1, 1
        if not self._images:
            return shape[0], math.prod(shape[1:]), 1, 1
        return shape[0], shape[1], math.prod(shape[2:-1]), shape[-1]

    def output_shape(self, given: Sequence[int], made: tuple[int, int, int]) -> tuple[int, ...]:
        channels, _, width = made
        _require(self._output.features in (None, math.prod(made)))
        if self._by_last:
            return (*given[:-1], channels)
        if self._output.rank == 2:
            return given[0], math.prod(made)
        return (given[0], *made) if self._output.rank == 4 else (given[0], channels, width)

    def _add(self, stage: Stage, x: _Value, other: _Value | None = None) -> _Value:
        match stage.layer:
            case kinds.Identity():
                return x
            case kinds.Flatten(features):
                _require(x.features is None)
                flattened = x.flattened or (x.rank > 2 and self._images)
                return replace(x, rank=2, flattened=flattened, features=features)
            case kinds.Linear():
                return self._linear(x, self._weighted(Kind.LINEAR, x, stage.module))
            case kinds.Convolution(window=window, groups=groups):
                _require(x.rank == len(window.size) + 2)
                layer = self._weighted(Kind.CONVOLUTION, x, stage.module)
                (layer.y, layer.x), layer.groups = axes_of(window), groups
                return self._append(layer, x)
            case kinds.Pool(largest, dimensions, window):
                _require(x.rank == dimensions + 2)
                kind = Kind.MAX_POOL if largest else Kind.MEAN_POOL
                return self._append(NativeLayer(kind, x.index, *axes_of(window)), x)
            case kinds.BatchNorm(ranks=ranks):
                _require(x.rank in ranks and (x.rank == 2 or self._images))
                return self._batch_norm(x, stage.module)
            case kinds.Activation() as activation:
                return self._activation(x, activation)
        assert other is not None and isinstance(stage.layer, kinds.Add)
        return self._sum(*sorted((x, other), key=lambda value: value.index))

    def _append(self, layer: NativeLayer, like: _Value) -> _Value:
        self.layers.append(layer)
        return replace(like, index=len(self.layers))

    def _maker(self, index: int) -> NativeLayer | None:
        """The layer that makes a value, if nothing else needs the value as it is."""
        return None if index in self._shared else self.layers[index - 1]

    def _open_maker(self, index: int) -> NativeLayer | None:
        """The same, if it can still take an activation."""
        layer = self._maker(index)
        return layer if layer and not layer.is_pool and layer.activation == NO_CURVE else None

    @staticmethod
    def _weighted(kind: Kind, x: _Value, module: Any) -> NativeLayer:
        rows, *rest = module.weight_shape
        return NativeLayer(
            kind,
            x.index,
            columns=math.prod(rest),
            positions=_array(module.positions, np.int64),
            weights=_array(module.values),
            bias=np.zeros(rows, np.float32) if module.bias is None else _array(module.bias),
        )

    def _linear(self, x: _Value, layer: NativeLayer) -> _Value:
        _require(x.rank == 2 and x.features in (None, layer.columns))
        return self._append(layer, _Value(0, rank=2))

    def _batch_norm(self, x: _Value, norm: Any) -> _Value:
        with np.errstate(all="ignore"):  # what is not finite is declined at the end
            scale = 1 / np.sqrt(_array(norm.running_var, np.float64) + norm.eps)
            if norm.weight is not None:
                scale *= _array(norm.weight)
            shift = -scale * _array(norm.running_mean)
            if norm.bias is not None:
                shift += _array(norm.bias)
            layer, size = self._open_maker(x.index), len(scale)
            if not layer or layer.kind is Kind.COPY or layer.residual >= 0 or x.flattened:
                layer = NativeLayer(Kind.LINEAR if x.rank == 2 else Kind.CONVOLUTION, x.index)
                layer.columns, layer.positions = size, np.arange(size, dtype=np.int64) * (size + 1)
                layer.weights, layer.bias = np.ones(size, np.float32), np.zeros(size, np.float32)
                x = self._linear(x, layer) if x.rank == 2 else self._append(layer, x)
            _require(len(layer.bias) == size and x.features in (None, size))
            rows = layer.positions // layer.columns
            layer.weights = (layer.weights * scale[rows]).astype(np.float32)
            layer.bias = (layer.bias * scale + shift).astype(np.float32)
        return x

    def _activation(self, x: _Value, activation: kinds.Activation) -> _Value:
        curve = curve_of(activation)
        assert curve is not None
        index, maker = x.index, self._maker(x.index)
        if maker and maker.kind is Kind.MAX_POOL and activation.function in ("relu", "clamp"):
            index = maker.input  # the largest of some values stays the largest when clamped
        if layer := self._open_maker(index):
            layer.activation = curve
            return x
        return self._append(NativeLayer(Kind.COPY, x.index, activation=curve), x)

    def _sum(self, earlier: _Value, later: _Value) -> _Value:
        _require(replace(earlier, index=later.index) == later)
        layer = self._open_maker(later.index)
        if layer and layer.residual < 0:
            layer.residual = earlier.index
            return later
        return self._append(NativeLayer(Kind.COPY, later.index, residual=earlier.index), later)
