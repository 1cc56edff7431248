"""Which layer one of torch's modules is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from softleap.layers import kinds
from softleap.layers.kinds import Activation, Layer, Window
from softleap.layers.tracing import is_altered

_PLAIN: dict[type, Layer] = {
    nn.ReLU: Activation("relu"),
    nn.SiLU: Activation("silu"),
    nn.Tanh: Activation("tanh"),
    nn.Sigmoid: Activation("sigmoid"),
    nn.Hardswish: Activation("hardswish"),
    nn.Identity: kinds.Identity(),
}
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_BATCH_NORM_RANKS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,)}


def layer_of_module(module: Any, name: str) -> Layer | None:
    """Subclasses are not taken: they may compute anything."""
    kind, prefix = type(module), f"{name}." if name else ""
    if is_altered(module):
        return None
    if kind in (nn.Linear, nn.Conv1d, nn.Conv2d):
        names = f"{prefix}weight", None if module.bias is None else f"{prefix}bias"
        if kind is nn.Linear:
            return kinds.Linear(*names)
        if module.padding_mode == "zeros":
            return kinds.Convolution(*names, window_of(module), module.groups)
    if kind in _BATCH_NORM_RANKS and not module.training and module.running_mean is not None:
        return kinds.BatchNorm(name, _BATCH_NORM_RANKS[kind])
    if kind in _DROPOUTS and not (module.training and module.p):
        return kinds.Identity()
    if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return kinds.Flatten()
    return _PLAIN.get(kind) or _activation(module) or _pool(module)


def window_of(convolution: nn.Conv1d | nn.Conv2d) -> Window:
    size, dilation, padding = convolution.kernel_size, convolution.dilation, convolution.padding
    if isinstance(padding, str):
        total = [d * (k - 1) * (padding == "same") for k, d in zip(size, dilation, strict=True)]
        before, after = tuple(t // 2 for t in total), tuple(t - t // 2 for t in total)
    else:
        before = after = padding
    fields = size, convolution.stride, dilation, before, after
    return Window(*(_each(field, len(size)) for field in fields))


def _activation(module: Any) -> Activation | None:
    kind = type(module)
    if kind in (nn.Hardtanh, nn.ReLU6):
        return Activation("clamp", (module.min_val, module.max_val))
    if kind is nn.LeakyReLU:
        return Activation("leaky_relu", (module.negative_slope,))
    if kind is nn.ELU:
        return Activation("elu", (module.alpha,))
    if kind is nn.Softplus:
        return Activation("softplus", (module.beta, module.threshold))
    return gelu(module.approximate) if kind is nn.GELU else None


def gelu(approximate: str = "none") -> Activation:
    return Activation("gelu_tanh" if approximate == "tanh" else "gelu")


def _pool(m: Any) -> Layer | None:
    kind = type(m)
    dimensions = 1 if kind in (nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d) else 2
    if kind in (nn.MaxPool1d, nn.MaxPool2d):
        settings = m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices
        return max_pool(dimensions, *settings)
    if kind in (nn.AvgPool1d, nn.AvgPool2d):
        divisor = getattr(m, "divisor_override", None)
        settings = m.kernel_size, m.stride, m.padding, m.ceil_mode, m.count_include_pad, divisor
        return mean_pool(dimensions, *settings)
    if kind in (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d):
        return adaptive_pool(dimensions, m.output_size)
    return None


# After `dimensions`, these take the arguments of torch's functions, by the same names.


def max_pool(
    dimensions: int,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Layer | None:
    if ceil_mode or return_indices or set(_each(dilation, dimensions)) != {1}:
        return None
    return kinds.Pool(True, dimensions, _pool_window(dimensions, kernel_size, stride, padding))


def mean_pool(
    dimensions: int,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Layer | None:
    window = _pool_window(dimensions, kernel_size, stride, padding)
    if ceil_mode or divisor_override or (any(window.before) and not count_include_pad):
        return None
    return kinds.Pool(False, dimensions, window)


def adaptive_pool(dimensions: int, output_size: Any) -> Layer | None:
    whole = set(_each(output_size, dimensions)) == {1}
    return kinds.Pool(False, dimensions, None) if whole else None


def _pool_window(dimensions: int, size: Any, stride: Any, padding: Any) -> Window:
    fields = size, stride or size, 1, padding, padding
    return Window(*(_each(field, dimensions) for field in fields))


def _each(value: Any, dimensions: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * dimensions if len(values) == 1 else values
