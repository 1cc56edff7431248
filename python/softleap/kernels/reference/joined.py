"""Runs a reference rule over many small segments at once, laid end to end in a copy.

On an accelerator an operation on a small tensor costs only its launch, and a rule is tens of
operations. Joined, the segments share those launches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from softleap.kernels.reference import noise
from softleap.kernels.reference.driver import CHUNK, Segment, apply_rule, run_segment, widened
from softleap.kernels.reference.precision import round_into

if TYPE_CHECKING:
    from softleap.kernels.rules import Rule

_SMALL = 2**20  # elements; more keep a GPU busy for as long as a launch takes


class _Part(NamedTuple):
    segment: Segment
    flat: dict[int, Tensor]
    size: int


def pays_on(device: torch.device) -> bool:
    return device.type != "cpu"


def run_segments(rule: Rule, segments: Sequence[Segment], seed: int) -> None:
    """As ``run_segment`` on each. They are on one device, and share no memory that is written."""
    alike: dict[Hashable, list[_Part]] = defaultdict(list)
    for segment in segments:
        flat = segment.flat()
        if 0 < (size := flat[0].numel()) < _SMALL:
            formats = tuple(None if t is None else t.dtype for t in segment.dense)
            alike[segment.step, formats].append(_Part(segment, flat, size))
        else:
            run_segment(rule, segment, seed)
    for parts in alike.values():
        parts.sort(key=lambda part: part.segment.settings)
        for bundle in _bundles(parts):
            if len(bundle) == 1:
                run_segment(rule, bundle[0].segment, seed)
            else:
                _run_bundle(rule, bundle, seed)


def _bundles(parts: list[_Part]) -> Iterator[list[_Part]]:
    first = size = 0
    for place, part in enumerate(parts):
        size += part.size
        if size > CHUNK:
            yield parts[first:place]
            first, size = place, part.size
    yield parts[first:]


def _run_bundle(rule: Rule, parts: list[_Part], seed: int) -> None:
    columns = {k: [part.flat[k] for part in parts] for k in parts[0].flat}
    stored = {k: torch.cat(column) for k, column in columns.items()}
    values = widened(stored)
    drawn = _noise(rule, parts, seed, values[0])
    if rule.sums and (sums := [p.segment.sums for p in parts if p.segment.sums is not None]):
        torch._foreach_zero_(sums)

    # A rule takes its settings as numbers, so only segments with equal ones share a call.
    first = 0
    for _, group in groupby(parts, lambda part: id(part) if rule.sums else part.segment.settings):
        run = list(group)
        cut = slice(first, first := first + sum(part.size for part in run))
        apply_rule(
            rule,
            run[0].segment,
            {k: t[cut] for k, t in values.items()},
            {kind: t[cut] for kind, t in drawn.items()},
        )

    for k in rule.written:
        if k not in stored:
            continue
        if stored[k].element_size() == 2:
            _round(stored[k], values[k], parts, k)
        else:
            stored[k] = values[k].to(stored[k].dtype)
        torch._foreach_copy_(columns[k], stored[k].split([part.size for part in parts]))


def _noise(rule: Rule, parts: list[_Part], seed: int, like: Tensor) -> dict[str, Tensor]:
    return {
        kind: torch.cat(
            [
                draw(like[: part.size], 0, part.segment.step, part.segment.noise_key(rule, seed))
                for part in parts
            ]
        )
        for kind, draw in (("normal", noise.normal), ("uniform", noise.uniform))
        if kind in rule.supplied
    }


def _round(stored: Tensor, values: Tensor, parts: list[_Part], operand: int) -> None:
    sizes = [part.size for part in parts]
    for part, target, source in zip(parts, stored.split(sizes), values.split(sizes), strict=True):
        round_into(target, source, 0, part.segment.rounding_key(), operand)
