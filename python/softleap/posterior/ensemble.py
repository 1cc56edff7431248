"""Run a model at each of its stored draws, in bounded memory."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import memory
from softleap.compression.examples import Example
from softleap.data.batch import Inputs, Schema
from softleap.data.columns import Rows, require_finite
from softleap.data.fields import Fields
from softleap.data.sources import Source
from softleap.model import models, probes
from softleap.model.calls import Call, OutputKey, find_call, keywords_of, repeated
from softleap.model.outputs import Group, Rebuild, flatten
from softleap.posterior.assembly import Assembly
from softleap.posterior.sparse_draws import SparseDraws, SparsePath
from softleap.posterior.store import NOISE, DrawStore, draw_bytes

# Running a draw overwrites the model's weights, so threads take turns.
_RUNNING = threading.RLock()
# Draws run together under vmap while a group's activations stay in the cache.
_GROUP_BYTES = 8 << 20
_MIN_GROUP, _BEST_GROUP, _MIN_ROWS = 8, 32, 128

Outputs = tuple[list[Tensor], Rebuild]  # each leaf with the draws in front


@dataclass(frozen=True)
class Interface:
    """How the fit called its model."""

    schema: Schema
    input_dims: list[int]
    output: OutputKey = None
    takes_one_row: bool = False  # and no more


@dataclass(frozen=True)
class Block:
    """Rows that are run together."""

    inputs: Inputs
    fields: Fields  # as the user gave them
    place: Rows  # among all the examples
    call: Call
    row_bytes: float

    @property
    def rows(self) -> int:
        return len(self.inputs[0])


class Ensemble:
    def __init__(self, model: nn.Module, store: DrawStore, interface: Interface) -> None:
        self.model, self.store, self.interface = model, store, interface
        self.names = [name for name in store.slots if name != NOISE]
        self._live = models.tensors_of(model)
        self.device = self._live[self.names[0]].device
        self._calls: dict[object, tuple[Call, float]] = {}
        self._weight_bytes = draw_bytes(store.slots, store.dtype, zeros=0)
        self._can_vmap = True
        self._twin: nn.Module | None = None
        self._sparse = SparsePath()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_twin": None, "_sparse": SparsePath()}

    def of(self, store: DrawStore) -> Ensemble:
        """The same model at other draws."""
        other = Ensemble(self.model, store, self.interface)
        other._calls, other._can_vmap, other._twin = self._calls, self._can_vmap, self._twin
        if store.slots == self.store.slots:
            other._sparse = self._sparse.sibling()
        return other

    @property
    def size(self) -> int:
        return sum(self.store.counts)

    def outputs(self, source: Source) -> Any:
        """Every output, as ``(chains, draws, rows, ...)``."""
        whole = Assembly(len(source), dim=1)
        for block in self.blocks(source):
            groups = self.groups(block)
            first = next(groups)
            each_row = sum(leaf[0].nbytes for leaf in first.leaves) * self.size / block.rows
            if not whole.leaves:
                memory.require(each_row * len(source), "all the outputs", "Use predict instead.")
            by_leaf = zip(*(group.leaves for group in (first, *groups)), strict=True)
            whole.put(block.place, [torch.cat(parts) for parts in by_leaf], first.by_row)
        return first.rebuild([t.unflatten(0, (len(self.store.counts), -1)) for t in whole.leaves])

    def first_draw(self, call: Call, inputs: Inputs) -> list[Tensor]:
        """The tensors of its output."""
        with _RUNNING, self._plain_arithmetic():
            weights = {name: self.store.get(name, 0, slice(1)) for name in self.names}
            return self._run_one(call, inputs, weights)[0]

    def input_readers(self, table: Tensor) -> list[str]:
        """The weights of the linear layers that read this, the model's only input."""
        with _RUNNING:
            call, _ = self._call(self.interface.schema, (table,))
            read = probes.watch(self.model, call, call.prepare(repeated((table,), 2))).input_readers
        return [name for name, weight in self._live.items() if id(weight) in read]

    def module(self, weights: dict[str, Tensor]) -> nn.Module:
        with _RUNNING:
            module = models.private_copy(self.model)
        models.assign(module, weights)
        return module

    def _call(self, schema: Schema, given: Inputs) -> tuple[Call, float]:
        """How to call the model on inputs like these, and the bytes that a row makes."""
        key, interface = (*schema.inputs, *((x.shape[1:], x.dtype) for x in given)), self.interface
        if key not in self._calls:
            probe = repeated(given, 1 if interface.takes_one_row else 3)
            options = [(schema, probe)]
            with _RUNNING:
                call = find_call(
                    self.model, options, self.store.dtype, self.device, interface.output
                )
                sample = call.prepare(probe)
                row_bytes = probes.watch(self.model, call, sample).made_bytes / len(sample[0])
            if [x.ndim for x in sample[: len(interface.input_dims)]] != interface.input_dims:
                raise ValueError(
                    f"the inputs have {[x.ndim for x in sample]} dimensions, but those of the fit "
                    f"had {interface.input_dims}: the first must count the examples"
                )
            self._calls.clear()
            self._calls[key] = call, row_bytes
            return call, row_bytes
        return self._calls[key]

    def blocks(
        self, source: Source, most_rows: int | None = None, whole: bool = False
    ) -> Iterator[Block]:
        """``whole`` makes one block of all the rows."""
        schema, first = self.interface.schema, source.first(3)
        if schema.kwargs:
            schema = schema.extended(first, keywords_of(self.model)[0])
        with _RUNNING:
            call, row_bytes = self._call(schema, schema.inputs_of(first))
        rows = min(memory.chunk_rows(row_bytes, self.device), most_rows or len(source))
        few_rows = int((_GROUP_BYTES / _BEST_GROUP - self._weight_bytes) / row_bytes)
        may_group = self._can_vmap and not self._sparse.pays(self.model, self.store, row_bytes)
        if may_group and self.store.capacity >= _BEST_GROUP and few_rows >= _MIN_ROWS:
            rows = min(rows, few_rows)  # narrow layers run faster on many draws than on many rows
        parts = source.parts(len(source) if whole else 1 if self.interface.takes_one_row else rows)
        for part, fields in zip(parts, source.read(parts), strict=True):
            inputs = call.prepare(schema.inputs_of(fields))
            for x in inputs:
                require_finite(x, "inputs", part)
            yield Block(inputs, fields, part, call, row_bytes)

    def groups(self, block: Block, every: int = 1) -> Iterator[Group]:
        """The block's outputs by chain and draw. Thinning keeps each chain's last draw."""
        length = self.store.capacity
        together = int(_GROUP_BYTES / (block.rows * block.row_bytes + self._weight_bytes))
        sparse = self._sparse_draws(block)
        run: Callable[[Call, Inputs], Outputs | None]
        for index in range(len(self.store.counts)):
            start = (length - 1) % every
            while start < length:
                if sparse:
                    run = partial(_run_sparse, sparse, index, range(start, length, every))
                else:
                    count = together if self._can_vmap and together >= _MIN_GROUP else 1
                    run = partial(
                        self._run_dense, index, slice(start, start + count * every, every)
                    )
                if (group := self._run(block, run)) is not None:
                    draws = slice(start, start := start + len(group.output) * every, every)
                    yield replace(group, noise=self._noise(index, draws, group))

    def _sparse_draws(self, block: Block) -> SparseDraws | None:
        if block.call.needs_grad or not self._sparse.pays(self.model, self.store, block.row_bytes):
            return None

        def example() -> Example:
            rows = 1 if self.interface.takes_one_row else 2
            args, kwargs = block.call.schema.arrange(repeated(block.inputs, rows))
            return Example(tuple(args), dict(kwargs))

        with _RUNNING:
            return self._sparse.draws(self.model, self.store, example)

    def _noise(self, chain: int, draws: slice, group: Group) -> Tensor | None:
        if NOISE not in self.store.slots:
            return None
        noise = self.store.get(NOISE, chain, draws).to(self.device)
        return noise.reshape(len(noise), *[1] * (group.output.ndim - 2), -1)

    def _run(self, block: Block, run: Callable[[Call, Inputs], Outputs | None]) -> Group | None:
        """None if the model turns out not to work under vmap."""
        # A model that ends in squeeze() would drop the dimension of a single row.
        doubles = block.rows == 1 and not self.interface.takes_one_row
        inputs = repeated(block.inputs, 2) if doubles else block.inputs
        with _RUNNING, self._plain_arithmetic():
            found = run(block.call, inputs)
        if found is None:
            return None
        (leaves, rebuild), by_row = found, block.call.by_row
        if doubles:
            leaves = [t[:, :1] if rows else t for t, rows in zip(leaves, by_row, strict=True)]
        return Group(leaves, None, by_row, rebuild)

    @contextmanager
    def _plain_arithmetic(self) -> Iterator[None]:
        """A caller's autocast would cache the first draw's weights, and use them for all."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _run_dense(self, chain: int, draws: slice, call: Call, inputs: Inputs) -> Outputs | None:
        weights = {name: self.store.get(name, chain, draws) for name in self.names}
        run = self._run_one if len(weights[self.names[0]]) == 1 else self._run_together
        return run(call, inputs, weights)

    def _run_one(self, call: Call, inputs: Inputs, weights: dict[str, Tensor]) -> Outputs:
        for name, value in weights.items():
            self._live[name].copy_(value[0])
        leaves, rebuild = flatten(call(self.model, inputs))
        # A model may return one of its parameters, which the next draw will overwrite.
        return [leaf.detach().clone()[None] for leaf in leaves], rebuild

    def _run_together(
        self, call: Call, inputs: Inputs, weights: dict[str, Tensor]
    ) -> Outputs | None:
        # What a pass under vmap leaves in a module can be neither used nor copied.
        twin = self._twin = self._twin or models.private_copy(self.model, self._live.values())
        rebuilds = []

        def run(draw: dict[str, Tensor]) -> list[Tensor]:
            leaves, rebuild = flatten(call(models.bound(twin, draw), inputs))
            rebuilds.append(rebuild)
            return leaves

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                leaves = torch.vmap(run)({n: w.to(self.device) for n, w in weights.items()})
        except (RuntimeError, ValueError, TypeError):  # a real fault recurs in the plain loop
            self._can_vmap = False
            return None
        return leaves, rebuilds[0]


def _run_sparse(
    sparse: SparseDraws, chain: int, draws: range, call: Call, inputs: Inputs
) -> Outputs:
    """As many of the draws as have outputs that stay in the cache."""
    by_draw: list[list[Tensor]] = []
    for index in draws:
        leaves, rebuild = flatten(call(partial(sparse.run, chain, index), inputs))
        by_draw.append([leaf.clone() for leaf in leaves])  # as in _run_one
        if len(by_draw) * sum(leaf.nbytes for leaf in leaves) >= _GROUP_BYTES // _MIN_GROUP:
            break
    return [torch.stack(leaf) for leaf in zip(*by_draw, strict=True)], rebuild
