"""The sampled tensors as the transition sees them."""

from __future__ import annotations

from torch import Tensor

from softleap.fitting.problem import Problem
from softleap.kernels.network import Network
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.native import alike_dimensions
from softleap.priors import SpikeSlab


def selector(problem: Problem, network: Network | None) -> int | None:
    """The tensor whose zeros drop features: spike-and-slab gates, or a single layer's weights."""
    if network is None or (network.gates is None and not network.is_single_layer):
        return None
    number = network.layers[0].weight if network.gates is None else network.gates
    sampled = problem.model.sampled
    prior = sampled[number].prior if number < len(sampled) else None
    return number if isinstance(prior, SpikeSlab) and prior.inclusion != 1 else None


def surplus(problem: Problem, number: int) -> int:
    """How many more features the selector has than there are rows."""
    return max(problem.model.weights[number].shape[-1] - problem.data.size, 0)


def make_blocks(problem: Problem, network: Network | None, weights: list[Tensor]) -> list[Block]:
    """Rows can single out only a few of many more features. A prior that expected half of them,
    each with a tiny share of the output, would explain any targets as well as the right few do.
    So a surplus makes inclusion rarer, and the features that are included larger.
    """
    alike = {} if network is None else alike_dimensions(network)
    selecting, blocks = selector(problem, network), []
    for number, (s, weight) in enumerate(zip(problem.model.sampled, weights, strict=True)):
        rarity = max(s.rarity, 1.0 + (surplus(problem, number) if number == selecting else 0))
        hyper_scale = s.hyper_scale * (rarity**0.5 if s.value.ndim > 1 else 1)
        state = initial_state(weight)
        blocks.append(
            Block(s.name, weight, s.prior, hyper_scale, state, rarity, alike.get(number, ()))
        )
    return blocks
