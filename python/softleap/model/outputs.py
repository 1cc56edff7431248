"""A model's output of any structure, as a list of tensors."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property

Rebuild = Callable[[Sequence[Tensor]], Any]


def _arguments(distribution: Distribution) -> dict[str, Any]:
    """What it was made from."""
    kind, found = type(distribution), {}
    for name in inspect.signature(kind).parameters:
        own = "base_dist" if name == "base_distribution" else name
        is_derived = isinstance(getattr(kind, own, None), lazy_property) and own not in vars(
            distribution
        )
        if not is_derived and hasattr(distribution, own):
            found[name] = getattr(distribution, own)
    for first, others in (
        ("logits", ["probs"]),
        ("scale_tril", ["covariance_matrix", "precision_matrix"]),
        ("covariance_matrix", ["precision_matrix"]),
    ):
        found = {name: v for name, v in found.items() if first not in found or name not in others}
    return found


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: _mapped(part, change) for key, part in value.items()}
        is_record = dataclasses.is_dataclass(value)  # as Hugging Face's outputs are
        return type(value)(**items) if is_record else items
    if isinstance(value, tuple | list):
        parts = [_mapped(part, change) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, Distribution):
        # Checks would refuse a mean of parameters, and stop vmap.
        may_check = "validate_args" in inspect.signature(type(value)).parameters
        unchecked: dict[str, Any] = {"validate_args": False} if may_check else {}
        return type(value)(**_mapped(_arguments(value), change), **unchecked)
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | Transform):
        twin = copy.copy(value)
        vars(twin).update(_mapped(vars(value), change))
        return twin
    return value


def _only(leaves: Sequence[Tensor]) -> Tensor:
    return leaves[0]


def flatten(output: Any) -> tuple[list[Tensor], Rebuild]:
    """Its tensors, and a function that makes the same structure of others."""
    if isinstance(output, Tensor):
        return [output], _only
    leaves: list[Tensor] = []

    def collect(leaf: Tensor) -> Tensor:
        leaves.append(leaf)
        return leaf

    template = _mapped(output, collect)

    def rebuild(others: Sequence[Tensor]) -> Any:
        remaining = iter(others)
        return _mapped(template, lambda _: next(remaining))

    return leaves, rebuild


def leaves_of(output: Any) -> list[Tensor]:
    return flatten(output)[0]


@dataclasses.dataclass(frozen=True)
class Group:
    """The outputs of some draws on the same rows. Each leaf has the draws in front, and then
    the rows if ``by_row`` says so. The Gaussian noise of each draw is ready to broadcast."""

    leaves: list[Tensor]
    noise: Tensor | None = None
    by_row: tuple[bool, ...] = (True,)
    rebuild: Rebuild = _only

    @property
    def output(self) -> Tensor:
        """A named likelihood has only this one."""
        return self.leaves[0]

    def each_draw(self) -> Iterator[Any]:
        return map(self.rebuild, zip(*self.leaves, strict=True))
