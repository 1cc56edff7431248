"""Small data sets for the tests of bench/, which is not an installed package."""

import gzip
import struct

import pytest
import torch

from bench.paper.data import Split, Splits, standardise


def _stripes(count, seed):
    """Noisy 8 x 8 images of bytes; the label says which of two rows is bright."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    images = torch.randint(100, (count, 1, 8, 8), generator=generator, dtype=torch.uint8)
    images[torch.arange(count), 0, 2 + 3 * labels] += 150
    return Split(images, labels)


@pytest.fixture
def stripes():
    return standardise(Splits(_stripes(64, 0), _stripes(16, 1), _stripes(32, 2)))


@pytest.fixture
def idx_folder(tmp_path):
    folder = tmp_path / "idx"
    folder.mkdir()
    for prefix, (images, labels) in (("train", _stripes(80, 0)), ("t10k", _stripes(20, 1))):
        for name, values in (("images-idx3", images[:, 0]), ("labels-idx1", labels.byte())):
            header = struct.pack(f">B{values.ndim}I", values.ndim, *values.shape)
            content = b"\0\0\x08" + header + values.numpy().tobytes()
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    return folder
