"""Finds the runs of a graph that the kernels take whole, and puts one call in the place of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn

from softleap.compression.lowering import Stage
from softleap.compression.native import curve_of
from softleap.compression.runner import Runner
from softleap.compression.sparse_layers import SparseLayer
from softleap.layers import kinds
from softleap.layers.nodes import Step, is_size, step_of
from softleap.layers.tracing import is_altered

_ALIASES = (kinds.Identity, kinds.Flatten)  # their output may be their input's memory
_NATIVE = (*_ALIASES, kinds.Pool, kinds.BatchNorm, kinds.Add)


def _module_of(node: fx.Node, root: nn.Module) -> nn.Module | None:
    return root.get_submodule(str(node.target)) if node.op == "call_module" else None


def _native_step(node: fx.Node, root: nn.Module) -> Step | None:
    module = _module_of(node, root)
    if isinstance(module, SparseLayer):
        plain = len(node.args) == 1 and not node.kwargs and not is_altered(module)
        if plain and isinstance(node.args[0], fx.Node) and module.layer:
            return Step(module.layer, (node.args[0],))
        return None
    step = step_of(node, root)
    if step and isinstance(step.layer, kinds.Activation):
        return step if curve_of(step.layer) else None
    return step if step and isinstance(step.layer, _NATIVE) else None


class _Finder:
    """A run is consecutive nodes with one input and one output, so nothing changes its order."""

    def __init__(self, graph: fx.Graph, root: nn.Module) -> None:
        self.root = root
        self.steps = {node: step for node in graph.nodes if (step := _native_step(node, root))}
        # A size that only says how to flatten is part of the flattening.
        self.sizes: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if is_size(node) and all(map(self._only_flattens, node.users)):
                self.sizes.add(node)
        self.nodes = [node for node in graph.nodes if node not in self.sizes]

    def _only_flattens(self, user: fx.Node) -> bool:
        step = self.steps.get(user)
        return user in self.sizes or bool(step and isinstance(step.layer, kinds.Flatten))

    def readers(self, node: fx.Node) -> set[fx.Node]:
        return set(node.users) - self.sizes

    def runs(self) -> Iterator[list[fx.Node]]:
        start = 0
        while start < len(self.nodes):
            run = self._longest(start)
            start += max(1, len(run))
            if len(run) > 1 and any(isinstance(_module_of(n, self.root), SparseLayer) for n in run):
                yield run

    def _longest(self, start: int) -> list[fx.Node]:
        inside: list[fx.Node] = []
        waiting: set[fx.Node] = set()  # readers of all but the last node
        length = 0
        for node in self.nodes[start:]:
            if node not in self.steps:
                break
            step, source = self.steps[node], self.steps[self.nodes[start]].inputs[0]
            if any(x is not source and x not in inside for x in step.inputs):
                break
            if step.in_place and not self._is_private(step.inputs[0], inside):
                break
            waiting |= self.readers(inside[-1]) if inside else set()
            waiting.discard(node)
            inside.append(node)
            length = length if waiting else len(inside)
        return inside[:length]

    def _is_private(self, node: fx.Node, inside: Sequence[fx.Node]) -> bool:
        """Whether overwriting the node's result would change nothing else."""
        while node in inside and len(self.readers(node)) == 1:
            if not isinstance(self.steps[node].layer, _ALIASES):
                return True
            node = self.steps[node].inputs[0]
        return False


def compiled(graph: fx.Graph) -> Callable[..., Any]:
    """A function of the module and the inputs. Unlike a GraphModule, it has no tensors of its own
    to go stale."""
    code = graph.python_code("self")
    exec(code.src, code.globals)
    function: Callable[..., Any] = code.globals["forward"]
    return function


class Run:
    def __init__(self, nodes: Sequence[fx.Node], finder: _Finder) -> None:
        self.root, self.source = finder.root, finder.steps[nodes[0]].inputs[0]
        numbers = {node: number for number, node in enumerate([self.source, *nodes])}
        stages = []
        graph = fx.Graph()
        copies = {self.source: graph.placeholder("x")}

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        for node in nodes:
            step = finder.steps[node]
            inputs = tuple(numbers[x] for x in step.inputs)
            stages.append(Stage(step.layer, inputs, _module_of(node, self.root)))
            copy(node)
        graph.output(copies[nodes[-1]])
        self.runner, self.layer_by_layer = Runner(stages), compiled(graph)

    def call(self, x: Tensor) -> Any:
        output = self.runner.run(x)
        return self.layer_by_layer(self.root, x) if output is None else output


def replace_runs(graph: fx.Graph, root: nn.Module) -> list[Run]:
    finder = _Finder(graph, root)
    runs, replaced = [], list[fx.Node]()
    calls: dict[fx.Node, fx.Node] = {}
    for nodes in list(finder.runs()):
        runs.append(Run(nodes, finder))
        with graph.inserting_after(nodes[-1]):
            calls[nodes[-1]] = graph.call_function(runs[-1].call, (runs[-1].source,))
        replaced += nodes
    for last, call in calls.items():
        last.replace_all_uses_with(call)
    spent = {*replaced, *finder.sizes}
    for node in reversed(graph.nodes):
        if node in spent and not node.users:
            graph.erase_node(node)
    return runs
