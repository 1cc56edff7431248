"""A problem in the form that the native trajectory takes, if it has one."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from softleap.data.batch import Batch
from softleap.fitting.problem import Problem
from softleap.kernels import backend_for
from softleap.kernels.network import LIKELIHOODS, Dense, Network, Rows
from softleap.layers import kinds
from softleap.layers.stack import stack_of
from softleap.model import models

_MOST_HIDDEN_WEIGHTS = 1 << 16  # beyond the cache, torch's matrix products are faster
_SUMMARY_FROM_ROWS = 2048
_SUMMARY_GAIN = 8  # in rows; float64 takes back half of it


def describe(problem: Problem) -> Network | None:
    """The model as a stack of dense layers, with perhaps a gate for each feature before them."""
    model = problem.model
    if len(model.probe) != 1 or not model.probe[0].is_floating_point():
        return None
    # A callable likelihood's rescaling is a hook, which would hide the layers.
    module = model.module if problem.rescaling.outputs is None else model.plain_copy()
    stack = [s for s in stack_of(module) or [] if not isinstance(s, kinds.Flatten | kinds.Squeeze)]
    if stack[-1:] == [kinds.Activation("sigmoid")] and problem.likelihood.name == "bernoulli":
        stack.pop()
    tensors, first_names = models.tensors_of(module), models.first_names(module)
    numbers = {sampled.name: number for number, sampled in enumerate(model.sampled)}
    constants: list[Tensor] = []
    used: list[int] = []

    def number_of(name: str) -> int:
        if (name := first_names.get(name, name)) not in numbers:
            numbers[name] = len(numbers)
            constants.append(tensors[name])
        used.append(numbers[name])
        return numbers[name]

    width, gates, gate_of = model.probe[0][0].numel(), None, []
    layers: list[Dense] = []
    for place, layer in enumerate(stack):
        if isinstance(layer, kinds.Gate) and place == 0 and layer.weight in tensors:
            if tensors[layer.weight].shape != (width,):
                return None
            gates, gate_of = number_of(layer.weight), list(range(width))
        elif isinstance(layer, kinds.SharedGate) and place == 0:
            groups = tensors.get(layer.groups)
            if groups is None or groups.shape != (width,) or groups.dtype == torch.bool:
                return None
            if layer.weight not in tensors or tensors[layer.weight].ndim != 1:
                return None
            gates = number_of(layer.weight)
            gate_of = (groups % len(tensors[layer.weight])).tolist()
        elif isinstance(layer, kinds.Linear) and {layer.weight, layer.bias} <= {*tensors, None}:
            if tensors[layer.weight].shape[1:] != (width,):
                return None
            weight, bias = number_of(layer.weight), layer.bias and number_of(layer.bias)
            layers.append(Dense(width, len(tensors[layer.weight]), weight, bias))  # type: ignore[arg-type]
            width = layers[-1].outputs
        elif isinstance(layer, kinds.Activation) and layers and layers[-1].function == "none":
            layers[-1] = layers[-1]._replace(function=layer.function, settings=layer.settings)
        else:
            return None
    is_tied = len(set(used)) < len(used)
    return Network(layers, constants, gates, gate_of) if layers and not is_tied else None


def runs_natively(problem: Problem, network: Network | None, backend: str) -> bool:
    if network is None or problem.model.device.type != "cpu":
        return False
    size = sum(layer.inputs * layer.outputs for layer in network.layers)
    return (
        backend_for(problem.model.device, backend) == "native"
        and problem.likelihood.name in LIKELIHOODS
        and network.layers[-1].function == "none"
        and (len(network.layers) == 1 or size <= _MOST_HIDDEN_WEIGHTS)
        and not problem.data.source.is_ragged
        and (bool(problem.data.resident) or summary_rows(problem, network) is not None)
    )


def summary_rows(problem: Problem, network: Network) -> int | None:
    """How many made-up rows stand in for the data of a linear regression, where that pays."""
    layer, size = network.layers[0], problem.data.size
    rows = 2 * (layer.inputs + layer.outputs)
    is_linear = len(network.layers) == 1 and problem.likelihood.name == "gaussian"
    return rows if is_linear and size >= max(_SUMMARY_FROM_ROWS, _SUMMARY_GAIN * rows) else None


def _tables(problem: Problem, batch: Batch, outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and weights, with a row for each example."""
    count, targets = len(batch.target), batch.target
    weights = torch.ones(count) if batch.weight is None else batch.weight.reshape(count)
    if problem.likelihood.name == "categorical" and not targets.is_floating_point():
        weights = weights * (targets.reshape(count) >= 0)
        targets = functional.one_hot(targets.clamp_min(0), outputs)
    return batch.inputs[0].reshape(count, -1), targets.reshape(count, outputs), weights


def _summary(problem: Problem, outputs: int) -> Rows:
    """Squared errors depend on the data only through their mean and covariance. Pairs of rows on
    either side of the mean have the same ones, in float64, however many rows the data has."""
    origin, moments = torch.empty(0), torch.zeros((), dtype=torch.float64)
    for batch in problem.data.chunks():
        inputs, targets, weights = _tables(problem, batch, outputs)
        table = torch.cat([inputs, targets], 1).double()
        origin = origin if len(origin) else table.mean(0)
        table = functional.pad(table - origin, (0, 1), value=1.0)
        moments = moments + table.T @ (table * weights[:, None])
    total, shift = moments[-1, -1], moments[-1, :-1] / moments[-1, -1]
    covariance = moments[:-1, :-1] / total - shift.outer(shift)
    units = covariance.diagonal().sqrt().nan_to_num()
    correlation = (covariance / units.outer(units)).nan_to_num(0, 0, 0)
    variances, directions = torch.linalg.eigh(correlation)
    offsets = (directions * (len(shift) * variances.clamp_min(0)).sqrt()).T * units
    rows = torch.cat([offsets, -offsets]) + shift + origin
    weights = (total / len(rows)).expand(len(rows))
    return Rows("gaussian", rows[:, :-outputs], rows[:, -outputs:], weights)


def rows_of(problem: Problem, network: Network) -> Rows:
    """It raises a RuntimeError if an example has several targets or weights for one output."""
    outputs = network.layers[-1].outputs
    if summary_rows(problem, network):
        return _summary(problem, outputs)
    parts = [_tables(problem, batch, outputs) for batch in problem.data.chunks()]
    return Rows(problem.likelihood.name, *map(torch.cat, zip(*parts, strict=True)))
