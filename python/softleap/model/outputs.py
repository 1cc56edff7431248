"""A model's output of any structure, as a list of tensors."""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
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


def attributes_of(record: Any) -> dict[str, Any]:
    if not hasattr(record, "__dict__"):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    # A transform remembers its inverse weakly, and a twin must make its own.
    return {k: None if isinstance(v, weakref.ref) else v for k, v in vars(record).items()}


def _with_keywords(kind: Any, parts: dict[Any, Any]) -> Any:
    return kind(**parts)


def _with_items(kind: Any, parts: dict[Any, Any]) -> Any:
    try:
        return kind(parts)
    except TypeError:
        return parts


def _with_entries(kind: Any, parts: dict[Any, Any]) -> Any:
    return kind(*parts.values()) if hasattr(kind, "_fields") else kind(list(parts.values()))


def _with_attributes(kind: Any, parts: dict[Any, Any]) -> Any:
    record = kind.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(record, name, part)
    return record


class _Leaf(NamedTuple):
    place: int


class _Branch(NamedTuple):
    make: Callable[[Any, dict[Any, Any]], Any]
    kind: type
    parts: dict[Any, Any]


def _plan(value: Any, leaves: list[Tensor], is_whole: bool = False) -> Any:
    """How to make the value again. It holds none of its tensors, which are added to ``leaves``."""
    if isinstance(value, Tensor):
        leaves.append(value)
        return _Leaf(len(leaves) - 1)
    kind, is_record = type(value), dataclasses.is_dataclass(type(value))
    if isinstance(value, Mapping):  # Hugging Face's outputs are records too
        make, parts = _with_keywords if is_record else _with_items, dict(value.items())
        kind = kind if isinstance(value, dict) or is_record else dict
    elif isinstance(value, tuple | list):
        make, parts = _with_entries, dict(enumerate(value))
    elif isinstance(value, Distribution):
        make, parts = _with_keywords, _arguments(value)
        if "validate_args" in inspect.signature(kind).parameters:
            parts["validate_args"] = False  # checks refuse a mean of parameters, and stop vmap
    elif (
        is_record
        or isinstance(value, SimpleNamespace | Transform)
        # An object of any other class inside the output, such as a cache, is left whole.
        or (is_whole and hasattr(value, "__dict__") and not isinstance(value, nn.Module))
    ):
        make, parts = _with_attributes, attributes_of(value)
    else:
        return value
    return _Branch(make, kind, {key: _plan(part, leaves) for key, part in parts.items()})


def _built(plan: Any, leaves: Sequence[Tensor]) -> Any:
    if isinstance(plan, _Branch):
        return plan.make(plan.kind, {key: _built(part, leaves) for key, part in plan.parts.items()})
    return leaves[plan.place] if isinstance(plan, _Leaf) else plan


def _only(leaves: Sequence[Tensor]) -> Tensor:
    return leaves[0]


def flatten(output: Any) -> tuple[list[Tensor], Rebuild]:
    """Its tensors, and a function that makes the same structure of others."""
    if isinstance(output, Tensor):
        return [output], _only
    leaves: list[Tensor] = []
    plan = _plan(output, leaves, is_whole=True)
    return leaves, partial(_built, plan)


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
