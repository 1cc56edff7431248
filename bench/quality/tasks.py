"""The tasks. Those set aside are for the report: never choose a default by them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.quality import datasets, networks
from bench.quality.cache import RESULTS, kept
from bench.quality.datasets import Rows, fashion, signals, table, with_noisy_labels
from bench.quality.networks import mlp


class Split(NamedTuple):
    train: Rows
    held_out: Rows
    test: Rows
    strange: Tensor  # inputs from another distribution


@dataclass(frozen=True)
class Task:
    name: str
    kind: str
    load: Callable[[], Rows]
    network: Callable[[], nn.Module]
    rows: int  # to train on, with those held out
    epochs: int | None = None  # None is fit's default
    batch_size: int = 128
    lr: float = 0.01  # the rivals try this, and 0.3 of it
    test_rows: int = 3000
    set_aside: bool = False
    fine_tunes: bool = False  # too costly for several networks a seed
    prunes: bool = True
    tries_ivon: bool = True  # on ResNet-18 it takes six times as long as AdamW

    @cached_property
    def data(self) -> Rows:
        return kept(RESULTS / self.name / "data.pt", self.load)

    @property
    def is_regression(self) -> bool:
        return self.data[1].is_floating_point()

    @property
    def steps(self) -> int:
        batches = math.ceil(self.rows / self.batch_size)
        return batches * (self.epochs or max(10, math.ceil(3000 / batches)))

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.network()

    def split(self, seed: int) -> Split:
        """Each seed deals the rows anew. Strange images are transposed; other strange inputs
        take each column from another row."""
        inputs, targets = self.data
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(inputs), generator=generator)
        held = min(self.rows // 10, 2000)
        parts = order[held : self.rows], order[:held], order[self.rows :][: self.test_rows]
        train, held_out, test = ((inputs[rows], targets[rows]) for rows in parts)
        usual = test[0][: self.test_rows // 3]
        if usual.ndim == 4:
            return Split(train, held_out, test, usual.mT.contiguous())
        shuffles = torch.rand(usual.shape, generator=generator).argsort(0)
        return Split(train, held_out, test, usual.gather(0, shuffles))


def _models_table(item: str, target: str, **options: object) -> Callable[[], Rows]:
    return partial(table, "modeldata", item, target, **options)


_small_fashion = partial(fashion, 14)
_aside = partial(Task, set_aside=True)
# fmt: off
_ALL = [
    Task("tumours", "table", datasets.tumours, partial(mlp, 30, 64, 64, 2), 200),
    Task("churn", "table, 14% positive", _models_table("mlc_churn", "churn"),
         partial(mlp, 73, 64, 64, 2), 3000),
    Task("friedman", "regression, junk features", datasets.friedman,
         partial(mlp, 20, 64, 64, 1), 500),
    Task("concrete", "regression", _models_table("concrete", "compressive_strength"),
         partial(mlp, 8, 64, 64, 1), 700),
    Task("diamonds", "regression", partial(table, "ggplot2", "diamonds", "price", log=True),
         partial(mlp, 26, 64, 64, 1), 50_000),
    Task("digits", "images, clean labels", datasets.digits, partial(mlp, 64, 256, 10), 1000),
    Task("fashion", "images", _small_fashion, partial(mlp, 196, 128, 10), 1000),
    Task("noisy-fashion", "images, 30% of labels redrawn",
         lambda: with_noisy_labels(_small_fashion(), 0.3), partial(mlp, 196, 128, 10), 2000),
    Task("signals-cnn", "sequences, BatchNorm", signals, networks.signal_cnn, 4000, epochs=25),
    Task("transformer", "images, a transformer", _small_fashion, networks.PatchTransformer, 5000,
         epochs=15),
    Task("reviews", "text, embeddings", datasets.reviews, networks.word_bag, 3000, epochs=40),
    Task("lora", "text, MiniLM with LoRA", datasets.courses, partial(networks.LoraMiniLM, 12), 384,
         epochs=4, batch_size=16, lr=3e-3, test_rows=450, fine_tunes=True, prunes=False),
    _aside("houses", "regression, wide", _models_table("ames", "Sale_Price", log=True),
           partial(mlp, 312, 64, 1), 1500),
    _aside("jobs", "table, four uneven classes, BatchNorm", _models_table("hpc_data", "class"),
           partial(mlp, 26, 64, 64, 4, batch_norm=True), 2500),
    _aside("noisy-cells", "table, 30% of labels redrawn",
           lambda: with_noisy_labels(table("modeldata", "cells", "class", drop=("case",)), 0.3),
           partial(mlp, 56, 64, 64, 2), 600),
    _aside("signals-gru", "sequences, a GRU", signals, networks.Recurrent, 4000, epochs=30),
    _aside("fashion-cnn", "images, dropout", _small_fashion, networks.image_cnn, 10_000, epochs=10),
    _aside("resnet", "images, a pretrained ResNet-18", partial(fashion, 32),
           partial(networks.ResNet18, 10), 640, epochs=4, batch_size=32, lr=3e-3, test_rows=600,
           fine_tunes=True, tries_ivon=False),
]
# fmt: on
TASKS = {task.name: task for task in _ALL}
