"""Runs a reference rule over many small segments at once, laid end to end in a copy.

On an accelerator an operation on a small tensor costs only its launch, and a rule is tens of
operations. Joined, the segments share those launches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from softleap._support.torch_private import foreach_add_, foreach_copy_, foreach_zero_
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
    sizes = [part.size for part in parts]
    starts = [0, *accumulate(sizes)]
    columns = {k: [part.flat[k] for part in parts] for k in parts[0].flat}
    stored = {k: torch.cat(column) for k, column in columns.items()}
    values = widened(stored)
    drawn = {
        kind: _noise(kind, rule, parts, seed).to(values[0].dtype)
        for kind in noise.KINDS.keys() & rule.supplied
    }
    if rule.sums and (sums := [p.segment.sums for p in parts if p.segment.sums is not None]):
        foreach_zero_(sums)

    # A rule takes its settings as numbers, so only segments with equal ones share a call.
    for _, group in groupby(
        range(len(parts)), lambda i: i if rule.sums else parts[i].segment.settings
    ):
        places = list(group)
        cut = slice(starts[places[0]], starts[places[-1] + 1])
        apply_rule(
            rule,
            parts[places[0]].segment,
            {k: t[cut] for k, t in values.items()},
            {kind: t[cut] for kind, t in drawn.items()},
        )

    for k in stored.keys() & rule.written:
        if stored[k].element_size() == 2:
            # Each part's sequence, run back to where the bundle begins.
            dithers = [part.segment.dither(-starts[i], k) for i, part in enumerate(parts)]
            round_into(stored[k], values[k], _repeated(dithers, sizes, stored[k].device))
        else:
            stored[k] = values[k].to(stored[k].dtype)
        foreach_copy_(columns[k], stored[k].split(sizes))


def _noise(kind: str, rule: Rule, parts: list[_Part], seed: int) -> Tensor:
    device, each = parts[0].flat[0].device, noise.PER_COUNTER[kind]
    counts = [-(part.size // -each) for part in parts]
    *starts, total = accumulate(counts, initial=0)
    counters = torch.arange(total, device=device) - _repeated(starts, counts, device)
    signed_keys = [(part.segment.noise_key(rule, seed) ^ 2**63) - 2**63 for part in parts]
    padded = noise.draw(
        kind, counters, parts[0].segment.step, _repeated(signed_keys, counts, device)
    )
    pieces = [size for part in parts for size in (part.size, -part.size % each)]
    return torch.cat(padded.split(pieces)[::2])


def _repeated(values: list[int], counts: list[int], device: torch.device) -> Tensor:
    """``repeat_interleave``, without its copy from the host, which would wait for the device."""
    result = torch.zeros(sum(counts), dtype=torch.int64, device=device)
    foreach_add_(result.split(counts), values)
    return result
