"""Runs a reference rule over one segment, as csrc/cpu does a compiled one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from softleap.kernels.reference import noise
from softleap.kernels.reference.precision import round_into

if TYPE_CHECKING:
    from softleap.kernels.rules import Rule

_CHUNK = 2**22  # elements at a time, which bounds the temporaries


def run_segment(
    rule: Rule,
    dense: Sequence[Tensor | None],
    settings: Sequence[float],
    *,
    seed: int,
    chain: int,
    key: int,
    step: int,
    sums: Tensor | None,
) -> None:
    """``dense`` are gapless and laid out alike; elements count in memory order."""
    flat = {k: t.as_strided((t.numel(),), (1,)) for k, t in enumerate(dense) if t is not None}
    is_double = any(t.dtype == torch.float64 for t in flat.values())
    dtype = torch.float64 if is_double else torch.float32
    arguments: dict[str, Any] = dict(zip(rule.settings, settings, strict=True))
    if "step" in rule.supplied:
        arguments["step"] = step
    if sums is not None:
        sums.zero_()

    size = flat[0].numel()
    for first in range(0, size, _CHUNK):
        stored = flat if size <= _CHUNK else {k: t[first : first + _CHUNK] for k, t in flat.items()}
        values = {k: t if t.dtype == dtype else t.to(dtype) for k, t in stored.items()}
        for kind, draw in (("normal", noise.normal), ("uniform", noise.uniform)):
            if kind in rule.supplied:
                noise_key = noise.mix(seed, *rule.name.encode(), chain, key)
                arguments[kind] = draw(values[0], first, step, noise_key)

        terms = rule.reference(*map(values.get, range(len(dense))), **arguments)

        if terms and sums is not None:
            sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])
        for k, target in stored.items():
            if k not in rule.written or target is values[k]:
                continue
            if target.element_size() == 2:
                round_into(target, values[k], first, noise.mix(key, step), k)
            else:
                target.copy_(values[k])
