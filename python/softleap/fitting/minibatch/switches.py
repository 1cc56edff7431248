"""Opens and shuts input gates directly. Small steps would take too long to cross the spike."""

from __future__ import annotations

import numpy as np
import torch

from softleap.fitting.problem import Problem
from softleap.mcmc.hyperparameters import Array
from softleap.optim import group_priors
from softleap.optim.base import Group
from softleap.priors import SpikeSlab


def _slopes(problem: Problem, sigma: Array) -> tuple[Array, Array]:
    """The whole NLL's slope by each gate, and its curvature as the examples' squared slopes."""
    model, gates = problem.model, problem.rescaling.gates
    assert gates is not None
    *others, gate = (weight.detach() for weight in model.weights)
    places, totals = (
        gates.places.to(gate.device),
        gate.new_zeros((2, len(gate)), dtype=torch.float64),
    )
    factors = gate.new_tensor(problem.noise.term_weights(sigma))
    for batch in problem.data.chunks():
        (x,) = batch.inputs
        gated = (x * gate[places]).requires_grad_()  # a shut gate passes no slope of its own
        output = model.at([*others, torch.ones_like(gate)], (gated,))
        (slope,) = torch.autograd.grad(problem.likelihood.terms(output, batch), gated, factors)
        by_row = x.new_zeros((len(x), len(gate))).index_add_(1, places, x * slope).double()
        squares = by_row.square()
        if batch.weight is not None:  # a weight counts examples, and was squared with the slope
            squares = (squares / batch.weight.reshape(len(x), -1).mean(1, True)).nan_to_num(0)
        totals += torch.stack([by_row.sum(0), squares.sum(0)])
    slopes, curvatures = totals.cpu().numpy()
    return slopes, curvatures


def switch_gates(problem: Problem, group: Group, sigma: Array, rng: np.random.Generator) -> None:
    """A Gibbs step for whether each gate is open, with the NLL taken as a parabola in that gate
    and the slab as a Gaussian. ``group`` is the gates' in the sampler."""
    gate, temperature = problem.model.weights[-1], group["temperature"]
    ((_, scale, *_),) = group_priors.kernel_terms(group)
    slopes, curvatures = (each / temperature for each in _slopes(problem, sigma))
    values = gate.detach().double().cpu().numpy()
    count = np.count_nonzero(values)
    rate = rng.beta(1 + count, problem.model.sampled[-1].rarity + len(values) - count)
    group["prior"] = SpikeSlab(inclusion=rate).to_plain()  # the sampler's own step has no rarity
    slab = 1 / (2 * scale**2)
    pull, precision = curvatures * values - slopes, curvatures + slab
    log_odds = np.log(rate / (1 - rate)) + (np.log(slab / precision) + pull**2 / precision) / 2
    is_open = rng.logistic(size=len(values)) < log_odds
    # Features that stand in for each other must not all go, or come, at once.
    changing = rng.permutation(np.flatnonzero(is_open != (values != 0)))
    changing = changing[: max(len(changing) // 2, 1)]
    drawn = rng.normal(pull / precision, precision**-0.5) * is_open
    values[changing] = drawn[changing]
    with torch.no_grad():
        gate.copy_(torch.from_numpy(values))
