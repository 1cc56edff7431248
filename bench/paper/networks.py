"""The paper's three CNNs (its Table 4 and section 5.7), and a small MLP. All return logits.

Every builder takes the images' (channels, height, width), the number of classes, and `dropout`:
a share of the paper's dropout rates, so 1 is the paper's network and 0 has no dropout.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

FASHION_MNIST_SHAPE = (1, 28, 28)
_STAGES = ((32, 0.2), (64, 0.3), (128, 0.4))  # filters, dropout rate


def cnn_1(
    shape: Sequence[int] = FASHION_MNIST_SHAPE, classes: int = 10, dropout: float = 1.0
) -> nn.Sequential:
    """Three convolutions and two linear layers: 167,562 parameters on Fashion-MNIST."""
    return _cnn(shape, classes, dropout, convolutions_per_stage=1, hidden=[(64, 0.3)])


def cnn_2(
    shape: Sequence[int] = FASHION_MNIST_SHAPE, classes: int = 10, dropout: float = 1.0
) -> nn.Sequential:
    """Six convolutions and three linear layers."""
    return _cnn(shape, classes, dropout, convolutions_per_stage=2, hidden=[(128, 0.3), (64, 0.2)])


def deep_cnn(
    shape: Sequence[int] = FASHION_MNIST_SHAPE, classes: int = 10, dropout: float = 1.0
) -> nn.Sequential:
    """Fifteen convolutions and one linear layer, pooled and dropped out like the other two."""
    return _cnn(shape, classes, dropout, convolutions_per_stage=5, hidden=[])


def mlp(
    shape: Sequence[int] = FASHION_MNIST_SHAPE, classes: int = 10, dropout: float = 1.0
) -> nn.Sequential:
    """784-300-100-10 on Fashion-MNIST. It is not the paper's, and has no dropout to scale."""
    head = _head(math.prod(shape), [(300, 0.0), (100, 0.0)], classes, dropout)
    return nn.Sequential(*head)


NETWORKS: dict[str, Callable[..., nn.Sequential]] = {
    "cnn_1": cnn_1,
    "cnn_2": cnn_2,
    "deep_cnn": deep_cnn,
    "mlp": mlp,
}


def _cnn(
    shape: Sequence[int],
    classes: int,
    dropout: float,
    convolutions_per_stage: int,
    hidden: Sequence[tuple[int, float]],
) -> nn.Sequential:
    channels, height, width = shape
    shrink = 2 ** len(_STAGES)
    if min(height, width) < shrink:
        raise ValueError(f"the CNNs need images of at least {shrink} pixels a side, got {shape}")
    layers: list[nn.Module] = []
    for filters, rate in _STAGES:
        for _ in range(convolutions_per_stage):
            layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.BatchNorm2d(filters)]
            layers.append(nn.ReLU())
            channels = filters
        # Pooling commutes with ReLU, and going first leaves it a quarter of the work.
        layers.insert(-1, nn.MaxPool2d(2))
        layers += _dropout(rate * dropout)
    features = channels * (height // shrink) * (width // shrink)
    network = nn.Sequential(*layers, *_head(features, hidden, classes, dropout))
    return network.to(memory_format=torch.channels_last)  # oneDNN's faster layout


def _head(
    features: int, hidden: Sequence[tuple[int, float]], classes: int, dropout: float
) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for units, rate in hidden:
        layers += [nn.Linear(features, units), nn.ReLU(), *_dropout(rate * dropout)]
        features = units
    return [*layers, nn.Linear(features, classes)]


def _dropout(rate: float) -> list[nn.Module]:
    return [nn.Dropout(rate)] if rate else []
