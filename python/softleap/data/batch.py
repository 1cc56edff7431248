"""A batch, and how its fields become a model's arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from softleap.data.columns import Column, numeric, take
from softleap.data.fields import Fields, Nesting, filled, is_positional, keys_of

Inputs = tuple[Tensor, ...]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_NO_TARGETS = "the data has no targets: give (X, y), a Dataset of such pairs, or dicts with labels"


class Batch(NamedTuple):
    """The inputs are flat, so that any code can move or cut them; a ``Schema`` nests them."""

    inputs: Inputs
    target: Tensor
    weight: Tensor | None = None  # of each example, or of each of its labels

    def take(self, rows: Tensor | slice) -> Batch:
        weight = None if self.weight is None else take(self.weight, rows)
        return Batch(tuple(take(x, rows) for x in self.inputs), take(self.target, rows), weight)


@dataclass(frozen=True)
class Schema:
    """Plain values only, since a posterior stores them. The leaves of ``args`` and ``kwargs``
    are places in ``inputs``, which like ``target`` are keys of fields."""

    inputs: list[str]
    target: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def positional(cls, count: int) -> Schema:
        return cls([f"#{place}" for place in range(count)], f"#{count}", list(range(count)))

    def arrange(self, inputs: Inputs) -> tuple[Sequence[Any], dict[str, Any]]:
        if not self.kwargs and all(type(place) is int for place in self.args):
            return inputs, {}
        return filled(self.args, inputs), filled(self.kwargs, inputs)

    def only(self, places: Sequence[int]) -> Schema:
        """Without the keywords whose inputs are at other places."""
        moved = {place: new for new, place in enumerate(places)}
        kwargs = {k: v for k, v in self.kwargs.items() if set(keys_of(v)) <= moved.keys()}
        args, kwargs = filled([self.args, kwargs], moved)
        return replace(self, inputs=[self.inputs[p] for p in places], args=args, kwargs=kwargs)

    def extended(self, fields: Fields, accepted: Collection[str]) -> Schema:
        """With the keywords that the model takes and the fit had no use for, such as a mask."""
        if self.args or not set(self.inputs) <= fields.keys():
            return self
        known = (*self.inputs, *self.kwargs, self.target, *_TARGET_KEYS)
        new = [k for k, f in fields.items() if k in accepted and isinstance(f, Tensor)]
        added = {k: p for p, k in enumerate((k for k in new if k not in known), len(self.inputs))}
        return replace(self, inputs=[*self.inputs, *added], kwargs=self.kwargs | added)

    def _match(self, given: Sequence[str]) -> tuple[list[str], str | None]:
        """The keys of the inputs and the target, in data that may have another form."""
        inputs, loose = self.inputs, [key for key in given if is_positional(key)]
        if len(inputs) == 1 and inputs[0] not in given:
            others = [key for key in given if key not in (self.target, *_TARGET_KEYS)]
            inputs = loose[:1] or (others if len(others) == 1 else inputs)
        spare = [key for key in loose if key not in inputs]
        if len(spare) > 1 or any(is_positional(key) and key not in given for key in inputs):
            raise ValueError(
                f"the model takes {len(inputs)} input(s), but the data has {len(given)} fields"
            )
        if missing := [key for key in inputs if key not in given]:
            raise ValueError(f"the data lacks {missing}, which the fit had as inputs")
        targets = (key for key in (*spare, self.target, *_TARGET_KEYS) if key in given)
        return inputs, next((k for k in targets if k not in inputs or k == self.target), None)

    def column_names(self, count: int) -> list[str]:
        """Of a table that is the only input."""
        return self.columns.get(self.inputs[0]) or [f"x{place}" for place in range(count)]

    def columns_for(self, given: Sequence[str]) -> dict[str | None, list[str] | None]:
        inputs, target = self._match(given)
        pairs = zip((*inputs, target), (*self.inputs, self.target), strict=True)
        return {key: self.columns.get(own) for key, own in pairs}

    def inputs_of(self, fields: Fields) -> Inputs:
        return tuple(numeric(fields[key], "inputs") for key in self._match(list(fields))[0])

    def target_of(self, fields: Fields) -> Column:
        if (key := self._match(list(fields))[1]) is None:
            raise ValueError(_NO_TARGETS)
        return fields[key]


def _target_key(nesting: Nesting, accepted: Collection[str], asked: str | None) -> str:
    keys = list(keys_of(nesting))
    if asked is not None:
        if asked not in keys:
            raise ValueError(f"target={asked!r} is not among the batch's keys {keys}")
        return asked
    if len(keys) < 2:
        raise ValueError(_NO_TARGETS)
    if is_positional(keys[-1]):
        return str(keys[-1])
    usual = [key for key in _TARGET_KEYS if key in keys]
    unread = [key for key in keys if key not in accepted and not is_positional(key)]
    if len(usual) != 1 and len(unread) != 1:
        raise ValueError(f"there is no telling which of {keys} is the target: give target=")
    return str((usual if len(usual) == 1 else unread)[0])


def _without(nesting: Nesting, dropped: Collection[str]) -> Nesting:
    def is_kept(part: Nesting) -> bool:
        return any(key not in dropped for key in keys_of(part))

    if isinstance(nesting, dict):
        return {name: _without(part, dropped) for name, part in nesting.items() if is_kept(part)}
    if isinstance(nesting, list):
        return [_without(part, dropped) for part in nesting if is_kept(part)]
    return nesting


def possible_schemas(
    fields: Fields,
    nesting: Nesting,
    columns: dict[str, list[str]],
    accepted: Collection[str],
    open_ended: bool,
    target: str | None = None,
) -> Iterator[Schema]:
    """The ways in which a training loop might call a model on this batch, the commonest first.

    ``accepted`` has the names that its ``forward`` takes, and ``open_ended`` says if any will do.
    """
    target = _target_key(nesting, accepted, target)
    text = [k for k, f in fields.items() if not isinstance(f, Tensor) and not is_positional(k)]
    rest = _without(nesting, [target, *text])
    parts = rest if isinstance(rest, list) else [rest]
    loose = [key for key in keys_of(parts) if is_positional(key)]
    named = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
    wanted = {name: part for name, part in named.items() if open_ended or name in accepted}

    calls: list[tuple[list[Any], dict[str, Any]]] = [(loose, wanted), (parts, {}), ([parts], {})]
    if len(keys := list(keys_of(parts))) == 1:
        calls.append((keys, {}))
    if "labels" in accepted:  # an encoder and decoder makes the decoder's inputs from them
        calls.append((loose, {**wanted, "labels": target}))
    for place, call in enumerate(calls):
        inputs = list(keys_of(list(call)))
        if inputs and call not in calls[:place]:
            args, kwargs = filled(list(call), {key: place for place, key in enumerate(inputs)})
            yield Schema(inputs, target, args, kwargs, columns)
