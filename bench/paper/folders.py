"""Data sets kept as folders of images, one folder per class."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from bench.paper.data import Split, Splits, standardise

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
TEST_SHARE = 180 / 746  # the paper's split of COVID-CT
_LUMA = (0.299, 0.587, 0.114)

Classes = dict[str, list[Path]]


def image_folders(root: Path, size: int, channels: int) -> Splits:
    """Standardised images from root/CLASS/, or from root/train/CLASS/ and root/test/CLASS/.

    The first layout is split at random, the same way every time. Labels follow the class names'
    order, except that of two classes the first (COVID, before non-COVID) is the positive one, 1.
    As in the paper there is no validation set: the test images stand in for it.
    """
    parts = {folder.name.lower(): folder for folder in _subfolders(root)}
    if parts.keys() & {"train", "test"}:
        if not parts.keys() >= {"train", "test"}:
            raise ValueError(f"{root} must hold both a train and a test folder, or neither")
        train_classes, test_classes = _classes(parts["train"]), _classes(parts["test"])
        if lonely := sorted(train_classes.keys() ^ test_classes.keys()):
            raise ValueError(f"{root}: train and test must both have images of {lonely}")
        train, test = _read(train_classes, size, channels), _read(test_classes, size, channels)
    else:
        everything = _read(_classes(root), size, channels).sample()
        cut = max(1, round(len(everything.labels) * TEST_SHARE))
        train, test = everything.take(slice(cut, None)), everything.take(slice(cut))
    return standardise(Splits(train, test, test))


def read_image(path: Path, size: int, channels: int) -> torch.Tensor:
    """An upright (channels, size, size) image from 0 to 255, with transparency as black."""
    try:
        with Image.open(path) as file:
            pixels = _rgb(ImageOps.exif_transpose(file))
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises each for damaged files
        raise ValueError(f"cannot read the image {path}: {error}") from error
    if channels == 1:
        pixels = pixels @ np.array(_LUMA, np.float32)[:, None]
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    if image.shape[1:] == (size, size):
        return image
    return functional.interpolate(image[None], (size, size), mode="bilinear", antialias=True)[0]


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):  # Pillow's `convert` would clip these at 255
        return np.repeat(np.asarray(image, np.float32)[..., None] / 257, 3, axis=2)
    if image.mode in ("I", "F"):
        raise ValueError("signed or 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    pixels = np.asarray(image.convert("RGBA"), np.float32)
    return pixels[..., :3] * (pixels[..., 3:] / 255)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    visible = [path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)]
    return sorted(visible, key=lambda path: path.name.casefold())


def _classes(root: Path) -> Classes:
    classes: Classes = {}
    skipped: Counter[str] = Counter()
    for folder in _subfolders(root):
        for path in sorted(folder.rglob("*")):
            if path.is_dir() or any(map(_is_hidden, path.parts[len(folder.parts) :])):
                continue
            if path.suffix.lower() in SUFFIXES:
                classes.setdefault(folder.name.casefold(), []).append(path)
            else:
                skipped[f"{folder.name}/*{path.suffix}"] += 1
    if skipped:
        warnings.warn(f"{root}: skipped files that are not images: {dict(skipped)}", stacklevel=3)
    if len(classes) < 2:
        raise ValueError(
            f"{root} needs a folder of images ({' '.join(sorted(SUFFIXES))}) for each of at least "
            f"two classes, but has {list(classes) or 'none'}"
        )
    return classes


def _read(classes: Classes, size: int, channels: int) -> Split:
    by_label = list(classes.values())[:: -1 if len(classes) == 2 else 1]
    files = [(path, label) for label, paths in enumerate(by_label) for path in paths]
    images = torch.empty(len(files), channels, size, size)
    for index, (path, _) in enumerate(files):
        images[index] = read_image(path, size, channels)
    return Split(images, torch.tensor([label for _, label in files]))
