"""The module that ``compress`` returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from torch import nn

from softleap._support.files import FilePath
from softleap._support.torch_private import has_hooks
from softleap.compression import storage
from softleap.compression.frozen import WEIGHTED
from softleap.compression.fusing import fused_in, whole_runner
from softleap.compression.runner import Runner
from softleap.compression.sparse_layers import NonZeros, SparseLayer
from softleap.layers.tracing import is_wrapped


class Compressed(nn.Module):
    """Called as the module was. Printing it shows each layer's zeros, bytes and kernel."""

    def __init__(self, module: nn.Module, outline: list[list[Any]] | None) -> None:
        super().__init__()
        self.module, self.outline = module, outline
        self.training = False
        self.register_load_state_dict_post_hook(_forget)  # type: ignore[no-untyped-call]

    @cached_property
    def _shortcuts(self) -> tuple[Runner | None, Callable[..., Any]]:
        module = self.module
        return whole_runner(module), module if is_wrapped(module) else module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.training or has_hooks(self):
            return super().__call__(*args, **kwargs)
        # A small network takes less time than two of torch's module calls do.
        whole, forward = self._shortcuts
        if whole and len(args) == 1 and not kwargs and (output := whole.run(args[0])) is not None:
            return output
        return forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            raise RuntimeError(
                "a compressed module is for inference: call its eval(), or train the module "
                "that it was made from"
            )
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Its parts stay in evaluation mode, in which they were folded together."""
        self.training = mode
        return self

    def save(self, path: FilePath) -> None:
        """Writes the non-zero weights to a safetensors file, which ``softleap.load`` reads."""
        storage.save(path, self.module, self.outline)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_shortcuts"}

    def __repr__(self) -> str:
        rows = [("layer", "weight", "zeros", "bytes", "kernel")]
        for name, part in self.module.named_modules():
            if isinstance(part, WEIGHTED):
                rows.append((name or type(part).__name__, *_describe(part)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(f"{cell:{side}{w}}" for cell, side, w in zip(r, "<<>><", widths, strict=True))
            for r in rows
        )
        return "Compressed(\n" + "".join(f"  {line.rstrip()}\n" for line in lines) + ")"


def _describe(layer: Any) -> tuple[str, str, str, str]:
    if isinstance(layer, SparseLayer):
        shape, kernel = layer.weight_shape, layer.kernel
        weight = NonZeros(layer.positions, layer.values)
    else:
        shape, kernel = tuple(layer.weight.shape), "PyTorch"
        weight = NonZeros.of(layer.weight.cpu().float())
    size = sum(tensor.nbytes for tensor in storage.packed("", weight, shape).values())
    zeros = 1 - len(weight.values) / max(1, math.prod(shape))
    return "x".join(map(str, shape)), f"{zeros:.1%}", f"{size:,}", kernel


def _forget(compressed: Compressed, _: object) -> None:
    vars(compressed).pop("_shortcuts", None)
    for fused in fused_in(compressed).values():
        fused.forget()
    for part in compressed.modules():
        if isinstance(part, SparseLayer):
            part.forget()
