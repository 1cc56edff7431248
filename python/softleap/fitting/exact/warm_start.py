"""Starting points for the exact sampler: apart from each other, and already fitted by IHL-Adam."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from softleap._support.torch_private import foreach_copy_
from softleap.fitting.exact.potential import Potential
from softleap.fitting.problem import Problem
from softleap.kernels import launch, rules
from softleap.mcmc.hyperparameters import Array, Hyperparameters
from softleap.model.outputs import leaves_of
from softleap.optim.ihl_adam import IHLAdam
from softleap.priors import Laplace, SpikeSlab

_STEPS = 100
_LEARNING_RATE = 0.15  # in each weight's unit
_PROBES = 4


def _natural_units(problem: Problem) -> list[Tensor]:
    """For each weight, the size at which it would carry its share of an output of size 1.

    That is its tensor's ``hyper_scale`` only if the inputs happen to be standardised.
    """
    params = problem.model.weights
    inputs = problem.sample.first(problem.model.chunk_rows).inputs
    leaves = leaves_of(problem.model(inputs))
    outputs = [leaf for leaf in leaves if leaf.requires_grad]
    squares = [torch.zeros_like(param) for param in params]
    for _ in range(_PROBES):
        # With random signs, the rows' derivatives add up in squares.
        signs = [torch.randn_like(output).sign() for output in outputs]
        grads = torch.autograd.grad(outputs, params, signs, retain_graph=True, allow_unused=True)
        for square, grad in zip(squares, grads, strict=True):
            if grad is not None:
                square += grad.to_dense().square() / (_PROBES * len(inputs[0]))
    return [
        sampled.hyper_scale * square.rsqrt().nan_to_num(nan=1.0, posinf=1.0)
        for sampled, square in zip(problem.model.sampled, squares, strict=True)
    ]


def _descend(potential: Potential, units: list[Tensor], backend: str) -> None:
    """IHL-Adam on the likelihood alone: a prior whose scale is not yet known would hold it back."""
    weights = potential.weights
    scaled = [weight / unit for weight, unit in zip(weights, units, strict=True)]
    optimizer = IHLAdam(scaled, betas=(0.8, 0.9), process_group=False, backend=backend)
    for step in range(_STEPS):
        terms, grads = potential.evaluate()
        for value, grad, unit in zip(scaled, grads, units, strict=True):
            value.grad = grad * unit
        optimizer.param_groups[0]["lr"] = (
            _LEARNING_RATE * math.cos(step / _STEPS * math.pi / 2) ** 2
        )
        optimizer.step(loss=terms.sum())
        for weight, value, unit in zip(weights, scaled, units, strict=True):
            torch.mul(value, unit, out=weight)


def _energy(potential: Potential, backend: str) -> Array:
    """Each chain's posterior energy, with the inferred scales and noise integrated out."""
    problem, weights = potential.problem, potential.weights
    chains = len(weights[0])
    terms = potential.evaluate()[0].double().cpu().numpy()
    priors = [s.prior for s in problem.model.sampled]
    priors = [Laplace(p.scale) if isinstance(p, SpikeSlab) else p for p in priors]
    sizes = [s.value.numel() for s in problem.model.sampled]
    hyper = Hyperparameters(priors, sizes, [s.hyper_scale for s in problem.model.sampled], chains)
    sums = weights[0].new_zeros((len(weights), chains, 3), dtype=torch.float64)
    absent = [None] * len(weights)
    launch(
        rules.ENERGY,
        (weights, absent, absent),
        hyper.kernel_settings,
        chains=chains,
        sums=sums,
        backend=backend,
    )
    _, statistic, nonzero = np.moveaxis(sums.cpu().numpy(), -1, 0)
    energy: Array = problem.noise.marginal_energy(terms) + hyper.marginal_energy(
        statistic, nonzero
    ).sum(0)
    return np.nan_to_num(energy, nan=np.inf, posinf=np.inf)


def warm_start(potential: Potential, backend: str) -> None:
    """Scatter the chains, and move each to the best of that point and two descents from it.

    Steps of one size per tensor suit a network, but never reach the large coefficient of a feature
    in small units; the prior's scale then adapts to its absence, and traps the chain. Steps in each
    weight's natural unit reach it, but blow up a network's weights on inputs that are rarely seen.
    """
    weights = potential.weights
    sampled = potential.problem.model.sampled
    natural = _natural_units(potential.problem)
    per_tensor = [weights[0].new_tensor(s.hyper_scale) for s in sampled]
    # The model's own weights serve only where scattering makes the likelihood undefined.
    best, lowest = [weight.clone() for weight in weights], np.full(len(weights[0]), np.inf)

    def keep_if_better() -> None:
        energy = _energy(potential, backend)
        for chain in np.flatnonzero(energy < lowest).tolist():
            foreach_copy_([b[chain] for b in best], [w[chain] for w in weights])
        np.minimum(lowest, energy, out=lowest)

    for weight, unit, usual in zip(weights, natural, per_tensor, strict=True):
        # R-hat means little unless the chains start apart.
        weight.addcmul_(torch.randn_like(weight), unit.minimum(usual), value=0.25)
    keep_if_better()
    start = [weight.clone() for weight in best]
    for units, reach in ((per_tensor, math.inf), (natural, 3.0)):
        for weight, value, unit in zip(weights, start, units, strict=True):
            torch.clamp(value, -reach * unit, reach * unit, out=weight)
        _descend(potential, units, backend)
        keep_if_better()
    foreach_copy_(weights, best)
