"""A module as a plain sequence of layers."""

from __future__ import annotations

from torch import nn

from softleap.layers import kinds
from softleap.layers.kinds import Layer
from softleap.layers.modules import layer_of_module
from softleap.layers.nodes import is_lookup, is_size, step_of
from softleap.layers.tracing import is_altered, trace


def stack_of(module: nn.Module) -> list[Layer] | None:
    """The layers in order, if each feeds only the next and the last gives the output.

    Those that do nothing are left out. Shapes are not checked, and a name may be a buffer's or one
    of several for a tied parameter. Compare the result with the module before trusting it.
    """
    if layer := layer_of_module(module, ""):
        return [] if isinstance(layer, kinds.Identity) else [layer]
    graph = None if is_altered(module) else trace(module)
    if graph is None:
        return None
    last, *nodes, output = (
        n for n in graph.nodes if not (n.op == "get_attr" or is_size(n) or is_lookup(n))
    )
    layers: list[Layer] = []
    for node in nodes:
        step = step_of(node, module)
        if step is None or step.inputs != (last,):
            return None
        if not isinstance(step.layer, kinds.Identity):
            layers.append(step.layer)
        last = node
    return layers if output.args[0] is last else None
