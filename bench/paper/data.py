"""Labelled images as tensors, and Fashion-MNIST from its IDX files."""

import gzip
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

FASHION_MNIST_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
VALIDATION_SHARE = 0.2
_UNSIGNED_BYTES = b"\0\0\x08"


class Split(NamedTuple):
    """Float32 images (n, channels, height, width) and their int64 labels: an (X, y) pair."""

    images: torch.Tensor
    labels: torch.Tensor

    def take(self, rows: torch.Tensor | slice) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    def sample(self, count: int | None = None) -> "Split":
        """At most `count` images in a random order, the same ones in every run."""
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        return self.take(order[:count])


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split


def fashion_mnist(folder: Path = FASHION_MNIST_FOLDER) -> Splits:
    """48,000 training, 12,000 validation and 10,000 test images, standardised."""
    labelled, test = _idx_split(folder, "train"), _idx_split(folder, "t10k")
    cut = round(len(labelled.labels) * (1 - VALIDATION_SHARE))
    return standardise(Splits(labelled.take(slice(cut)), labelled.take(slice(cut, None)), test))


def standardise(splits: Splits) -> Splits:
    """Shift and scale all splits by the training images' statistics per channel."""
    spread, mean = torch.std_mean(splits.train.images.float(), dim=(0, 2, 3), keepdim=True)
    spread[spread == 0] = 1
    return Splits(*(Split((images - mean).div_(spread), labels) for images, labels in splits))


def read_idx(path: Path) -> torch.Tensor:
    """The unsigned bytes of an IDX file, which is gzipped if its name ends in .gz."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    if len(content) < 4 or content[:3] != _UNSIGNED_BYTES or len(content) < 4 + 4 * content[3]:
        raise ValueError(f"{path} is not an IDX file of unsigned bytes")
    shape = struct.unpack_from(f">{content[3]}I", content, offset=4)
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if values.size != math.prod(shape):
        raise ValueError(f"{path} holds {values.size} values, but its header promises {shape}")
    return torch.tensor(values).reshape(shape)


def _idx_split(folder: Path, prefix: str) -> Split:
    images = read_idx(_idx_path(folder, f"{prefix}-images-idx3-ubyte"))
    labels = read_idx(_idx_path(folder, f"{prefix}-labels-idx1-ubyte"))
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {prefix} images but {len(labels)} labels")
    return Split(images.unsqueeze(1), labels.long())


def _idx_path(folder: Path, name: str) -> Path:
    for path in (Path(folder, f"{name}.gz"), Path(folder, name)):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"no {name}[.gz] in {folder}: point to a folder of Fashion-MNIST's four IDX files, "
        "or install Debian's dataset-fashion-mnist"
    )
