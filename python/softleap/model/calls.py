"""The one way in which a user's model is called, found by trying it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from softleap._support.torch_private import tree_leaves, was_written
from softleap.data.batch import Inputs, Schema
from softleap.model.outputs import flatten, leaves_of

OutputKey = int | str | None

REFUSALS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
_MOST_CONVERSIONS = 256  # their number doubles with each input of integers


def part_of(output: Any, key: OutputKey) -> Any:
    if key is None or isinstance(output, Tensor):
        return output
    if isinstance(key, int) or isinstance(output, Mapping):
        return output[key]
    return getattr(output, key)


@dataclass(frozen=True)
class Call:
    schema: Schema
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    as_column: bool = False
    output: OutputKey = None  # the part that the likelihood reads; None is all of it
    overwrites: bool = False  # the model works in place on its inputs
    needs_grad: bool = False  # it uses autograd itself
    by_row: tuple[bool, ...] = (True,)  # which of the output's tensors have an entry for each row

    def prepare(self, inputs: Inputs) -> Inputs:
        """From the user's types and device to the model's."""
        moved = (x.to(self.device, dtype) for x, dtype in zip(inputs, self.dtypes, strict=True))
        return tuple(x[:, None] if self.as_column and x.ndim == 1 else x for x in moved)

    def __call__(self, module: Callable[..., Any], inputs: Inputs) -> Any:
        """The inputs are left as they were."""
        if not self.overwrites:
            return self.run(module, inputs)
        with torch.inference_mode(False):
            copies = tuple(x.clone() for x in inputs)
        return self.run(module, copies)

    def run(self, module: Callable[..., Any], inputs: Inputs) -> Any:
        args, kwargs = self.schema.arrange(inputs)
        if not self.needs_grad or torch.is_grad_enabled():
            return part_of(module(*args, **kwargs), self.output)
        with torch.inference_mode(False), torch.enable_grad():
            leaves, rebuild = flatten(part_of(module(*args, **kwargs), self.output))
        return rebuild([leaf.detach() for leaf in leaves])


def keywords_of(module: nn.Module) -> tuple[set[str], bool]:
    """The names that ``forward`` takes, and whether it takes any other too."""
    forward = module.forward
    if (schema := getattr(forward, "schema", None)) is not None:  # TorchScript
        return {argument.name for argument in schema.arguments}, False
    parameters = inspect.signature(forward).parameters.values()
    return {p.name for p in parameters}, any(p.kind is p.VAR_KEYWORD for p in parameters)


def repeated(inputs: Inputs, rows: int) -> Inputs:
    """Exactly this many rows."""
    return tuple(x[torch.arange(rows, device=x.device) % len(x)] for x in inputs)


def _conversions(first: Call, inputs: Inputs) -> Iterator[Call]:
    """Only the model can say whether integers are token ids or measurements."""
    (dtype,) = first.dtypes
    choices = [
        dict.fromkeys([dtype] if x.is_floating_point() else [x.dtype, dtype, torch.int64])
        for x in inputs
    ]
    columns = [False, True] if any(x.ndim == 1 for x in inputs) else [False]
    mixed = itertools.islice(itertools.product(*choices), _MOST_CONVERSIONS)
    kinds = dict.fromkeys([*mixed, (dtype,) * len(inputs)])
    for as_column, dtypes in itertools.product(columns, kinds):
        yield replace(first, dtypes=dtypes, as_column=as_column)


def _tried(module: nn.Module, call: Call, inputs: Inputs) -> Call:
    """The call, with what running it shows."""
    given, rows = tuple(x.clone() for x in call.prepare(inputs)), len(inputs[0])
    try:
        with torch.no_grad():
            output = call.run(module, given)
    except RuntimeError as error:
        if call.needs_grad or "grad" not in str(error):
            raise
        return _tried(module, replace(call, needs_grad=True), inputs)
    if isinstance(output, Tensor) and output.shape[:1] != (rows,):
        raise ValueError(f"{rows} examples gave an output of shape {tuple(output.shape)}")
    overwrites = call.needs_grad or any(was_written(x) or x.requires_grad for x in given)
    call = replace(call, overwrites=overwrites)
    by_row = [leaf.shape[:1] == (rows,) for leaf in leaves_of(output)]
    if not any(by_row):
        raise ValueError("no tensor of the output has an entry for each example")
    if len(by_row) > 1 and rows > 2:  # a parameter may happen to have that length
        with torch.no_grad():
            fewer = leaves_of(call(module, call.prepare(repeated(inputs, 2))))
        by_row = [was and len(leaf) == 2 for was, leaf in zip(by_row, fewer, strict=True)]
    return replace(call, by_row=tuple(by_row))


@torch.inference_mode(False)  # inference tensors do not record being written
def find_call(
    module: nn.Module,
    options: Iterable[tuple[Schema, Inputs]],
    dtype: torch.dtype,
    device: torch.device,
    output: OutputKey = None,
) -> Call:
    """The first arrangement and conversion of the inputs that the model takes."""
    errors: list[Exception] = []
    shapes = ""
    for schema, inputs in options:
        shapes = shapes or ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in inputs)
        for call in _conversions(Call(schema, device, (dtype,), output=output), inputs):
            try:
                return _tried(module, call, inputs)
            except REFUSALS as error:
                errors.append(error)
    if not errors:
        raise ValueError("the data has no numeric inputs")
    causes = "; ".join(list(dict.fromkeys(map(str, errors)))[:4])
    raise ValueError(f"the model cannot take a batch of inputs {shapes}: {causes}") from errors[0]


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def without_unread(module: nn.Module, call: Call, inputs: Inputs) -> Call:
    """A ``forward`` that takes any keyword swallows a batch's row numbers and the like. Later data
    need not have those."""
    names, open_ended = keywords_of(module)
    unnamed = {k: p for k, p in call.schema.kwargs.items() if k not in names and type(p) is int}
    if not open_ended or not unnamed:
        return call
    given = tuple(x.clone() for x in call.prepare(inputs))
    with _Reads() as reads:
        expected = leaves_of(call.run(module, given))
    unread = {place for place in unnamed.values() if id(given[place]) not in reads.ids}
    kept = [place for place in range(len(inputs)) if place not in unread]
    fewer = replace(call, schema=call.schema.only(kept), dtypes=tuple(call.dtypes[p] for p in kept))
    with suppress(*REFUSALS):  # compiled code reads unseen
        found = leaves_of(fewer(module, fewer.prepare(tuple(inputs[place] for place in kept))))
        if unread and all(torch.equal(a, b) for a, b in zip(found, expected, strict=True)):
            return fewer
    return call
