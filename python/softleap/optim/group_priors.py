"""The minibatch sampler's prior on each tensor, kept as plain values in its group.

``group["inferred"]`` holds a (spread, inclusion) for each parameter. The spread is the scale
that the prior would have at temperature 1, so it stays right when the temperature changes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from softleap.kernels import launch, rules
from softleap.kernels.force import Force, dead_zone, force_of
from softleap.mcmc.hyperparameters import Hyperparameters, fan_in_scale
from softleap.optim.base import Group
from softleap.optim.row_sums import real_size, row_sums
from softleap.priors import Prior, SpikeSlab, as_prior

_COLDEST = 1e-3  # an inferred scale grows without bound as the temperature falls
_FIRST_INCLUSION = 0.5


class Fixed(NamedTuple):
    """What a group's prior leaves no freedom in; None is inferred."""

    prior: Prior
    force: float
    scale: float | None
    shape: float
    inclusion: float | None

    @property
    def infers(self) -> bool:
        return self.scale is None or self.inclusion is None


class Member(NamedTuple):
    """A parameter that has state."""

    group: Group
    place: int  # in its group
    key: int  # among all the optimizer's parameters
    param: Tensor
    state: dict[str, Tensor]


def record(name: str, members: Sequence[Member], values: Sequence[object]) -> None:
    """Sets each member's entry in its group's tuple of that name."""
    groups = {id(member.group): member.group for member in members}
    entries = {key: list(group[name]) for key, group in groups.items()}
    for member, value in zip(members, values, strict=True):
        entries[id(member.group)][member.place] = value
    for key, group in groups.items():
        group[name] = tuple(entries[key])


@functools.lru_cache(maxsize=4096)
def _fixed(plain: tuple[tuple[str, Any], ...], has_target: bool) -> Fixed:
    prior = as_prior(dict(plain))
    if has_target and isinstance(prior, SpikeSlab):
        if prior.inclusion is not None:
            raise ValueError("sparsity= and inclusion= both set the share of zeros: give one")
        prior = SpikeSlab(prior.scale, 1.0)
    values = (getattr(prior, name, 1.0) for name in ("scale", "shape", "inclusion"))
    return Fixed(prior, float(force_of(prior)), *values)


def fixed_of(group: Group) -> Fixed:
    if type(group["prior"]) is not dict:
        group["prior"] = as_prior(group["prior"]).to_plain()
    return _fixed(tuple(group["prior"].items()), group["sparsity"] is not None)


def _hyper_scale(group: Group, param: Tensor) -> float:
    return float(group["hyper_scale"] or fan_in_scale(param.shape))


def first_inferred(group: Group) -> tuple[tuple[float, float], ...]:
    return tuple((_hyper_scale(group, param), _FIRST_INCLUSION) for param in group["params"])


def _cooling(group: Group, fixed: Fixed) -> float:
    """An inferred scale over its spread."""
    power = 0.5 if fixed.force == Force.NORMAL else 1.0
    return float(max(group["temperature"], _COLDEST) ** -power)


def kernel_terms(group: Group) -> list[tuple[float, float, float, float]]:
    """Force, scale, shape and soft threshold, for each of the group's parameters."""
    _, force, scale, shape, inclusion = fixed = fixed_of(group)
    if scale is not None and inclusion is not None:
        return [(force, scale, shape, dead_zone(scale, inclusion))] * len(group["params"])
    cooling = _cooling(group, fixed)
    return [
        (force, b := scale or spread * cooling, shape, dead_zone(b, inclusion or share))
        for spread, share in group["inferred"]
    ]


def redraw(members: Sequence[Member], seed: int, step: int, backend: str) -> None:
    """The Gibbs step for whatever the members' priors leave to be inferred."""
    fixed = [fixed_of(member.group) for member in members]
    groups = [member.group for member in members]
    settings = np.array([(f.force, 1.0, f.shape) for f in fixed])
    rows = [(member.param, None, None) for member in members]
    _, statistic, nonzero = row_sums(rules.ENERGY, rows, settings, backend).T[:, :, None]
    # Pruned weights say nothing of the scale of the others.
    sizes = [
        real_size(m.param) if m.group["sparsity"] is None else int(count)
        for m, count in zip(members, nonzero[:, 0], strict=True)
    ]
    starts = [_hyper_scale(member.group, member.param) for member in members]
    drawn = Hyperparameters([f.prior for f in fixed], sizes, starts)
    temperatures = np.array([[max(group["temperature"], _COLDEST)] for group in groups])
    drawn.draw(np.random.default_rng((seed, step)), statistic / temperatures, nonzero)

    inferred = []
    for row, group in enumerate(groups):
        spread = float(drawn.scale[row, 0]) / _cooling(group, fixed[row])
        inclusion = float(drawn.inclusion[row, 0])
        if 2 * step <= group["warmup"]:
            # Weights that start at zero, or with no zeros, would hold these there for ever.
            spread, inclusion = max(spread, starts[row]), min(inclusion, _FIRST_INCLUSION)
        inferred.append((spread, inclusion))
    record("inferred", members, inferred)

    spiked = [m for m, f in zip(members, fixed, strict=True) if f.force == Force.SPIKE_SLAB]
    _lift([m for m in spiked if m.group["sparsity"] is None], seed, step, backend)


def _lift(members: Sequence[Member], seed: int, step: int, backend: str) -> None:
    """The Gibbs step conditions on the weights, so the latents are drawn afresh."""
    if not members:
        return
    terms = {key: kernel_terms(g) for key, g in {id(m.group): m.group for m in members}.items()}
    launch(
        rules.LIFT,
        ([member.state["latent"] for member in members], [member.param for member in members]),
        np.array([terms[id(member.group)][member.place][3] for member in members]),
        seed=seed,
        step=step,
        keys=[member.key for member in members],
        backend=backend,
    )
