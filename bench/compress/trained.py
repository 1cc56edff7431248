"""Networks trained on Fashion-MNIST for the same number of epochs, and kept on disk."""

import copy
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import nn

import softleap as sl
from bench.paper.data import fashion_mnist
from bench.paper.networks import NETWORKS
from bench.sparsity.rivals import train_adam

RESULTS = Path(__file__).parent / "results"
EPOCHS = 4
_ADAM = {"lr": 0.01, "weight_decay": 0.3}  # the best for dense CNN_1 in bench/sparsity
splits = cache(fashion_mnist)


def _kept(name: str, make: Callable[[], nn.Module]) -> nn.Module:
    path = RESULTS / f"{name}.pt"
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        torch.manual_seed(0)
        with torch.enable_grad():
            torch.save(make().eval(), path)
    return torch.load(path, weights_only=False)


def posterior(network: str, zeros: float, budget: str = "weights") -> sl.Posterior:
    path = RESULTS / f"{network}-{zeros}-{budget}-posterior"
    torch.manual_seed(0)
    model = NETWORKS[network](dropout=0.0)
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        options = {"epochs": EPOCHS, "sparsity": zeros, "draws": 8, "seed": 0, "progress": False}
        with torch.enable_grad():
            sl.fit(model, splits().train, "categorical", budget=budget, **options).save(path)
    return sl.load(path, model)


def fitted(network: str, zeros: float, budget: str = "weights") -> nn.Module:
    return posterior(network, zeros, budget).sparse_model().eval()


def _cnn_1(width: float) -> nn.Module:
    """CNN_1 with this share of its channels and hidden units."""
    a, b, c, hidden = (round(width * full) for full in (32, 64, 128, 64))
    layers = []
    for inputs, outputs in ((1, a), (a, b), (b, c)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()]
    head = nn.Flatten(), nn.Linear(9 * c, hidden), nn.ReLU(), nn.Linear(hidden, 10)
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def _adam(model: nn.Module, epochs: int) -> nn.Module:
    train_adam(model, splits().train, epochs=epochs, **_ADAM)
    return model


def narrow(width: float, epochs: int = EPOCHS) -> nn.Module:
    return _kept(f"dense-{width}-{epochs}", lambda: _adam(_cnn_1(width), epochs))


def channel_pruned(width: float) -> nn.Module:
    """Half the epochs at full width; then Torch-Pruning, and the other half."""

    def make() -> nn.Module:
        import torch_pruning as tp

        model = copy.deepcopy(narrow(1.0, EPOCHS // 2)).to(memory_format=torch.contiguous_format)
        tp.pruner.BasePruner(
            model,
            splits().train.images[:1],
            tp.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=1 - width,
            ignored_layers=[model[-1]],
        ).step()
        return _adam(model.to(memory_format=torch.channels_last), EPOCHS - EPOCHS // 2)

    return _kept(f"channels-{width}", make)
