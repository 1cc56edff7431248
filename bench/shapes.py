"""Parameter shapes of well-known models, without the models."""

from __future__ import annotations

import torch
from torch import Tensor

from bench.paper.networks import cnn_1

Shape = tuple[int, ...]


def _normed_conv(out: int, into: int, kernel: int) -> list[Shape]:
    return [(out, into, kernel, kernel), (out,), (out,)]


def _linear(out: int, into: int) -> list[Shape]:
    return [(out, into), (out,)]


def _resnet18() -> list[Shape]:
    shapes, into = _normed_conv(64, 3, 7), 64
    for out in (64, 64, 128, 128, 256, 256, 512, 512):
        shapes += _normed_conv(out, into, 3) + _normed_conv(out, out, 3)
        shapes += _normed_conv(out, into, 1) if out != into else []
        into = out
    return shapes + _linear(1000, 512)


def _gpt2(width: int = 768) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention = _linear(3 * width, width) + _linear(width, width)
    mlp = _linear(4 * width, width) + _linear(width, 4 * width)
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * 12, *norm]


SHAPES: dict[str, list[Shape]] = {
    "cnn1": [tuple(param.shape) for param in cnn_1().parameters()],
    "small200": _linear(32, 32) * 100,
    "resnet18": _resnet18(),
    "gpt2": _gpt2(),
}


def make_params(
    shapes: list[Shape], dtype: torch.dtype = torch.float32, channels_last: bool = False
) -> list[Tensor]:
    """Parameters and their gradients, at the sizes of a network in training."""
    # Tiled, because drawing a quarter of a billion values takes longer than the benchmark.
    tile = torch.randn(65_537, generator=torch.Generator().manual_seed(0))

    def filled(shape: Shape, scale: float) -> Tensor:
        size = torch.Size(shape).numel()
        values = (tile * scale).to(dtype).repeat(size // len(tile) + 1)[:size].view(shape)
        layout = torch.channels_last if channels_last and len(shape) == 4 else torch.preserve_format
        return values.clone(memory_format=layout)

    params: list[Tensor] = [torch.nn.Parameter(filled(shape, 0.05)) for shape in shapes]
    for param, shape in zip(params, shapes, strict=True):
        param.grad = filled(shape, -0.001)
    return params
