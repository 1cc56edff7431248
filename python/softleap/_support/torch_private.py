"""Every private name of torch that softleap relies on. A new torch can break only this file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo as disable_dynamo
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.nn.utils.parametrizations import _WeightNorm as WeightNormParametrization
from torch.optim import Optimizer
from torch.optim import optimizer as _optimizer_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "BatchNorm",
    "Dropout",
    "TorchDispatchMode",
    "WeightNormParametrization",
    "disable_dynamo",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
without_subclasses = torch._C.DisableTorchFunctionSubclass
LOG_SOFTMAX = torch.ops.aten._log_softmax.default
LOG_SOFTMAX_BACKWARD = torch.ops.aten._log_softmax_backward_data.default

_MEAN = 1  # at::Reduction::Mean


def is_step_watched(optimizer: Optimizer) -> bool:
    """Whether a hook or the profiler waits for this optimizer's steps."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer_module._global_optimizer_pre_hooks
        or _optimizer_module._global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
    )


def is_mean(loss: Tensor) -> bool:
    """Whether the last operation averaged several values."""
    node = loss.grad_fn
    if node is not None and node.name().startswith("MeanBackward"):
        return bool(node._saved_self_sym_numel > 1)  # type: ignore[attr-defined]
    return getattr(node, "_saved_reduction", None) == _MEAN


def local_shard(dtensor: Any) -> Tensor:
    """The shard itself, where ``to_local`` would go through autograd."""
    shard: Tensor = dtensor._local_tensor
    return shard


def has_no_memory(tensor: Tensor) -> bool:
    """Forward-mode autograd makes zeros that have none."""
    return tensor._is_zerotensor()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def was_written(tensor: Tensor) -> bool:
    """Whether anything has changed the tensor in place since it was made."""
    return bool(tensor._version)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def schema_of(operator: Any) -> Any:
    return operator._schema


def raw_call(operator: Any) -> Any:
    """The operator without its Python wrapper."""
    return operator._op


def forward_pre_hooks(module: nn.Module) -> Iterator[Any]:
    return iter(module._forward_pre_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook runs before or after the module's own ``forward``, or its backward pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_recording() -> bool:
    """Whether a tracer or forward-mode autograd follows the operations on tensors."""
    return (
        forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def uncompiled(module: nn.Module) -> nn.Module:
    """What ``torch.compile`` was given, if it made this module."""
    return getattr(module, "_orig_mod", module)


def raw_cuda_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)
