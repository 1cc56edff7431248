"""Run a model at each of its stored draws, in bounded memory."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import memory
from softleap._support.torch_private import tree_flatten, tree_map_only, tree_unflatten
from softleap.data import sources
from softleap.model import models
from softleap.model.intake import require_finite
from softleap.model.models import InputForm, Inputs
from softleap.posterior.store import NOISE, DrawStore, draw_bytes

# Running a draw overwrites the model's weights, so threads take turns.
_RUNNING = threading.RLock()
# Draws run together under vmap while a group's activations stay in the cache.
_GROUP_BYTES = 8 << 20
_MIN_GROUP, _BEST_GROUP, _MIN_ROWS = 8, 32, 128


@dataclass(frozen=True)
class Block:
    """Rows that are run together."""

    inputs: Inputs
    targets: Tensor | None  # as the user gave them
    first_row: int
    row_bytes: float
    overwritten: bool

    @property
    def rows(self) -> int:
        return len(self.inputs[0])


@dataclass(frozen=True)
class Group:
    """The outputs ``(draws, rows, ...)`` of some draws, and their noise, ready to broadcast."""

    output: Any
    noise: Tensor | None


def map_rows(function: Callable[[Tensor], Tensor], output: Any, rows: int, dim: int) -> Any:
    """Apply a function to the parts of an output that have one entry per row."""
    return tree_map_only(
        Tensor, lambda t: function(t) if t.shape[dim : dim + 1] == (rows,) else t, output
    )


def _at_least_two(inputs: Inputs) -> Inputs:
    """A model that ends in ``squeeze()`` would drop the batch dimension of a single row."""
    return inputs if len(inputs[0]) > 1 else tuple(torch.cat([x, x]) for x in inputs)


class Ensemble:
    def __init__(self, model: nn.Module, store: DrawStore, input_dims: list[int]) -> None:
        self.model, self.store, self.input_dims = model, store, input_dims
        self.names = [name for name in store.slots if name != NOISE]
        self._live = models.tensors_of(model)
        self.device = self._live[self.names[0]].device
        self._forms: dict[object, tuple[InputForm, float]] = {}
        self._weight_bytes = draw_bytes(store.slots, store.dtype, zeros=0)
        self._can_vmap = True

    @property
    def size(self) -> int:
        return sum(self.store.counts)

    def run_draw(self, inputs: Inputs, chain: int, index: int) -> Any:
        draw = self.store.draw(chain, index)
        return self._run_one(inputs, {name: draw[name] for name in self.names})

    def outputs(self, source: sources.Source) -> Any:
        """Every output, as ``(chains, draws, rows, ...)``."""
        whole: list[Tensor] = []
        for block in self.blocks(source):
            start = 0
            for group in self.groups(block):
                leaves, layout = tree_flatten(group.output)
                by_row = [leaf.shape[1:2] == (block.rows,) for leaf in leaves]
                whole = whole or list(map(self._room, leaves, [len(source) * b for b in by_row]))
                draws = slice(start, start := start + len(leaves[0]))
                rows = slice(block.first_row, block.first_row + block.rows)
                for room, leaf, has_rows in zip(whole, leaves, by_row, strict=True):
                    room[(draws, rows) if has_rows else draws] = leaf
        return tree_unflatten([t.unflatten(0, (len(self.store.counts), -1)) for t in whole], layout)

    def _room(self, leaf: Tensor, rows: int) -> Tensor:
        shape = (self.size, rows, *leaf.shape[2:]) if rows else (self.size, *leaf.shape[1:])
        memory.require(math.prod(shape) * leaf.itemsize, "all the outputs", "Use predict instead.")
        return leaf.new_empty(shape)

    def module(self, weights: dict[str, Tensor]) -> nn.Module:
        with _RUNNING:
            module = models.private_copy(self.model)
        models.assign(module, weights)
        return module

    def _form(self, given: Inputs) -> tuple[InputForm, float]:
        key = tuple((x.shape[1:], x.dtype) for x in given)
        if key not in self._forms:
            with _RUNNING:
                form, _ = models.find_input_form(
                    self.model,
                    _at_least_two(tuple(x[:3] for x in given)),
                    self.store.dtype,
                    self.device,
                )
                sample = _at_least_two(form(tuple(x[:3] for x in given)))
                row_bytes = models.watch(self.model, sample).made_bytes / len(sample[0])
            if [x.ndim for x in sample] != self.input_dims:
                raise ValueError(
                    f"the inputs have {[x.ndim for x in sample]} dimensions, but those of the fit "
                    f"had {self.input_dims}: the first must count the examples"
                )
            self._forms = {key: (form, row_bytes)}
        return self._forms[key]

    def blocks(self, source: sources.Source, max_rows: int | None = None) -> Iterator[Block]:
        count = len(self.input_dims)
        first = sources.read_once(source, slice(0, 3))
        if len(first) not in (count, count + 1):
            raise ValueError(
                f"the model takes {count} input(s), but the data has {len(first)} fields"
            )
        form, row_bytes = self._form(first[:count])
        rows = min(memory.chunk_rows(row_bytes, self.device), max_rows or len(source))
        few_rows = int((_GROUP_BYTES / _BEST_GROUP - self._weight_bytes) / row_bytes)
        if self._can_vmap and self.store.capacity >= _BEST_GROUP and few_rows >= _MIN_ROWS:
            rows = min(rows, few_rows)  # narrow layers run faster on many draws than on many rows
        parts = sources.slices(len(source), rows)
        for part, fields in zip(parts, source.read(parts), strict=True):
            inputs = form(fields[:count])
            for x in inputs:
                require_finite(x, "inputs", part.start)
            targets = fields[count] if len(fields) > count else None
            yield Block(inputs, targets, part.start, row_bytes, form.overwritten)

    def groups(self, block: Block, every: int = 1) -> Iterator[Group]:
        """The block's outputs by chain and draw. Thinning keeps each chain's last draw."""
        length = self.store.capacity
        together = int(_GROUP_BYTES / (block.rows * block.row_bytes + self._weight_bytes))
        for index in range(len(self.store.counts)):
            start = (length - 1) % every
            while start < length:
                count = together if self._can_vmap and together >= _MIN_GROUP else 1
                draws = slice(start, start + count * every, every)
                output = self._run(block, {n: self.store.get(n, index, draws) for n in self.names})
                if output is not None:
                    start = draws.stop
                    yield Group(output, self._noise(index, draws, output))

    def _noise(self, chain: int, draws: slice, output: Any) -> Tensor | None:
        if NOISE not in self.store.slots:
            return None
        noise = self.store.get(NOISE, chain, draws).to(self.device)
        return noise.reshape(len(noise), *[1] * (output.ndim - 2), -1)

    def _run(self, block: Block, weights: dict[str, Tensor]) -> Any:
        """None if the model turns out not to work under vmap."""
        inputs = _at_least_two(block.inputs)
        if block.overwritten:
            inputs = tuple(x.clone() for x in inputs)
        if len(weights[self.names[0]]) == 1:
            output = self._run_one(inputs, {name: value[0] for name, value in weights.items()})
        else:
            with _RUNNING:
                output = self._run_together(inputs, weights)
        return map_rows(lambda t: t[:, :1], output, 2, dim=1) if block.rows == 1 else output

    @contextmanager
    def _plain_arithmetic(self) -> Iterator[None]:
        """A caller's autocast would cache the first draw's weights, and use them for all."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _run_one(self, inputs: Inputs, weights: dict[str, Tensor]) -> Any:
        with _RUNNING, self._plain_arithmetic():
            for name, value in weights.items():
                self._live[name].copy_(value)
            return tree_map_only(Tensor, _own_draw, self.model(*inputs))

    def _run_together(self, inputs: Inputs, weights: dict[str, Tensor]) -> Any:
        def run(draw: dict[str, Tensor]) -> Any:
            return torch.func.functional_call(self.model, draw, inputs)

        attributes = models.tensor_attributes(self.model)
        try:
            with self._plain_arithmetic(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return torch.vmap(run)({n: w.to(self.device) for n, w in weights.items()})
        except (RuntimeError, ValueError, TypeError):  # a real fault recurs in the plain loop
            self._can_vmap = False
            return None
        finally:
            models.put_back(attributes)


def _own_draw(output: Tensor) -> Tensor:
    """A model may return one of its parameters, which the next draw will overwrite."""
    return output.detach().clone()[None]
