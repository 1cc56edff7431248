"""What a gradient costs, and how an exact fit spends its budget.

Costs are in seconds of one Zen 5 core, worked out from sizes. No timing enters, so a seed gives the
same draws on a machine of any speed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from softleap.data.readers import Streamed
from softleap.fitting.exact import native
from softleap.fitting.exact.potential import may_batch
from softleap.fitting.problem import Problem
from softleap.kernels.network import Network
from softleap.mcmc import correlations
from softleap.model.probes import time_steps

DEFAULT_CHAINS = 4
DEFAULT_DRAWS = 1000
MOST_DRAWS = 8000

# Seconds, for each multiply-add of the forward pass, or for what the name says.
_NATIVE_MULTIPLY, _NATIVE_STEP = 0.021e-9, 0.4e-6
_TORCH_MULTIPLY, _TORCH_BYTE = 0.05e-9, 0.2e-9
_BATCHED_CALL, _TORCH_CALL, _TORCH_PASS = 2.5e-6, 12e-6, 60e-6
_NATIVE_TRANSITION, _TORCH_TRANSITION = 20e-6, 60e-6
_VISIT, _VISITED_ROW = 30e-9, 0.1e-9
_NATIVE_UNIT = {"none": 4, "relu": 7}  # multiply-adds that an activation is worth
_NATIVE_SMOOTH_UNIT = 16
_GATED_SHARE = 0.8  # a closed feature's weights still move, and its gate is still offered a switch
_CALLS_PER_TIME_STEP = 12

# A chain's budget. A network that costs more gets a fixed number of gradients.
NATIVE_BUDGET, TORCH_BUDGET = 3.0, 12.0
_FEWEST_TRANSITIONS = 150  # of warm-up, and of draws
_FIRST_CHECK = 250
_TRAJECTORY = 5.5e-3
STEP_LIMITS = 128, 1024
_SINGLE_LAYER_STEPS = 10
# Up to which "auto" samples exactly. Native chains run side by side.
_NATIVE_LIMIT, _TORCH_LIMIT = 1e-3, 0.4e-3
_SINGLE_LAYER_ALLOWANCE = 10


def native_cost(problem: Problem, network: Network) -> float:
    """With every feature in use."""
    summary = native.summary_rows(problem, network)
    work = sum(
        (layer.inputs + _NATIVE_UNIT.get(layer.function, _NATIVE_SMOOTH_UNIT)) * layer.outputs
        for layer in network.layers
    )
    slowdown = 2 if summary else problem.model.dtype.itemsize / 4
    slowdown *= 2 if len(network.layers) == 1 else 1  # it waits for its loads
    return _NATIVE_STEP + _NATIVE_MULTIPLY * work * (summary or problem.data.size) * slowdown


def torch_cost(problem: Problem, batched: bool) -> float:
    """In narrow layers, moving the activations takes longer than the arithmetic. In short ones,
    and in a recurrent layer's many time steps, calling the operations does."""
    model = problem.model
    cells = sum(m.num_layers * (1 + m.bidirectional) for m in _recurrent(problem))
    calls = model.footprint.calls + _CALLS_PER_TIME_STEP * time_steps(model.probe) * cells
    chunks = -(-problem.data.size // model.chunk_rows)
    overhead = calls * _BATCHED_CALL if batched else _TORCH_PASS + calls * _TORCH_CALL
    each_row = _TORCH_MULTIPLY * model.row_cost + _TORCH_BYTE * model.row_bytes
    return chunks * overhead + problem.data.size * each_row


def _recurrent(problem: Problem) -> list[nn.RNNBase]:
    return [m for m in problem.model.module.modules() if isinstance(m, nn.RNNBase)]


def _size(problem: Problem) -> int:
    return sum(weight.numel() for weight in problem.model.weights)


def is_single_layer(problem: Problem) -> bool:
    """One weight and perhaps a bias are sampled, whatever is frozen before them."""
    weights = problem.model.weights
    return len(weights) <= 2 and sum(weight.ndim > 1 for weight in weights) <= 1


def is_affordable(problem: Problem, backend: str) -> bool:
    """Whether ``method="auto"`` samples exactly."""
    source, model = problem.data.source, problem.model
    if source.random or source.is_ragged:
        return False
    allowance = _SINGLE_LAYER_ALLOWANCE if is_single_layer(problem) else 1
    batched = may_batch(problem, DEFAULT_CHAINS) and not _recurrent(problem)
    if torch_cost(problem, batched) <= allowance * _TORCH_LIMIT:
        return True
    # Under a dense mass, the number of passes over the data does not grow with the rows.
    is_small = is_single_layer(problem) and _size(problem) <= correlations.MOST_WEIGHTS
    if (
        is_small
        and model.row_cost <= 2 * _size(problem)
        and not isinstance(source.reader, Streamed)
    ):
        return True
    network = native.describe(problem)
    if network is None or not native.runs_natively(problem, network, backend):
        return False
    return native_cost(problem, network) <= allowance * _NATIVE_LIMIT


@dataclass(frozen=True)
class Plan:
    """For one chain."""

    step_cost: float
    transition_cost: float  # besides its steps
    budget: float
    most_steps: int
    warmup: int
    first_draws: int  # after which the diagnostics first have a say
    gated_cost: float = 0.0  # the part of a step's that closed gates save

    def cost(self, steps: float, closed: float = 0.0) -> float:
        """Of a transition, with that share of the gates closed."""
        return self.transition_cost + steps * (self.step_cost - closed * self.gated_cost)


def make_plan(problem: Problem, network: Network | None, batched: bool) -> Plan:
    """``network`` is given if it runs natively."""
    step = torch_cost(problem, batched) if network is None else native_cost(problem, network)
    transition = step + (_TORCH_TRANSITION if network is None else _NATIVE_TRANSITION)
    budget = TORCH_BUDGET if network is None else NATIVE_BUDGET
    # A network always has a direction too slow to cross, so its trajectories take all they are
    # allowed. Cheap gradients are allowed more.
    most_steps = int(np.clip(_TRAJECTORY / step, *STEP_LIMITS))
    if not is_single_layer(problem):
        affordable = int(budget / (transition + step * most_steps / 1.5))
        warmup = int(np.clip(affordable // 4, _FEWEST_TRANSITIONS, 300))
        first = int(np.clip(affordable - warmup, _FEWEST_TRANSITIONS, _FIRST_CHECK))
        gated = 0.0
        if network is not None and network.gates is not None:
            shut = replace(
                network, layers=[network.layers[0]._replace(inputs=0), *network.layers[1:]]
            )
            gated = _GATED_SHARE * (step - native_cost(problem, shut))
        return Plan(step, transition, budget, most_steps, warmup, first, gated)
    if network is not None:
        rows = native.summary_rows(problem, network) or problem.data.size
        transition += sum(problem.model.sparse_sizes) * (_VISIT + _VISITED_ROW * rows)
    is_cheap = (transition + _SINGLE_LAYER_STEPS * step) * 1.3 * DEFAULT_DRAWS <= budget
    # A dense mass needs more draws than there are weights.
    warmup = int(np.clip(_size(problem), 300 if is_cheap else _FEWEST_TRANSITIONS, 500))
    first = DEFAULT_DRAWS if is_cheap else _FIRST_CHECK
    return Plan(step, transition, budget, most_steps, warmup, first)
