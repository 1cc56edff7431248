"""The tasks' networks. Each takes one tensor, and ends in a linear layer."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from bench.compress.resnet import Block
from bench.quality.datasets import MINILM, VOCABULARY


def mlp(*widths: int, batch_norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * batch_norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def signal_cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 40))]
    for inputs, taps in ((1, 5), (32, 3), (32, 3)):
        layers += [nn.Conv1d(inputs, 32, taps, 2, taps // 2), nn.BatchNorm1d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(160, 10))


def image_cnn() -> nn.Module:
    layers = [nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)]
    return nn.Sequential(*layers, *head)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cells, self.head = nn.GRU(5, 48, batch_first=True), nn.Linear(48, 10)

    def forward(self, signal: Tensor) -> Tensor:
        return self.head(self.cells(signal.unflatten(1, (8, 5)))[1][0])


class PatchTransformer(nn.Module):
    """Reads a 14 by 14 image as four patches."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(49, width)
        self.places = nn.Parameter(0.02 * torch.randn(4, width))
        block = nn.TransformerEncoderLayer(width, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.view(-1, 2, 7, 2, 7).transpose(2, 3).reshape(-1, 4, 49)
        return self.head(self.blocks(self.embed(patches) + self.places).mean(1))


def word_bag() -> nn.Module:
    words = nn.EmbeddingBag(VOCABULARY, 16, padding_idx=0)
    return nn.Sequential(words, nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))


class LoraMiniLM(nn.Module):
    def __init__(self, classes: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModel

        super().__init__()
        body = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        self.body, self.head = inject_adapter_in_model(adapters, body), nn.Linear(384, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        used = tokens > 0
        states = self.body(tokens, attention_mask=used).last_hidden_state
        return self.head((states * used[..., None]).sum(1) / used.sum(1, keepdim=True))


class ResNet18(nn.Module):
    """timm's ImageNet weights under a fresh head. timm itself would need torchvision."""

    def __init__(self, classes: int) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
            for inputs, outputs in pairwise((64, 64, 128, 256, 512))
        )
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
        self.head = nn.Linear(512, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.bn1(self.conv1(images.expand(-1, 3, -1, -1))).relu()
        x = nn.functional.max_pool2d(x, 3, 2, 1)
        return self.head(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))
