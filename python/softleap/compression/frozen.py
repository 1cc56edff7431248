"""A copy of a module with plain, fixed weights."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from softleap._support.torch_private import forward_pre_hooks, uncompiled
from softleap.model.models import private_copy

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d)


def frozen_copy(module: nn.Module) -> nn.Module:
    """In evaluation mode, with pruning masks and parametrizations multiplied out."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    for name, p in module.named_parameters():
        if nn.parameter.is_lazy(p):
            raise ValueError(f"{name} has no values yet: run the module once before compressing it")
        if not p.is_cpu or (p.is_floating_point() and p.dtype != torch.float32):
            raise TypeError(
                f"the sparse kernels take float32 on the CPU, but {name} is {p.dtype} on "
                f"{p.device}: pass module.float().cpu()"
            )
    copy = private_copy(uncompiled(module))
    with torch.inference_mode(False):
        for part in list(copy.modules()):
            _remove_masks(part)
            if isinstance(part, WEIGHTED) and parametrize.is_parametrized(part):
                _remove_parametrizations(part)
    for p in copy.parameters():
        p.grad = None
        p.requires_grad_(False)
    return copy


def _remove_masks(module: nn.Module) -> None:
    if any(isinstance(hook, prune.BasePruningMethod) for hook in forward_pre_hooks(module)):
        for name, _ in list(module.named_buffers(recurse=False)):
            pruned = name.removesuffix("_mask")
            if hasattr(module, f"{pruned}_orig"):
                # prune.remove writes to this parameter, which another module may share.
                original = getattr(module, f"{pruned}_orig")
                setattr(module, f"{pruned}_orig", nn.Parameter(original.detach().clone()))
                prune.remove(module, pruned)


def _remove_parametrizations(module: nn.Module) -> None:
    """torch's own function would change the class, which the copy shares with the original."""
    names = list(module.get_submodule("parametrizations").keys())  # type: ignore[operator]
    values = {name: getattr(module, name).detach().clone() for name in names}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value))
