"""What can be learned of a model by running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from softleap._support.torch_private import is_view, tree_leaves
from softleap.data.batch import Inputs
from softleap.mcmc.hyperparameters import fan_in_scale
from softleap.model.calls import Call
from softleap.model.models import restoring

PROBE_ROWS = 13  # a prime, so that it is not mistaken for another dimension
_PRODUCTS = (nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass
class Footprint(TorchFunctionMode):
    """Watches a forward pass: the bytes it makes, and the order in which it reads tensors."""

    first_input: Tensor
    made_bytes: int
    input_readers: dict[int, int] = field(default_factory=dict)  # id of weight to id of bias
    last_use: dict[int, int] = field(default_factory=dict)
    # By the id of a linear or convolutional weight: the multiply-adds of each of its values.
    uses: Counter[int] = field(default_factory=Counter)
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
        if func in _PRODUCTS and len(args) > 1 and result.numel():
            self.uses[id(args[1])] += result.numel() // len(args[1])
        if made:
            self.calls += 1
            self.last_use.update({id(given): self.calls for given in tree_leaves((args, kwargs))})
        return result


@torch.inference_mode(False)  # the model may use autograd on its inputs
def watch(module: nn.Module, call: Call, inputs: Inputs) -> Footprint:
    given = tuple(x.clone() for x in inputs)
    footprint = Footprint(given[0], sum(x.nbytes for x in inputs))
    with torch.no_grad(), footprint:
        call.run(module, given)
    return footprint


def time_steps(inputs: Inputs) -> int:
    """The most that a recurrent layer could take over these inputs."""
    return max(x.shape[1] if x.ndim > 1 else 1 for x in inputs)


def row_cost(model: nn.Module, call: Call, inputs: Inputs) -> float:
    """Rough multiply-adds of one row's forward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    # Without autograd, the counter fails on a module that returns a view of its parameter.
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        call(model, inputs)
    # The counter misses fused recurrent layers, which use each weight once per time step.
    recurrent = sum(
        p.numel() for m in model.modules() if isinstance(m, nn.RNNBase) for p in m.parameters()
    )
    counted: float = counter.get_total_flops() / 2 / len(inputs[0])
    return max(counted, recurrent * time_steps(inputs), sum(x[0].numel() for x in inputs))


def perturb(parameters: Iterable[Tensor], spread: float) -> None:
    """Add noise in fan-in units. Layers that start at zero would hide what feeds them."""
    for p in parameters:
        if p.is_floating_point():
            p.add_(torch.randn_like(p), alpha=spread * fan_in_scale(p.shape))


def outputs_at_random_weights(model: nn.Module, call: Call, inputs: Inputs) -> Iterator[Tensor]:
    """Outputs under ever larger changes of the weights: what holds for all is built in."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    for spread in (1.0, 1.0, 3.0, 3.0, 10.0, 10.0, 30.0, 30.0):
        with restoring(parameters):
            perturb(parameters, spread)
            output = call(model, inputs).clone()
        yield output
