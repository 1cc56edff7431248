"""What running a module on an example tells."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from softleap._support.torch_private import tree_leaves, tree_map_only

_TOLERANCE = 1e-3  # of an output's largest value: far above rounding, far below another function


class _Counting(TorchFunctionMode):
    def __init__(self) -> None:
        self.counts = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.counts[getattr(func, "__name__", "").strip("_")] += 1
        return result


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(example: Any) -> Example:
        if isinstance(example, Mapping):
            return Example((), dict(example))
        if isinstance(example, Tensor | tuple):
            return Example(example if isinstance(example, tuple) else (example,), {})
        raise TypeError(
            "example must be a tensor, a tuple of the module's arguments or a dict of its keyword "
            f"arguments, not {type(example).__name__}"
        )

    def outputs(self, module: nn.Module) -> list[Tensor]:
        """The floating-point ones: a rounding error may change an index."""
        args, kwargs = tree_map_only(Tensor, lambda t: t.detach().clone(), (self.args, self.kwargs))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            leaves = tree_leaves(module(*args, **kwargs))
        return [t.clone() for t in leaves if isinstance(t, Tensor) and t.is_floating_point()]

    def tensor_calls(self, module: nn.Module) -> tuple[dict[str, int], list[Tensor]]:
        """The parts that are called on tensors alone, with their number; and the outputs."""
        names = {part: name for name, part in module.named_modules()}
        calls: dict[str, int] = {}

        def note(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if args and not kwargs and all(type(x) is Tensor for x in args):
                calls.setdefault(names[part], len(args))

        parents = [
            p for p in names if any(p.children()) and not isinstance(p, torch.jit.ScriptModule)
        ]
        hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in parents]
        try:
            return calls, self.outputs(module)
        finally:
            for hook in hooks:
                hook.remove()

    def operations(self, module: nn.Module) -> Counter[str]:
        """How often each of torch's functions makes a tensor."""
        counting = _Counting()
        with counting:
            self.outputs(module)
        return counting.counts

    def outline(self) -> list[list[Any]] | None:
        """Each argument's name, shape and type, and none of its values. None unless all are
        tensors."""
        named = [*((None, x) for x in self.args), *self.kwargs.items()]
        if not all(isinstance(x, Tensor) and not x.is_nested for _, x in named):
            return None
        return [[name, list(x.shape), str(x.dtype).removeprefix("torch.")] for name, x in named]

    @staticmethod
    def like(outline: list[list[Any]]) -> Example:
        """Made-up values. Integers are ones, which serve as token, mask and length alike."""
        made = []
        for name, shape, dtype in outline:
            x = torch.ones(shape, dtype=getattr(torch, dtype), device="cpu")
            if x.is_floating_point():
                x.view(-1).copy_(torch.arange(x.numel(), dtype=torch.float64, device="cpu").sin())
            made.append((name, x))
        return Example(
            tuple(x for name, x in made if name is None), {name: x for name, x in made if name}
        )


def agree(ours: list[Tensor], theirs: list[Tensor], tolerance: float = _TOLERANCE) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        scale = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        return torch.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))
