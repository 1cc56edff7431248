"""Starting points for the exact sampler: apart from each other, and already fitted by IHL-Adam."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from softleap._support.torch_private import foreach_copy_
from softleap.fitting.exact import blocks
from softleap.fitting.exact.potential import NativePotential, Potential
from softleap.fitting.exact.screening import Screen
from softleap.fitting.problem import Problem
from softleap.kernels import launch, rules
from softleap.kernels.network import Network
from softleap.mcmc.hyperparameters import Array, Hyperparameters
from softleap.model.outputs import leaves_of
from softleap.optim.ihl_adam import IHLAdam
from softleap.priors import Laplace, SpikeSlab

_STEPS = 100
_LEARNING_RATE = 0.15  # in each weight's unit
_PROBES = 4
_MOST_ROUNDS = 6
_OPENING = 0.3  # the size of a gate times its weights, when it opens
_CURVE_DEGREE = 3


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


def _descend(
    potential: Potential, units: list[Tensor], backend: str, moving: dict[int, Tensor] | None = None
) -> None:
    """IHL-Adam on the likelihood alone: a prior whose scale is not yet known would hold it back.

    Of a tensor in ``moving``, only the elements that it marks move.
    """
    weights = potential.weights
    scaled = [weight / unit for weight, unit in zip(weights, units, strict=True)]
    factors = [unit * (moving or {}).get(number, 1) for number, unit in enumerate(units)]
    optimizer = IHLAdam(scaled, betas=(0.8, 0.9), process_group=False, backend=backend)
    for step in range(_STEPS):
        terms, grads = potential.evaluate()
        for value, grad, factor in zip(scaled, grads, factors, strict=True):
            value.grad = grad * factor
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


def _start_sparse(potential: Potential, network: Network, selector: int, backend: str) -> None:
    """Open the features that a screen picks, fit them, and look again."""
    problem, weights = potential.problem, potential.weights
    sampled, first, chosen = problem.model.sampled, network.layers[0], weights[selector]
    units = [chosen.new_tensor(s.hyper_scale) for s in sampled]
    for weight, unit in zip(weights, units, strict=True):
        weight.addcmul_(torch.randn_like(weight), unit, value=0.25)
    group_of, opening = torch.arange(first.inputs), 0.0
    if network.gates is None:
        units[selector] = _natural_units(problem)[selector].to(chosen) * first.inputs**0.5
    else:
        group_of, opening = torch.tensor(network.gate_of), 1.0
        if first.weight < len(sampled):
            size = getattr(sampled[first.weight].prior, "scale", None) or _OPENING
            units[first.weight], opening = chosen.new_tensor(size), _OPENING / size
            weights[first.weight].normal_(0, size)
    degree = _CURVE_DEGREE if len(network.layers) > 1 else 1
    screen = Screen(problem, group_of, chosen.shape[-1], degree)
    is_open = torch.zeros(len(chosen), chosen.shape[-1], dtype=torch.bool)
    chosen.zero_()
    for _ in range(_MOST_ROUNDS):
        by_chain = zip(*weights, is_open, strict=True)
        new = torch.stack([screen.promising(values, opened) for *values, opened in by_chain])
        if not new.any():
            break
        is_open |= new
        moving = is_open.to(chosen)[:, None]
        if network.gates is not None:
            chosen.masked_fill_(new.to(chosen.device), opening)
            moving = is_open.to(chosen) * (first.weight >= len(sampled))
        _descend(potential, units, backend, {selector: moving})


def warm_start(potential: Potential, network: Network | None, backend: str) -> None:
    selector = blocks.selector(potential.problem, network)
    if network is None or selector is None:
        _start_dense(potential, backend)
    elif network.gates is not None:
        _start_sparse(potential, network, selector, backend)
    elif not blocks.surplus(potential.problem, selector):
        _start_dense(potential, backend)
    elif isinstance(potential, NativePotential):  # its switches find the features at once
        potential.weights[selector].zero_()
    else:
        _start_sparse(potential, network, selector, backend)


def _start_dense(potential: Potential, backend: str) -> None:
    """Scatter the chains, and move each to the best of that point and two descents from it.

    Steps of one size per tensor suit a network, but never reach the large coefficient of a feature
    in small units; the prior's scale then adapts to its absence, and traps the chain. Steps in each
    weight's natural unit reach it, but blow up a network's weights on inputs that are rarely seen.
    """
    weights = potential.weights
    sampled = potential.problem.model.sampled
    natural = [unit.to(weights[0]) for unit in _natural_units(potential.problem)]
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
