"""Private copies of the user's model, and what can be learned by running one."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from softleap._support.torch_private import is_view, tree_leaves, was_written
from softleap.mcmc.hyperparameters import fan_in_scale

Inputs = tuple[Tensor, ...]

PROBE_ROWS = 13  # a prime, so that it is not mistaken for another dimension


Attributes = list[tuple[nn.Module, str, Tensor]]


def tensor_attributes(model: nn.Module) -> Attributes:
    """Tensors that are neither parameters nor buffers: a forward pass may leave them behind."""
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    ]


def put_back(attributes: Attributes) -> None:
    """What a pass under ``vmap`` leaves behind can be neither used nor copied."""
    for module, name, value in attributes:
        vars(module)[name] = value


@torch.inference_mode(False)  # or the copy could not be written to afterwards
def private_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode, with half precision widened to float32."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # Two kinds of tensor that deepcopy refuses: computed ones, as pruning keeps, and lazy ones.
    ready: dict[int, Any] = {
        id(value): value.detach().clone()
        for _, _, value in tensor_attributes(model)
        if not value.is_leaf
    }
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):
        ready[id(buffer)] = nn.UninitializedBuffer().to(buffer.device, buffer.dtype)
    private = copy.deepcopy(model, ready).eval()
    for parameter in private.parameters():
        if not parameter.is_leaf:  # TorchScript's copies are differentiable clones
            parameter.detach_().requires_grad_()
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in private.parameters()):
        private.float()
    return private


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
            live[name].copy_(value)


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


@dataclass(frozen=True)
class InputForm:
    """The conversion that makes given inputs acceptable to a model."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    as_column: bool = False
    overwritten: bool = False  # the model works in place on its inputs

    def __call__(self, inputs: Inputs) -> Inputs:
        moved = (
            x.to(self.device, dtype, copy=self.overwritten)
            for x, dtype in zip(inputs, self.dtypes, strict=True)
        )
        return tuple(x[:, None] if self.as_column and x.ndim == 1 else x for x in moved)


@torch.inference_mode(False)  # inference tensors have no version counter
def find_input_form(
    model: nn.Module, inputs: Inputs, dtype: torch.dtype, device: torch.device
) -> tuple[InputForm, Any]:
    """The first form that the model takes, and its output.

    Only the model can say whether integers are token ids or measurements.
    """
    choices = [[dtype] if x.is_floating_point() else [x.dtype, dtype, torch.int64] for x in inputs]
    columns = [False, True] if any(x.ndim == 1 for x in inputs) else [False]
    rows = len(inputs[0])
    errors: list[Exception] = []
    for as_column, dtypes in itertools.product(columns, itertools.product(*choices)):
        given = InputForm(device, dtypes, as_column, overwritten=True)(inputs)
        try:
            with torch.no_grad():
                output = model(*given)
            if isinstance(output, Tensor) and rows > 1 and output.shape[:1] != (rows,):
                raise ValueError(f"{rows} examples gave an output of shape {tuple(output.shape)}")
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            errors.append(error)
        else:
            return InputForm(device, dtypes, as_column, any(map(was_written, given))), output
    shapes = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in inputs)
    causes = "; ".join(dict.fromkeys(map(str, errors)))
    raise ValueError(f"the model cannot take a batch of inputs {shapes}: {causes}") from errors[0]


@dataclass
class Footprint(TorchFunctionMode):
    """Watches a forward pass: the bytes it makes, and the order in which it reads tensors."""

    first_input: Tensor
    made_bytes: int
    input_readers: dict[int, int] = field(default_factory=dict)  # id of weight to id of bias
    last_use: dict[int, int] = field(default_factory=dict)
    calls: int = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        self.made_bytes += sum(t.numel() * t.element_size() for t in made if not is_view(t))
        if func is nn.functional.linear and len(args) == 3 and args[0] is self.first_input:
            self.input_readers[id(args[1])] = id(args[2])
        if made:
            self.calls += 1
            self.last_use.update({id(given): self.calls for given in tree_leaves((args, kwargs))})
        return result


def watch(model: nn.Module, inputs: Inputs) -> Footprint:
    given = tuple(x.clone() for x in inputs)
    footprint = Footprint(given[0], sum(x.nbytes for x in inputs))
    with torch.no_grad(), footprint:
        model(*given)
    return footprint


def row_cost(model: nn.Module, inputs: Inputs) -> float:
    """Rough multiply-adds of one row's forward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    # Without autograd, the counter fails on a module that returns a view of its parameter.
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        model(*(x.clone() for x in inputs))
    # The counter misses fused recurrent layers, which use each weight once per time step.
    steps = max(x.shape[1] if x.ndim > 1 else 1 for x in inputs)
    recurrent = sum(
        p.numel() for m in model.modules() if isinstance(m, nn.RNNBase) for p in m.parameters()
    )
    counted: float = counter.get_total_flops() / 2 / len(inputs[0])
    return max(counted, recurrent * steps, sum(x[0].numel() for x in inputs))


def perturb(parameters: Iterable[Tensor], spread: float) -> None:
    """Add noise in fan-in units. Layers that start at zero would hide what feeds them."""
    for p in parameters:
        if p.is_floating_point():
            p.add_(torch.randn_like(p), alpha=spread * fan_in_scale(p.shape))


def outputs_at_random_weights(model: nn.Module, inputs: Inputs) -> Iterator[Tensor]:
    """Outputs under ever larger changes of the weights: what holds for all is built in."""
    parameters = list(model.parameters())
    for spread in (1.0, 1.0, 3.0, 3.0, 10.0, 10.0, 30.0, 30.0):
        with restoring(parameters):
            perturb(parameters, spread)
            output = model(*(x.clone() for x in inputs))
            output = output.clone()
        yield output
