"""Which layer a node of a traced graph is."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from softleap.layers import kinds, modules
from softleap.layers.kinds import Activation, Layer


@dataclass(frozen=True)
class Step:
    layer: Layer
    inputs: tuple[fx.Node, ...]
    in_place: bool = False  # it overwrites its first input


def _dropout(p: float = 0.5, training: bool = True) -> Layer | None:
    return None if training and p else kinds.Identity()


def _flatten(start_dim: int = 0, end_dim: int = -1) -> Layer | None:
    return kinds.Flatten() if (start_dim, end_dim) == (1, -1) else None


def _squeeze(dim: Any = None) -> Layer | None:
    return kinds.Squeeze(dim) if dim is None or isinstance(dim, int) else None


# By the name of a function of torch or torch.nn.functional, or of a tensor's method. Each takes
# the arguments that follow the input.
_BY_NAME: dict[str, Callable[..., Layer | None]] = {
    "relu": lambda: Activation("relu"),
    "relu6": lambda: Activation("clamp", (0.0, 6.0)),
    "hardtanh": lambda min_val=-1.0, max_val=1.0: Activation("clamp", (min_val, max_val)),
    "leaky_relu": lambda negative_slope=0.01: Activation("leaky_relu", (negative_slope,)),
    "elu": lambda alpha=1.0: Activation("elu", (alpha,)),
    "gelu": modules.gelu,
    "silu": lambda: Activation("silu"),
    "tanh": lambda: Activation("tanh"),
    "sigmoid": lambda: Activation("sigmoid"),
    "hardswish": lambda: Activation("hardswish"),
    "softplus": lambda beta=1.0, threshold=20.0: Activation("softplus", (beta, threshold)),
    "dropout": _dropout,
    "dropout1d": _dropout,
    "dropout2d": _dropout,
    "contiguous": kinds.Identity,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "max_pool1d": partial(modules.max_pool, 1),
    "max_pool2d": partial(modules.max_pool, 2),
    "avg_pool1d": partial(modules.mean_pool, 1),
    "avg_pool2d": partial(modules.mean_pool, 2),
    "adaptive_avg_pool1d": partial(modules.adaptive_pool, 1),
    "adaptive_avg_pool2d": partial(modules.adaptive_pool, 2),
}


def step_of(node: fx.Node, root: nn.Module) -> Step | None:
    """None for a node that is no known layer."""
    if not node.args or not isinstance(first := node.args[0], fx.Node):
        return None
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        layer = modules.layer_of_module(module, str(node.target))
        if layer is None or len(node.args) > 1 or node.kwargs:
            return None
        return Step(layer, (first,), getattr(module, "inplace", False))
    name, rest, keywords = _name_of(node), node.args[1:], dict(node.kwargs)
    in_place = bool(keywords.pop("inplace", False)) or name.endswith("_")
    name = name.removesuffix("_")
    if name in ("add", "mul") and len(rest) == 1 and not keywords:
        return _pair(name, first, rest[0], in_place)
    if name == "linear":
        layer = _linear(*rest, **keywords)
    elif name in ("view", "reshape") and not keywords:
        layer = _reshape(first, rest)
    elif name in _BY_NAME and node.all_input_nodes == [first]:
        try:
            layer = _BY_NAME[name](*rest, **keywords)
        except TypeError:  # an argument that the layer does not have, such as out=
            return None
    else:
        return None
    return Step(layer, (first,), in_place) if layer else None


def is_size(node: Any) -> bool:
    """Whether the node only reads a tensor's shape."""
    if not isinstance(node, fx.Node):
        return False
    if node.target is operator.getitem:
        return is_size(node.args[0])
    return _name_of(node) == "size" or (node.target is getattr and node.args[1] == "shape")


def is_lookup(node: fx.Node) -> bool:
    """Whether the node indexes one of the module's tensors by another."""
    is_indexing = node.target is operator.getitem and len(node.all_input_nodes) == 2
    return is_indexing and all(map(_tensor_name, node.args))


def _name_of(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    if node.target in (operator.iadd, operator.imul):
        return f"{name[1:]}_"
    known = any(getattr(home, name, None) is node.target for home in (torch, functional, operator))
    return name if known else ""


def _tensor_name(node: Any) -> str | None:
    return str(node.target) if isinstance(node, fx.Node) and node.op == "get_attr" else None


def _pair(name: str, first: fx.Node, second: Any, in_place: bool) -> Step | None:
    if not isinstance(second, fx.Node) or is_size(first) or is_size(second):
        return None
    for tensor, factor in [(first, second), (second, first)][: 2 - in_place]:
        if name == "mul" and is_lookup(factor):
            return Step(
                kinds.SharedGate(*(str(n.target) for n in factor.all_input_nodes)),
                (tensor,),
                in_place,
            )
    left, right = _tensor_name(first), _tensor_name(second)
    if name == "add":
        return None if left or right else Step(kinds.Add(), (first, second), in_place)
    if right and not left:
        return Step(kinds.Gate(right), (first,), in_place)
    return Step(kinds.Gate(left), (second,)) if left and not right and not in_place else None


def _linear(weight: Any, bias: Any = None) -> Layer | None:
    name = _tensor_name(weight)
    if name is None or (bias is not None and _tensor_name(bias) is None):
        return None
    return kinds.Linear(name, _tensor_name(bias))


def _reshape(tensor: fx.Node, shape: Any) -> Layer | None:
    if len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = shape[0]
    if len(shape) != 2:
        return None
    rows, features = shape
    if rows == -1 and isinstance(features, int):
        return kinds.Flatten(features)
    if features != -1 or not is_size(rows):
        return None
    source = rows.args[0].args[0] if rows.target is operator.getitem else rows.args[0]
    return kinds.Flatten() if source is tensor and rows.args[1:] == (0,) else None
