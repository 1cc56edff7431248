"""Gives a module a ``forward`` in which runs of layers are one native call each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, fx, is_grad_enabled, nn

from softleap.compression.runner import Runner
from softleap.compression.runs import Run, compiled, replace_runs
from softleap.compression.sparse_layers import SparseLayer
from softleap.layers.tracing import is_wrapped, trace


class _Traced(NamedTuple):
    function: Callable[..., Any]
    runs: list[Run]
    called: list[nn.Module]
    whole: Runner | None


class Fused:
    """Set on the module as its ``forward``. Calls unlike the traced one go to its class's."""

    def __init__(self, module: nn.Module, inputs: int) -> None:
        self.module, self.inputs = module, inputs

    def _replace_runs(self, graph: fx.Graph) -> list[Run] | None:
        """None if the graph is no better than the class's ``forward``."""
        return replace_runs(graph, self.module) or None

    @cached_property
    def _traced(self) -> _Traced | None:
        graph = trace(self.module, self.inputs, leaves=(SparseLayer,))
        if graph is None:
            return None
        runs = self._replace_runs(graph)
        called = [self.module.get_submodule(n.target) for n in graph.find_nodes(op="call_module")]
        *_, output = graph.nodes
        # The input, one call and the output.
        is_one_run = len(graph.nodes) == 3 and output.args[0] is output.prev
        function = type(self.module).forward if runs is None else compiled(graph)
        return _Traced(
            function, runs or [], called, runs[0].runner if runs and is_one_run else None
        )

    @property
    def is_traced(self) -> bool:
        return self._traced is not None

    @property
    def runs(self) -> list[Run]:
        return self._traced.runs if self._traced else []

    @property
    def called(self) -> list[nn.Module]:
        """The modules that the graph does not look into."""
        return self._traced.called if self._traced else []

    @property
    def whole(self) -> Runner | None:
        """The runner that does all of ``forward``, if there is one."""
        return self._traced.whole if self._traced else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == self.inputs and (traced := self._traced):
            for x in args:
                # A graph has lost any no_grad block that forward had.
                if type(x) is not Tensor or (x.requires_grad and is_grad_enabled()):
                    break
            else:
                return traced.function(self.module, *args)
        return type(self.module).forward(self.module, *args, **kwargs)

    def forget(self) -> None:
        vars(self).pop("_traced", None)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "inputs": self.inputs}


class Replayed(Fused):
    """The graph as it was traced, to compare with the ``forward`` that it came from."""

    def _replace_runs(self, graph: fx.Graph) -> list[Run]:
        return []


def fused_in(module: nn.Module) -> dict[str, Fused]:
    forwards = {name: vars(part).get("forward") for name, part in module.named_modules()}
    return {name: forward for name, forward in forwards.items() if isinstance(forward, Fused)}


def whole_runner(module: nn.Module) -> Runner | None:
    """The runner that does all that calling the module does, if there is one."""
    fused = vars(module).get("forward")
    return fused.whole if isinstance(fused, Fused) and not is_wrapped(module) else None


def runners_in(module: nn.Module) -> list[Runner]:
    runs = [run.runner for fused in fused_in(module).values() for run in fused.runs]
    return runs + [part.runner for part in module.modules() if isinstance(part, SparseLayer)]


def set_forward(module: nn.Module, inputs: int) -> Fused:
    fused = vars(module)["forward"] = Fused(module, inputs)
    return fused


def fuse(module: nn.Module, inputs: Mapping[nn.Module, int]) -> None:
    """Fuses the largest parts that can be traced. ``inputs`` has the parts that are called on
    tensors alone, and on how many."""
    if "forward" in vars(module) or isinstance(module, SparseLayer):
        return
    if not any(isinstance(part, SparseLayer) for part in module.modules()):
        return
    fused = set_forward(module, inputs[module]) if module in inputs else None
    if fused is None or not fused.is_traced:
        for child in module.children():
            fuse(child, inputs)
            # With a forward of its own, a part that cannot be traced is one node of the graph.
            is_bare = fused and child in inputs and "forward" not in vars(child)
            if is_bare and not Fused(child, inputs[child]).is_traced:
                set_forward(child, inputs[child])
        if fused:
            fused.forget()
    for part in fused.called if fused else []:
        fuse(part, inputs)
