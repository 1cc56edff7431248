"""What each table runs, and the budget that it gets by default."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench.paper.data import FASHION_MNIST_FOLDER, Splits, fashion_mnist
from bench.paper.folders import image_folders
from bench.paper.methods import METHODS


@dataclass(frozen=True)
class Budget:
    """What every method of a comparison gets. A count of None means all the images."""

    epochs: int
    train_images: int | None = None
    test_images: int | None = None
    curve_images: int | None = 2000
    batch_size: int = 64
    seeds: int = 1

    def select(self, splits: Splits) -> Splits:
        counts = (self.train_images, self.curve_images, self.test_images)
        return Splits(*(split.sample(count) for split, count in zip(splits, counts, strict=True)))


@dataclass(frozen=True)
class Row:
    label: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    network: str
    budget: Budget
    rows: list[Row]


@dataclass(frozen=True)
class Table:
    title: str
    read: Callable[[Path, int], Splits]  # from a folder and the side that images are resized to
    comparisons: list[Comparison]
    default_folder: Path | None = None


def rows_of(*methods: str) -> list[Row]:
    return [Row(method, method) for method in methods]


def _fashion_table(title: str, *comparisons: Comparison) -> Table:
    return Table(
        title, lambda folder, _: fashion_mnist(folder), list(comparisons), FASHION_MNIST_FOLDER
    )


_read_grey = partial(image_folders, channels=1)
_read_colour = partial(image_folders, channels=3)

_MAIN = rows_of("adam", "adam-cosine", "ihl-adam", "fit-sparse")
_OVER_LAMBDA = [
    Row(f"{method} λ={scale:g}", method, {"scale": scale})
    for method in ("adam", "ns-hmc-literal", "fit")
    for scale in (1e-3, 1e-2, 1e-1, 1.0)
]
_SCHEDULES = ("cost", "staged")
_ORDERS = [
    *rows_of("adam"),
    *(Row(f"order {order}", "ihl-adam", {"order": order}) for order in (0.9, 0.75, 0.6, 0.3)),
    *(Row(f"{name} schedule", "ihl-adam", {"order": name}) for name in _SCHEDULES),
    *(Row(f"adam, {name} decay", "adam-implied-decay", {"order": name}) for name in _SCHEDULES),
    Row("adam, cosine", "adam", {"cosine": True}),
    Row("cost schedule, cosine", "ihl-adam", {"order": "cost", "cosine": True}),
]
_CT_BUDGET = Budget(epochs=40, batch_size=16, seeds=3)
_CT_SIMPLE_BUDGET = Budget(epochs=20, train_images=1210, test_images=430, batch_size=16)

TABLES = {
    "table5": Table(
        "Norms over λ on CT images",
        _read_grey,
        [Comparison("cnn_1", Budget(20, curve_images=60, batch_size=16), _OVER_LAMBDA)],
    ),
    "table6": Table(
        "SARS-CoV-2 CT scans",
        _read_grey,
        [Comparison(network, _CT_SIMPLE_BUDGET, _MAIN) for network in ("cnn_1", "cnn_2")],
    ),
    "table7": Table(
        "COVID-CT",
        _read_grey,
        [Comparison(network, _CT_BUDGET, _MAIN) for network in ("cnn_1", "cnn_2")],
    ),
    "table8": _fashion_table(
        "Fashion-MNIST",
        Comparison(
            "cnn_1",
            Budget(epochs=3),
            rows_of(*(method for method in METHODS if method != "adam-implied-decay")),
        ),
        Comparison("cnn_2", Budget(10), _MAIN),
    ),
    "table9": Table(
        "CIFAR-10",
        _read_colour,
        [Comparison("cnn_1", Budget(20), _MAIN), Comparison("cnn_2", Budget(5), _MAIN)],
    ),
    "table10": _fashion_table(
        "Fashion-MNIST, deep network",
        Comparison("deep_cnn", Budget(4, curve_images=1000), _MAIN),
    ),
    "ihl-adam": _fashion_table(
        "IHL-Adam's orders on Fashion-MNIST",
        Comparison("mlp", Budget(6, batch_size=128, seeds=3), _ORDERS),
    ),
}
