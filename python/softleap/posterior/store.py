"""Draws in bounded memory: dense tensors as they are, sparse ones as a bit mask and values."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from softleap._support import memory

Array = NDArray[Any]
Convert = Callable[[list[Tensor], Tensor | None], list[Tensor]]  # to a tensor for each slot
NOISE = "/noise"  # stored like a parameter, under a name that no parameter has
_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Slot:
    shape: tuple[int, ...]
    sparse: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def draw_bytes(slots: Mapping[str, Slot], dtype: torch.dtype, zeros: float) -> float:
    """The size of one draw when this share of its sparse tensors is zero."""
    return sum(
        slot.size * (dtype.itemsize * (1 - zeros) + 1 / 8 if slot.sparse else dtype.itemsize)
        for slot in slots.values()
    )


class _Dense:
    def __init__(self, chains: int, draws: int, size: int, dtype: np.dtype[Any]) -> None:
        self.values = np.empty((chains, draws, size), dtype)

    def put(self, chain: int, start: int, block: Array) -> None:
        self.values[chain, start : start + len(block)] = block

    def get(self, chain: int, draws: slice) -> Array:
        return self.values[chain, draws]

    def part(self, chains: list[int], draws: slice) -> _Dense:
        part = copy.copy(self)
        part.values = self.values[slice(None) if len(chains) == len(self.values) else chains, draws]
        return part

    def export(self, counts: Sequence[int]) -> dict[str, Array]:
        if min(counts) == self.values.shape[1]:
            return {"values": self.values.reshape(-1)}
        return {
            "values": np.concatenate(
                [v[:n].ravel() for v, n in zip(self.values, counts, strict=True)]
            )
        }

    def restore(self, parts: Mapping[str, Array], counts: Sequence[int]) -> None:
        rows = parts["values"].reshape(sum(counts), self.values.shape[2])
        if min(counts) == self.values.shape[1] and rows.dtype == self.values.dtype:
            self.values = rows.reshape(self.values.shape)  # a full store is never written to
            return
        for chain, block in enumerate(np.split(rows, np.cumsum(counts)[:-1])):
            self.put(chain, 0, block)


class _Sparse:
    def __init__(self, chains: int, draws: int, size: int, dtype: np.dtype[Any]) -> None:
        self.size, self.dtype = size, dtype
        self.masks = _Dense(chains, draws, -(-size // 8), np.dtype(np.uint8))
        self.values: list[list[Array]] = [[] for _ in range(chains)]

    def put(self, chain: int, start: int, block: Array) -> None:
        present = block != 0
        masks = np.packbits(present, axis=1)
        self.masks.put(chain, start, masks)
        self.values[chain][start:] = _deal(block.ravel()[np.flatnonzero(present)], masks)

    def get(self, chain: int, draws: slice) -> Array:
        present = np.unpackbits(self.masks.get(chain, draws), axis=1, count=self.size)
        block = np.zeros(present.shape, self.dtype)
        block.ravel()[np.flatnonzero(present.view(bool))] = np.concatenate(
            self.values[chain][draws]
        )
        return block

    def part(self, chains: list[int], draws: slice) -> _Sparse:
        part = copy.copy(self)
        part.masks = self.masks.part(chains, draws)
        part.values = [self.values[chain][draws] for chain in chains]
        return part

    def export(self, counts: Sequence[int]) -> dict[str, Array]:
        kept = [draw for chain, n in zip(self.values, counts, strict=True) for draw in chain[:n]]
        values = np.concatenate([np.empty(0, self.dtype), *kept])
        return {"mask": self.masks.export(counts)["values"], "values": values}

    def restore(self, parts: Mapping[str, Array], counts: Sequence[int]) -> None:
        self.masks.restore({"values": parts["mask"]}, counts)
        masks = parts["mask"].reshape(sum(counts), self.masks.values.shape[2])
        draws = iter(_deal(parts["values"].astype(self.dtype), masks))
        self.values = [[next(draws) for _ in range(count)] for count in counts]


def _deal(values: Array, masks: Array) -> list[Array]:
    """Split the non-zero values of several draws by draw."""
    ends = np.bitwise_count(masks).sum(axis=1, dtype=np.int64).cumsum().tolist()
    bounds = [0, *ends]
    if bounds[-1] != len(values):
        raise ValueError(f"a mask marks {bounds[-1]} values, but there are {len(values)}")
    return [values[start:end] for start, end in zip(bounds, ends, strict=False)]


class DrawStore:
    """Room for ``chains`` times ``draws`` values of each slot, on the CPU, in the user's units."""

    def __init__(
        self,
        slots: Mapping[str, Slot],
        chains: int,
        draws: int,
        dtype: torch.dtype,
        *,
        zeros: float = 0.0,
        convert: Convert | None = None,
    ) -> None:
        memory.require(
            chains * draws * draw_bytes(slots, dtype, zeros),
            f"{chains} chains of {draws} draws",
            "Ask for fewer draws or chains.",
        )
        self.slots, self.capacity, self.dtype = dict(slots), draws, dtype
        self.counts = [0] * chains
        self._convert = convert
        array_type = torch.empty(0, dtype=dtype).numpy().dtype
        self._columns = {
            name: (_Sparse if slot.sparse else _Dense)(chains, draws, slot.size, array_type)
            for name, slot in slots.items()
        }

    def append(self, chain: int, weights: Sequence[Tensor], noise: Tensor | None = None) -> None:
        """Copy in one draw: a tensor for each slot in order, in the sampler's units."""
        self.extend(chain, [w.detach()[None] for w in weights], noise)

    def extend(self, chain: int, weights: Sequence[Tensor], noise: Tensor | None = None) -> None:
        """Copy in several draws, counted by the first dimension of each tensor."""
        start, count = self.counts[chain], len(weights[0])
        if start + count > self.capacity:
            raise IndexError(f"chain {chain} has room for only {self.capacity} draws")
        blocks = [w.detach() for w in weights]
        if self._convert is not None:
            blocks = self._convert(blocks, noise)
        for (name, column), block in zip(self._columns.items(), blocks, strict=True):
            values = block.to("cpu", self.dtype).numpy()
            column.put(chain, start, values.reshape(count, self.slots[name].size))
        self.counts[chain] += count  # last, so that an interrupt leaves no half-written draw

    def get(self, name: str, chain: int, draws: slice = slice(None)) -> Tensor:
        """Some draws of one chain, as ``(draws, *shape)``. It may be a view: do not write to it."""
        rows = self._columns[name].get(chain, slice(*draws.indices(self.counts[chain])))
        return torch.from_numpy(rows.reshape(len(rows), *self.slots[name].shape))

    def non_zeros(self, name: str, chain: int, index: int) -> tuple[Tensor, Tensor]:
        """One draw's flat positions and values. A sparse one is not expanded."""
        column = self._columns[name]
        if isinstance(column, _Sparse):
            present = np.unpackbits(column.masks.values[chain, index], count=column.size)
            positions, values = np.flatnonzero(present.view(bool)), column.values[chain][index]
        else:
            positions = np.flatnonzero(column.values[chain, index])
            values = column.values[chain, index, positions]
        return torch.from_numpy(positions), torch.from_numpy(values)

    def draw(self, chain: int, index: int) -> dict[str, Tensor]:
        return {name: self.get(name, chain, slice(index, index + 1))[0] for name in self.slots}

    def blocks(self, name: str, chain: int) -> Iterator[Tensor]:
        """All draws of one chain, a few at a time."""
        count = max(1, _BLOCK_VALUES // self.slots[name].size)
        for start in range(0, self.counts[chain], count):
            yield self.get(name, chain, slice(start, start + count))

    def whole(self, name: str) -> Tensor:
        """A new dense tensor ``(chains, draws, *shape)``."""
        shape = (len(self.counts), self.capacity, *self.slots[name].shape)
        size = math.prod(shape) * self.dtype.itemsize
        memory.require(size, f"all draws of {name}", "Use mean(), std() or predict() instead.")
        whole = torch.empty(shape, dtype=self.dtype)
        for chain, place in enumerate(whole):
            start = 0
            for block in self.blocks(name, chain):
                place[start : start + len(block)] = block
                start += len(block)
        return whole

    def zero_share(self, name: str) -> float:
        column = self._columns[name]
        if isinstance(column, _Sparse):
            present = sum(len(draw) for chain in column.values for draw in chain)
        else:
            present = int(np.count_nonzero(column.values))
        return 1 - present / (sum(self.counts) * self.slots[name].size)

    def zero_share_of_sparse_slots(self, costs: Mapping[str, int]) -> float:
        sizes = {name: slot.size * costs[name] for name, slot in self.slots.items() if slot.sparse}
        return sum(self.zero_share(name) * size for name, size in sizes.items()) / sum(
            sizes.values()
        )

    def attach(self, other: DrawStore) -> None:
        """Take over the slots of a store that holds more about the same draws."""
        self.slots |= other.slots
        self._columns |= other._columns

    def rectangle(self, last: int | None = None) -> tuple[DrawStore, list[int]]:
        """The most draws that leave the chains equally long, or their ``last`` few, and the chains
        kept. It shares memory with this store, which only ever grows."""
        length = max(self.counts, key=lambda n: n * sum(count >= n for count in self.counts))
        kept = [chain for chain, count in enumerate(self.counts) if count >= length]
        return self.part(kept, slice(max(length - (last or length), 0), length)), kept

    def part(self, chains: list[int], draws: slice) -> DrawStore:
        part = copy.copy(self)
        part.slots, part.capacity = dict(self.slots), len(range(*draws.indices(self.capacity)))
        part.counts = [part.capacity] * len(chains)
        part._columns = {name: c.part(chains, draws) for name, c in self._columns.items()}
        part._convert = None  # it would keep the training data alive
        return part

    @classmethod
    def from_state(
        cls, slots: Mapping[str, Slot], state: Mapping[str, Tensor], dtype: torch.dtype
    ) -> DrawStore:
        """A full store from a file's ``state_dict``, whose claims it checks first."""
        counts = state["counts"].tolist()
        for name, slot in slots.items():
            each = -(-slot.size // 8) if slot.sparse else slot.size
            stored = state[f"{'mask' if slot.sparse else 'values'}/{name}"].numel()
            if min(slot.shape, default=1) < 1 or len(counts) * max(counts) * each != stored:
                raise ValueError(f"{name} does not have the size that is claimed for it")
        store = cls(slots, len(counts), max(counts), dtype, zeros=1.0)
        store.load_state_dict(state)
        return store

    def state_dict(self) -> dict[str, Tensor]:
        """Flat tensors, chain after chain and draw after draw. They may be views."""
        state = {"counts": torch.tensor(self.counts)}
        for name, column in self._columns.items():
            for part, array in column.export(self.counts).items():
                state[f"{part}/{name}"] = torch.from_numpy(array)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        counts = state["counts"].tolist()
        if len(counts) != len(self.counts) or not 0 <= min(counts) <= max(counts) <= self.capacity:
            raise ValueError(f"chains of {counts} draws do not fit this store")
        for name, column in self._columns.items():
            parts = ("mask", "values") if self.slots[name].sparse else ("values",)
            column.restore({part: state[f"{part}/{name}"].numpy() for part in parts}, counts)
        self.counts = counts
