import numpy as np
import pytest
import torch
from PIL import Image

from bench.paper.folders import image_folders, read_image

GREY = np.random.default_rng(0).integers(0, 256, (12, 16), dtype=np.uint8)


def fill(root, levels, count=4, suffix=".png"):
    """A folder per class, with images of mixed sizes whose brightness tells the class."""
    for name, level in levels.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = Image.new("L", (8 + index, 20 - index), level + index)
            image.save(root / name / f"{index}{suffix}")
    return root


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "I;16"])
def test_every_colour_mode_gives_the_same_pixels(tmp_path, mode, suffix, channels):
    plain = Image.fromarray(GREY)
    plain.save(tmp_path / "plain.png")
    other = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else plain.convert(mode)
    other.save(tmp_path / f"other{suffix}")
    expected = read_image(tmp_path / "plain.png", 8, channels)
    assert expected.shape == (channels, 8, 8)
    torch.testing.assert_close(read_image(tmp_path / f"other{suffix}", 8, channels), expected)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("RGB", (10, 20, 30), "a.png", [10, 20, 30]),
        ("RGBA", (255, 100, 0, 51), "a.png", [51, 20, 0]),
        ("RGBA", (255, 255, 255, 0), "a.png", [0, 0, 0]),
        ("CMYK", (255, 0, 255, 0), "a.tif", [0, 255, 0]),
        ("1", 1, "a.bmp", [255, 255, 255]),
        ("I;16", 100, "a.png", [100 / 257] * 3),
        ("I;16B", 514, "a.tif", [2, 2, 2]),
    ],
)
def test_pixel_values(tmp_path, mode, colour, name, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    assert read_image(tmp_path / name, 8, 3)[:, 0, 0].tolist() == pytest.approx(expected)


def test_a_photo_stored_on_its_side_is_read_upright(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "upright.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "side.png", exif=exif)
    upright, side = (read_image(tmp_path / name, 8, 1) for name in ("upright.png", "side.png"))
    torch.testing.assert_close(side, upright)


def test_stray_files_and_upper_case_change_nothing(tmp_path):
    levels = {"cat": 0, "dog": 100, "eel": 200}
    clean = image_folders(fill(tmp_path / "clean", levels), 8, 1)
    messy = fill(tmp_path / ".cache" / "messy", {"cat": 0, "Dog": 100, "eel": 200}, suffix=".PNG")
    fill(messy, {"__MACOSX": 7, "cat/.ipynb_checkpoints": 7})
    (messy / "empty").mkdir()
    for name in ("README.md", "cat/.DS_Store", "cat/._0.PNG", "eel/Thumbs.db"):
        (messy / name).write_text("not an image")
    with pytest.warns(UserWarning, match=r"eel/\*\.db"):
        torch.testing.assert_close(image_folders(messy, 8, 1), clean, rtol=0, atol=0)


def test_one_folder_is_split_without_overlap_and_covid_is_positive(tmp_path):
    splits = image_folders(fill(tmp_path, {"CT_COVID": 200, "CT_NonCOVID": 0}, count=10), 8, 1)
    assert (len(splits.train.labels), len(splits.test.labels)) == (15, 5)
    levels = torch.cat([splits.train.images, splits.test.images]).mean((1, 2, 3))
    assert levels.sort().values.diff().min() > 1e-3
    assert torch.equal(levels > 0, torch.cat([splits.train.labels, splits.test.labels]) == 1)


def test_a_given_split_is_kept(tmp_path):
    fill(tmp_path / "Train", {"a": 0, "b": 100, "c": 200}, count=2)
    fill(tmp_path / "Test", {"a": 0, "b": 100, "c": 200}, count=1)
    splits = image_folders(tmp_path, 8, 3)
    assert splits.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert splits.test.labels.tolist() == [0, 1, 2]
    torch.testing.assert_close(splits.test.images, splits.train.images[::2])


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["only"], "at least two classes"),
        (["train/a", "train/b", "val/a", "val/b"], "both a train and a test"),
        (["train/a", "train/b", "test/a", "test/c"], r"\['b', 'c'\]"),
    ],
)
def test_unusable_layouts_are_explained(tmp_path, folders, cause):
    with pytest.raises(ValueError, match=cause):
        image_folders(fill(tmp_path, dict.fromkeys(folders, 0), count=1), 8, 1)


def test_unreadable_images_are_named(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:100])
    (tmp_path / "empty.jpg").touch()
    Image.new("F", (8, 8)).save(tmp_path / "float.tif")
    for name in ("cut.png", "empty.jpg", "float.tif"):
        with pytest.raises(ValueError, match=name):
            read_image(tmp_path / name, 8, 1)
