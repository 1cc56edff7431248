"""The first format of a compressed module opens for ever. Never regenerate these files."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import softleap as sl
from stored.compressed import Network

FOLDER = Path(__file__).with_name("compressed1")


def test_it_gives_the_plain_modules_answers():
    answers = load_file(FOLDER / "answers.safetensors")
    fast = sl.load(FOLDER / "fast.safetensors", Network())
    torch.testing.assert_close(fast(answers["tokens"]), answers["outputs"])
    assert repr(fast).count("fused") == 3
