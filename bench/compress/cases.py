"""The modules that are timed, and their inputs."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bench.compress import trained
from bench.compress.resnet import resnet18
from bench.paper.networks import NETWORKS


@dataclass(frozen=True)
class Case:
    build: Callable[[float], nn.Module]  # from the share of zeros
    shape: tuple[int, ...]
    goals: tuple[float, float] | None = None  # at 90% and 98% zeros
    tokens: bool = False

    def input(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        if self.tokens:
            return torch.randint(1000, 20_000, self.shape, generator=generator)
        return torch.randn(self.shape, generator=generator)


@torch.no_grad()
def pruned(module: nn.Module, zeros: float, together: bool = False) -> nn.Module:
    """Zeros for the smallest weights: of each layer, or of all layers together."""
    module = copy.deepcopy(module).eval()
    layers = [m for m in module.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for group in [layers] if together else [[layer] for layer in layers]:
        sizes = torch.cat([layer.weight.abs().flatten() for layer in group])
        if count := round(zeros * len(sizes)):
            cut = np.partition(sizes.numpy(), count - 1)[count - 1]
            for layer in group:
                layer.weight.mul_(layer.weight.abs() > cut)
    return module


def _resnet(zeros: float, together: bool = False) -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = resnet18()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return pruned(network, zeros, together)


class _Encoder(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).last_hidden_state


def _minilm(zeros: float) -> nn.Module:
    return pruned(_Encoder(), zeros)


def _untrained(build: Callable[[], nn.Module]) -> Callable[[float], nn.Module]:
    def make(zeros: float) -> nn.Module:
        torch.manual_seed(0)
        return pruned(build(), zeros)

    return make


def _dense_stack(*widths: int, activation: type = nn.ReLU) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), activation())][:-1])


def _signal() -> nn.Module:
    layers = [nn.Conv1d(96, 96, 5, padding=2 * 2**i, dilation=2**i) for i in range(4)]
    return nn.Sequential(*[m for layer in layers for m in (layer, nn.ReLU())])


def _inverted_blocks() -> nn.Module:
    def block(stride: int) -> list[nn.Module]:
        spread = nn.Conv2d(384, 384, 3, stride, 1, groups=384)
        return [nn.Conv2d(64, 384, 1), nn.ReLU6(), spread, nn.ReLU6(), nn.Conv2d(384, 64, 1)]

    return nn.Sequential(*block(1), *block(2), *block(1))


def _lenet() -> nn.Module:
    stages = [[nn.Conv2d(a, b, 5), nn.Tanh(), nn.AvgPool2d(2)] for a, b in ((3, 20), (20, 50))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), _dense_stack(1250, 500, 10))


def _large_images() -> nn.Module:
    layers = [nn.Conv2d(a, b, 3, padding=1) for a, b in ((3, 32), (32, 32), (32, 32), (32, 3))]
    return nn.Sequential(*[m for layer in layers for m in (layer, nn.LeakyReLU())])


GOALS = {
    **{
        f"{title}, batch {batch}": Case(
            partial(trained.fitted, name), (batch, 1, 28, 28), (2, 4) if batch == 1 else (4, 12)
        )
        for name, title in (("cnn_1", "CNN_1"), ("mlp", "MLP"))
        for batch in (1, 64, 256)
    },
    "ResNet-18, batch 1": Case(_resnet, (1, 3, 224, 224), (2.5, 8)),
    "ResNet-18, batch 16": Case(_resnet, (16, 3, 224, 224), (2.5, 8)),
    "MiniLM, 128 tokens": Case(_minilm, (1, 128), (2, 3), tokens=True),
}
OTHERS = {
    "ResNet-18, one threshold, batch 1": Case(partial(_resnet, together=True), (1, 3, 224, 224)),
    "ResNet-18, 32 x 32, batch 50": Case(_resnet, (50, 3, 32, 32)),
    "MiniLM, 8 x 20 tokens": Case(_minilm, (8, 20), tokens=True),
    **{
        f"1024-4096-1024, batch {batch}": Case(
            _untrained(partial(_dense_stack, 1024, 4096, 1024, activation=nn.GELU)), (batch, 1024)
        )
        for batch in (1, 5, 500)
    },
    "30-64-64-1, batch 10,000": Case(
        _untrained(partial(_dense_stack, 30, 64, 64, 1)), (10_000, 30)
    ),
    "Dilated Conv1d, 3 x 1,000 steps": Case(_untrained(_signal), (3, 96, 1000)),
    "Depthwise blocks, 2 x 38 x 38": Case(_untrained(_inverted_blocks), (2, 64, 38, 38)),
    "LeNet, batch 7": Case(_untrained(_lenet), (7, 3, 32, 32)),
    "3 x 3 filters, 270 x 480": Case(_untrained(_large_images), (1, 3, 270, 480)),
    "One 1 x 1 layer, 4 x 28 x 28": Case(
        _untrained(lambda: nn.Conv2d(256, 256, 1)), (4, 256, 28, 28)
    ),
    "One 16 x 16 patch layer": Case(
        _untrained(lambda: nn.Conv2d(3, 384, 16, 16)), (1, 3, 224, 224)
    ),
    "One 768 x 768 layer, batch 200": Case(_untrained(lambda: nn.Linear(768, 768)), (200, 768)),
}
# For the promise that compressing never makes a module slower.
FLOOR = {
    **{
        f"{title}, batch {batch}": Case(_untrained(NETWORKS[name]), (batch, 1, 28, 28))
        for name, title in (("cnn_1", "CNN_1"), ("mlp", "MLP"))
        for batch in (1, 4, 64)
    },
    **{name: GOALS[name] for name in ("ResNet-18, batch 1", "MiniLM, 128 tokens")},
    **{name: case for name, case in OTHERS.items() if not name.startswith(("ResNet", "MiniLM"))},
}
