import gzip

import pytest
import torch

from bench.paper.data import fashion_mnist, read_idx


def test_idx_values_and_shape(tmp_path):
    path = tmp_path / "grid"
    path.write_bytes(bytes([0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 255]))
    assert read_idx(path).tolist() == [[1, 2, 3], [4, 5, 255]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty", b"", "not an IDX file"),
        ("page", b"<html></html>", "not an IDX file"),
        ("cut-header", bytes([0, 0, 8, 3, 0, 0]), "not an IDX file"),
        ("cut-values", bytes([0, 0, 8, 1, 0, 0, 0, 3, 7]), "header promises"),
        ("cut.gz", gzip.compress(bytes(100), mtime=0)[:15], "not a whole gzip"),
        ("plain.gz", bytes([0, 0, 8, 1, 0, 0, 0, 0]), "not a whole gzip"),
    ],
)
def test_damaged_idx_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_idx(tmp_path / name)


def test_splits_are_standardised_by_the_training_images(idx_folder):
    splits = fashion_mnist(idx_folder)
    assert [len(split.labels) for split in splits] == [64, 16, 20]
    raw = read_idx(idx_folder / "train-images-idx3-ubyte.gz").float()[:, None]
    expected = (raw - raw[:64].mean()) / raw[:64].std()
    torch.testing.assert_close(torch.cat([splits.train.images, splits.validation.images]), expected)


def test_unzipped_files_give_the_same_data(idx_folder):
    zipped = fashion_mnist(idx_folder)
    for path in list(idx_folder.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    torch.testing.assert_close(fashion_mnist(idx_folder), zipped, rtol=0, atol=0)


def test_missing_files_say_where_to_get_them(tmp_path):
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        fashion_mnist(tmp_path)
