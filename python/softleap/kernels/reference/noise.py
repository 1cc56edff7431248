"""Philox4x32-7 noise. Counter ``(element // 4, step)`` serves four consecutive elements.

Coarse noise takes a byte for each element, so its counter is ``(element // 16, step)``.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_LOW = 2**32 - 1
_ALL = 2**64 - 1
_ROUNDS = 7


def mix(*values: int) -> int:
    """A 64-bit key for a sequence of integers, by SplitMix64's output function."""
    key = 0
    for value in values:
        key = (key + (value + 1) * 0x9E3779B97F4A7C15) & _ALL
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _ALL
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _ALL
        key ^= key >> 31
    return key


def philox(quads: Tensor, step: int, key: int | Tensor) -> Tensor:
    """Four signed 32-bit words for each int64 counter in ``quads``."""
    word0, word1 = quads & _LOW, quads >> 32 & _LOW
    word2, word3 = torch.full_like(quads, step & _LOW), torch.full_like(quads, step >> 32)
    key0, key1 = key & _LOW, key >> 32
    for _ in range(_ROUNDS):
        product0, product1 = word0 * 0xD2511F53, word2 * 0xCD9E8D57  # these wrap, harmlessly
        word0, word1 = (product1 >> 32 ^ word1 ^ key0) & _LOW, product1
        word2, word3 = (product0 >> 32 ^ word3 ^ key1) & _LOW, product0
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return torch.stack((word0, word1, word2, word3), dim=1).int()


def _uniform(words: Tensor) -> Tensor:
    """Uniform on [-1, 1]."""
    return words.float() * 2.0**-31


def _normal(words: Tensor) -> Tensor:
    """Box-Muller in float32: a radius, and half a circle that one more bit mirrors."""
    radial, angular = words.view(-1, 2).unbind(1)
    radius = ((radial & 0x7FFFFFFF).float() * 2.0**-31 + 2.0**-32).log().mul(-2).sqrt()
    angle = angular.float() * (2.0**-31 * math.pi / 2)
    return torch.stack((radius * angle.cos() * (1 - 2 * (angular & 1)), radius * angle.sin()), 1)


def _coarse(words: Tensor) -> Tensor:
    """Uniform on 256 levels in (-1, 1), low byte first."""
    return (words.view(torch.int8).float() + 0.5) * 2.0**-7


KINDS = {"normal": _normal, "uniform": _uniform, "coarse": _coarse}
PER_COUNTER = {"normal": 4, "uniform": 4, "coarse": 16}


def draw(kind: str, counters: Tensor, step: int, key: int | Tensor) -> Tensor:
    """Each counter's float32 values, flat. A tensor gives each counter its own key."""
    return KINDS[kind](philox(counters, step, key)).flatten()
