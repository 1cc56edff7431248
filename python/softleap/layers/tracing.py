"""Reads a module's graph with torch.fx, and declines where the graph would not be the module."""

from __future__ import annotations

import copy
import itertools
import operator
import pickle
import random
import threading
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from softleap._support.torch_private import has_hooks

# While it traces, fx replaces methods of nn.Module for the whole process.
_TRACING = threading.RLock()
IN_PLACE_OPERATORS = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def is_wrapped(module: nn.Module) -> bool:
    """Whether calling it may do more than call its ``forward``."""
    return has_hooks(module) or type(module).__call__ is not nn.Module.__call__


def is_altered(module: nn.Module) -> bool:
    """Whether calling it may do more than its class's ``forward``."""
    return is_wrapped(module) or "forward" in vars(module)


class _Proxy(fx.Proxy):
    """fx's own proxy records ``a += b`` as ``a + b``, which other names for ``a`` would miss."""


def _recorder(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: a.tracer.create_proxy("call_function", function, (a, b), {})


for _function in IN_PLACE_OPERATORS:
    setattr(_Proxy, f"__{_function.__name__}__", _recorder(_function))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, leaves: tuple[type, ...]) -> None:
        super().__init__()
        self.leaves, self.thread = leaves, threading.get_ident()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            isinstance(m, self.leaves)
            or is_altered(m)
            or super().is_leaf_module(m, module_qualified_name)
        )

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self.thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)


class _Caller(nn.Module):
    """Gives ``forward`` only its inputs, so that its other arguments keep their defaults."""

    def __init__(self, module: nn.Module, inputs: Callable[[], list[fx.Proxy]]) -> None:
        super().__init__()
        self.module, self.inputs = module, inputs

    def forward(self) -> Any:
        return type(self.module).forward(self.module, *self.inputs())


def trace(module: nn.Module, inputs: int = 1, leaves: tuple[type, ...] = ()) -> fx.Graph | None:
    """The graph of the class's ``forward`` on so many tensors. The module is left as it was.

    None if ``forward`` branches on its inputs, keeps state, or makes tensors or random numbers
    from nothing: a graph would freeze those. Compare the graph with the module before trusting it.
    """
    tracer = _Tracer(leaves)

    def placeholders() -> list[fx.Proxy]:
        return [tracer.create_proxy("placeholder", f"input_{i}", (), {}) for i in range(inputs)]

    try:
        with _TRACING:
            caller = _Caller(_stand_in(module, leaves), placeholders)
            before = _state(caller)
            graph = tracer.trace(caller)
            if _state(caller) != before:
                return None
    except Exception:  # forward is the user's code, and may refuse a proxy in any way
        return None
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            if not node.target.startswith("module."):
                return None
            node.target = node.target.removeprefix("module.")
    return graph


def _stand_in(module: nn.Module, leaves: tuple[type, ...]) -> nn.Module:
    """A copy for ``forward`` to scribble on. It shares the weights, which are only proxies."""
    shared = itertools.chain(
        module.parameters(),
        module.buffers(),
        (m for m in module.modules() if isinstance(m, leaves) and m is not module),
    )
    ready: dict[int, Any] = {id(item): item for item in shared}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, Tensor):
                ready.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(module, ready)


def _state(module: nn.Module) -> list[object]:
    """Differs after a ``forward`` that wrote to an attribute or drew a random number."""

    def mark(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), repr(value.sum().item())
        if isinstance(value, int | str):
            return value
        if isinstance(value, dict):
            return id(value), [id(item) for item in value.values()]
        return id(value), len(value) if isinstance(value, Sized) else None

    attributes = [(name, mark(v)) for m in module.modules() for name, v in vars(m).items()]
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return [attributes, pickle.dumps(generators)]
