"""A faster way to train the CNNs on one core, so that two cores can afford the experiments.

PyTorch has no Winograd convolution for the CPU. This one needs a third of the multiplications, and
BatchNorm, pooling and ReLU follow it in one pass. The function is the same to float32 rounding.
Every method gains alike, and evaluation mode always runs PyTorch's own layers.
"""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from bench.native import build

FUSED_HELP = "train the CNNs with one-thread layers that are faster than torch's on one core"

# Lavin and Gray's filter transform for F(4, 3), along both axes.
_ONE_AXIS = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
_FILTER_TRANSFORM = torch.kron(_ONE_AXIS, _ONE_AXIS) / 24**2
_LAYOUT = torch.channels_last
_SOURCE = Path(__file__).with_suffix(".cpp")


class FusedNetwork(nn.Sequential):
    """One of the networks of ``networks.py``, layer for layer."""

    def forward(self, input: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if isinstance(layer, nn.Conv2d) and layers[0].training:
                norm, pools = layers[0], isinstance(layers[1], nn.MaxPool2d)
                input = _block(input.contiguous(memory_format=_LAYOUT), layer, norm, pools)
                del layers[: 2 + pools]
            else:
                input = layer(input)
        return input


def _block(images: Tensor, convolution: nn.Conv2d, norm: Any, pools: bool) -> Tensor:
    """The convolution's bias cancels in BatchNorm, and shows only in the running mean."""
    filters = convolution.weight.permute(2, 3, 1, 0).flatten(0, 1)
    if convolution.in_channels % 32:
        convolved = _Direct.apply(images, filters.contiguous())
    else:
        convolved = _Winograd.apply(images, torch.tensordot(_FILTER_TRANSFORM, filters, 1))
    count = convolved[:, 0].numel()
    mean, square = _channel_sums(convolved) / count
    variance = (square - mean**2).clamp_min(0)
    if norm.track_running_stats:
        assert convolution.bias is not None
        norm.num_batches_tracked += 1
        share = norm.momentum or 1 / int(norm.num_batches_tracked)
        norm.running_mean.lerp_(mean.float() + convolution.bias.detach(), share)
        norm.running_var.lerp_(variance.float() * count / (count - 1), share)
    spread = (variance + norm.eps).sqrt()
    output: Tensor = _Activate.apply(convolved, norm.weight, norm.bias, mean, spread, pools)
    return output


class _Winograd(Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(images, filters)
        return _convolve("winograd", images, filters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        images, filters = ctx.saved_tensors
        image_grad, filter_grad = torch.zeros_like(images), torch.zeros_like(filters)
        sources = (_view(images), filters.mT.contiguous(), _view(grads[0]))
        _call("winograd_gradients", *sources, _view(image_grad), filter_grad)
        return image_grad, filter_grad


class _Direct(Function):
    """For the first layer, so the images get no gradient."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(images, filters)
        return _convolve("direct", images, filters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        images, filters = ctx.saved_tensors
        filter_grad = torch.zeros_like(filters)
        _call("direct_gradient", _view(images), _view(grads[0]), filter_grad)
        return None, filter_grad


class _Activate(Function):
    """BatchNorm, pooling if asked, and ReLU."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, spread: Tensor, pools: bool
    ) -> Tensor:
        scale = gain / spread
        shape = (*y.shape[:2], *(side // (1 + pools) for side in y.shape[2:]))
        out = torch.empty(shape, memory_format=_LAYOUT)
        chosen = torch.empty_like(out) if pools else y
        _call("normalise", _view(y), scale.float(), (bias - mean * scale).float(), out, chosen)
        ctx.save_for_backward(y, out, chosen, scale, mean, spread)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        y, out, chosen, scale, mean, spread = ctx.saved_tensors
        grad, count = grads[0].contiguous(memory_format=_LAYOUT), y[:, 0].numel()
        bias_grad, products = _channel_sums(chosen, out, grad)
        gain_grad = (products - mean * bias_grad) / spread
        slope = -scale * gain_grad / (spread * count)
        factors = torch.stack([scale, slope, -scale * bias_grad / count - slope * mean]).float()
        result = torch.empty_like(y)
        _call("normalise_gradient", _view(y), factors, out, chosen, grad, result)
        return result, gain_grad.float(), bias_grad.float(), None, None, None


def _convolve(kernel: str, images: Tensor, filters: Tensor) -> Tensor:
    result = torch.empty(len(images), filters.shape[-1], *images.shape[2:], memory_format=_LAYOUT)
    _call(kernel, _view(images), filters, _view(result))
    return result


def _channel_sums(y: Tensor, out: Tensor | None = None, grad: Tensor | None = None) -> Tensor:
    sums = torch.empty(len(y), 2, y.shape[1])
    _call("channel_sums", _view(y), out, grad, sums)
    return sums.sum(0, dtype=torch.float64)


def _view(images: Tensor) -> Tensor:
    """The C++ ``Images`` of a tensor that outlives the call."""
    assert images.dtype == torch.float32
    assert images.is_contiguous(memory_format=_LAYOUT)
    count, channels, height, width = images.shape
    return torch.tensor([images.data_ptr(), count, height, width, channels])


def _call(kernel: str, *operands: Tensor | None) -> None:
    addresses = (ctypes.c_void_p(0 if x is None else x.data_ptr()) for x in operands)
    getattr(build(_SOURCE, "-std=c++17"), kernel)(*addresses)
