"""Rows innermost: the same computation in a memory layout that suits narrow, batched layers.

With activations stored as (chains, features, rows), the first layer of all chains is one matrix
product, and biases, sums over rows and softmax run along long contiguous vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from softleap._support.torch_private import LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD, TorchDispatchMode


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim != 2 or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return functional.linear(input, weight, bias)
    product = weight @ input.T
    return (product if bias is None else product + bias[:, None]).T


def _logistic_loss(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    given = {name: value for name, value in options.items() if value is not None}
    if list(given) != ["reduction"] or given["reduction"] != "sum":
        return functional.binary_cross_entropy_with_logits(input, target, **options)
    return (functional.softplus(input, threshold=40) - input * target).sum()


_REWRITES: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.binary_cross_entropy_with_logits: _logistic_loss,
}


class FastLayers(TorchFunctionMode):
    """Linear layers return the transpose of a contiguous (features, rows) tensor, and the logistic
    loss takes a form whose gradient is two operations under ``vmap``, not twenty.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REWRITES.get(func, func)(*args, **(kwargs or {}))


class StridedSoftmax(TorchDispatchMode):
    """``log_softmax`` keeps the layout of its input, where torch would make it contiguous."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        count = {LOG_SOFTMAX: 1, LOG_SOFTMAX_BACKWARD: 2}.get(func)
        if count is None or args[0].ndim < 2 or args[count - 1].stride(-2) != 1:
            return func(*args, **(kwargs or {}))
        last = args[0].ndim - 1
        dim = args[count] % (last + 1)
        dim = {last: last - 1, last - 1: last}.get(dim, dim)
        return func(*(t.mT.contiguous() for t in args[:count]), dim, *args[count + 1 :]).mT
