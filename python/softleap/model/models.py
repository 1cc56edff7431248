"""Private copies of the user's model, and its tensors by name."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _CopyingAnyTensor(TorchFunctionMode):
    """``deepcopy`` refuses computed tensors, as a forward pass leaves, and some sparse ones."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and (not args[0].is_leaf or args[0].layout != torch.strided):
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


@torch.inference_mode(False)  # or the copy could not be written to afterwards
def private_copy(model: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """A copy in evaluation mode, with half precision widened to float32. The tensors in
    ``sharing`` are not copied."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    ready: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):
        ready[id(buffer)] = nn.UninitializedBuffer().to(buffer.device, buffer.dtype)
    try:
        private = copy.deepcopy(model, dict(ready))
    except RuntimeError:
        with _CopyingAnyTensor():
            private = copy.deepcopy(model, ready)
    parameters = list(private.parameters())
    for parameter in parameters:
        if not parameter.is_leaf:  # TorchScript's copies are differentiable clones
            parameter.detach_().requires_grad_()
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in parameters):
        private.float()
    if any(p.is_cuda for p in parameters):
        for layer in private.modules():
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()  # cuDNN wants them in one block
    return private.eval()


def bound(model: nn.Module, values: Mapping[str, Tensor]) -> Callable[..., Any]:
    """The model as a function, with these in place of its own tensors."""
    # Each place once: torch would swap a layer that has two names twice, and not put it back.
    first = {id(tensor): name for name, tensor in tensors_of(model).items()}
    places = {
        name: values[first[id(tensor)]]
        for prefix, module in model.named_modules()
        for listing in (module.named_parameters, module.named_buffers)
        for name, tensor in listing(prefix, recurse=False, remove_duplicate=False)
        if first[id(tensor)] in values
    }
    return lambda *args, **kwargs: torch.func.functional_call(
        model, places, args, kwargs, tie_weights=False
    )


def frozen(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if not p.requires_grad]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name, a tied one under its first name."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def first_names(model: nn.Module) -> dict[str, str]:
    """Every name of every parameter, to the first name of that parameter."""
    first = {id(p): name for name, p in model.named_parameters()}
    return {name: first[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}


def assign(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    live = tensors_of(model)
    with torch.no_grad():
        for name, value in values.items():
            if live[name].layout == torch.strided:
                live[name].copy_(value)
            else:  # the number of entries may differ
                owner, _, own = name.rpartition(".")
                sparse = value.to_sparse(layout=live[name].layout).to(live[name].device)
                setattr(model.get_submodule(owner), own, sparse)


@contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Let the body overwrite the tensors; it gets their saved values."""
    with torch.no_grad():
        saved = [tensor.clone() for tensor in tensors]
        try:
            yield saved
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)
