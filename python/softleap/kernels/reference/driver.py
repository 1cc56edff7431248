"""Runs a reference rule over one segment, as csrc/cpu does a compiled one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from softleap.kernels.reference import noise
from softleap.kernels.reference.precision import dither_at, round_into

if TYPE_CHECKING:
    from softleap.kernels.rules import Rule

CHUNK = 2**22  # elements at a time, which bounds the temporaries


@dataclass(slots=True)
class Segment:
    """One chain of one row."""

    dense: Sequence[Tensor | None]  # gapless and laid out alike; elements count in memory order
    settings: tuple[float, ...]
    chain: int
    key: int
    step: int
    sums: Tensor | None

    def flat(self) -> dict[int, Tensor]:
        """The operands that are present, by their place."""
        present = ((k, t) for k, t in enumerate(self.dense) if t is not None)
        return {k: t.as_strided((t.numel(),), (1,)) for k, t in present}

    def noise_key(self, rule: Rule, seed: int) -> int:
        return noise.mix(seed, *rule.name.encode(), self.chain, self.key)

    def dither(self, element: int, operand: int) -> int:
        return dither_at(element, noise.mix(self.key, self.step), operand)


def widened(stored: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """The operands in the type of the arithmetic."""
    is_double = any(t.dtype == torch.float64 for t in stored.values())
    dtype = torch.float64 if is_double else torch.float32
    return {k: t if t.dtype == dtype else t.to(dtype) for k, t in stored.items()}


def apply_rule(
    rule: Rule, segment: Segment, values: Mapping[int, Tensor], drawn: Mapping[str, Tensor]
) -> None:
    """Updates ``values`` under the segment's settings, and adds to its sums."""
    arguments: dict[str, Any] = dict(zip(rule.settings, segment.settings, strict=True))
    if "step" in rule.supplied:
        arguments["step"] = segment.step
    terms = rule.reference(*map(values.get, range(len(rule.operands))), **arguments, **drawn)
    if terms and segment.sums is not None:
        segment.sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])


def run_segment(rule: Rule, segment: Segment, seed: int) -> None:
    flat = segment.flat()
    if segment.sums is not None:
        segment.sums.zero_()
    size = flat[0].numel()
    for first in range(0, size, CHUNK):
        stored = flat if size <= CHUNK else {k: t[first : first + CHUNK] for k, t in flat.items()}
        values = widened(stored)
        drawn = {}
        for kind in noise.KINDS.keys() & rule.supplied:
            like, each = values[0], noise.PER_COUNTER[kind]
            counters = torch.arange(
                first // each, -((first + len(like)) // -each), device=like.device
            )
            padded = noise.draw(kind, counters, segment.step, segment.noise_key(rule, seed))
            drawn[kind] = padded[: len(like)].to(like.dtype)
        apply_rule(rule, segment, values, drawn)
        for k, target in stored.items():
            if k not in rule.written or target is values[k]:
                continue
            if target.element_size() == 2:
                round_into(target, values[k], segment.dither(first, k))
            else:
                target.copy_(values[k])
