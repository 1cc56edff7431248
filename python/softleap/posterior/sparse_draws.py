"""Runs draws on the sparse kernels, straight from their masks and values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from softleap._support.torch_private import foreach_copy_
from softleap.compression.examples import Example
from softleap.compression.front import sparse_copy
from softleap.compression.frozen import WEIGHTED
from softleap.compression.fusing import runners_in, whole_runner
from softleap.compression.runner import Prepared
from softleap.compression.sparse_layers import NonZeros, SparseLayer, is_thin, may_pay
from softleap.model import models
from softleap.posterior.store import NOISE, DrawStore

# Below both of these, many draws at once under vmap are faster than one at a time.
_LEAST_WEIGHTS, _LEAST_ROW_BYTES = 1 << 14, 1 << 15
_KEPT_BYTES, _BYTES_PER_WEIGHT = 512 << 20, 40  # for draws that are ready to run


def _non_zeros(model: nn.Module, store: DrawStore) -> dict[str, float]:
    """The mean number in each layer whose weight the draws have, by the layer's name."""
    first = models.first_names(model)
    slots = {
        name: first.get(f"{name}.weight".lstrip("."), "")
        for name, part in model.named_modules()
        if isinstance(part, WEIGHTED)
    }
    return {
        name: store.slots[slot].size * (1 - store.zero_share(slot))
        for name, slot in slots.items()
        if slot in store.slots
    }


def _are_sparse(model: nn.Module, store: DrawStore, wide: bool) -> bool:
    """Whether the kernels are the faster way. It does not depend on how many rows there are, or on
    what ran before, so neither does a prediction's path."""
    if store.dtype != torch.float32 or not any(slot.sparse for slot in store.slots.values()):
        return False
    if not all(parameter.is_cpu for parameter in model.parameters()):
        return False
    if prune.is_pruned(model) or any(map(parametrize.is_parametrized, model.modules())):
        return False  # its weights are computed from the draws
    size = 0
    for name, count in _non_zeros(model, store).items():
        weights = model.get_submodule(name).weight.numel()  # type: ignore[operator]
        size += weights * is_thin(weights, count)
    return size >= _LEAST_WEIGHTS or (size > 0 and wide)


class SparseModel:
    """One sparse copy of the model, which takes on the weights of one draw after another."""

    def __init__(self, module: nn.Module, model: nn.Module, store: DrawStore) -> None:
        self.module, self.runners, self.whole = module, runners_in(module), whole_runner(module)
        first = models.first_names(model)
        self.layers: dict[SparseLayer, str] = {}  # to their slots
        self.fixed = 0  # non-zeros that no draw changes, but each one's plans hold
        for name, part in module.named_modules():
            slot = first.get(f"{name}.weight".lstrip("."), "")
            if isinstance(part, SparseLayer) and slot in store.slots:
                self.layers[part] = slot
            elif isinstance(part, SparseLayer):
                self.fixed += len(part.values)
        named = ((first.get(name, name), t) for name, t in models.tensors_of(module).items())
        self.others = [(slot, tensor) for slot, tensor in named if slot in store.slots]

    @staticmethod
    def of(model: nn.Module, store: DrawStore, example: Example) -> SparseModel | None:
        counts = _non_zeros(model, store)

        def choose(name: str, weight: Tensor) -> bool:
            return may_pay(tuple(weight.shape), counts.get(name, int(weight.count_nonzero())))

        try:
            module = sparse_copy(model, example, choose)
        except Exception:  # the plain way may work, and if not it reports the fault
            return None
        made = None if module is None else SparseModel(module, model, store)
        if not made or store.slots.keys() - {NOISE, *made.layers.values(), *dict(made.others)}:
            return None
        return made


@dataclass
class _Draw:
    weights: list[NonZeros]
    others: list[Tensor]
    prepared: list[Prepared]  # for each runner


class SparseDraws:
    """One thread at a time may use it, or any other on the same model."""

    def __init__(self, model: SparseModel, store: DrawStore) -> None:
        self._model, self._store = model, store
        self._kept: dict[tuple[int, int], _Draw] = {}
        self._bytes = 0

    def _draw(self, chain: int, index: int) -> _Draw:
        if (chain, index) in self._kept:
            return self._kept[chain, index]
        model, store = self._model, self._store
        draw = _Draw(
            [NonZeros(*store.non_zeros(slot, chain, index)) for slot in model.layers.values()],
            [store.get(slot, chain, slice(index, index + 1))[0] for slot, _ in model.others],
            [Prepared() for _ in model.runners],
        )
        size = _BYTES_PER_WEIGHT * (model.fixed + sum(len(w.values) for w in draw.weights))
        size += sum(tensor.nbytes for tensor in draw.others)
        if self._bytes + size <= _KEPT_BYTES:
            self._kept[chain, index], self._bytes = draw, self._bytes + size
        return draw

    def run(self, chain: int, index: int, /, *args: Any, **kwargs: Any) -> Any:
        model, draw = self._model, self._draw(chain, index)
        for runner, prepared in zip(model.runners, draw.prepared, strict=True):
            runner.prepared = prepared
        # A network that is ready has its own weights.
        whole = model.whole if len(args) == 1 and not kwargs else None
        if whole and whole.is_ready_for(args[0]) and (output := whole.run(args[0])) is not None:
            return output
        for layer, weight in zip(model.layers, draw.weights, strict=True):
            layer.hold(weight)
        if draw.others:
            foreach_copy_([tensor for _, tensor in model.others], draw.others)
        return model.module(*args, **kwargs)


@dataclass
class SparsePath:
    """What an ensemble has found out about running its draws sparse. Each step is taken once."""

    _model: list[SparseModel | None] = field(default_factory=list)  # shared with its siblings
    _pays: dict[bool, bool] = field(default_factory=dict)
    _draws: SparseDraws | None = None

    def sibling(self) -> SparsePath:
        """For other draws of the same tensors."""
        return SparsePath(self._model)

    def pays(self, model: nn.Module, store: DrawStore, row_bytes: float) -> bool:
        wide = row_bytes >= _LEAST_ROW_BYTES
        if wide not in self._pays:
            self._pays[wide] = _are_sparse(model, store, wide)
        return self._pays[wide]

    def draws(
        self, model: nn.Module, store: DrawStore, example: Callable[[], Example]
    ) -> SparseDraws | None:
        """None if the model cannot be made sparse."""
        if not self._model:
            self._model.append(SparseModel.of(model, store, example()))
        if self._draws is None and (sparse := self._model[0]):
            self._draws = SparseDraws(sparse, store)
        return self._draws
