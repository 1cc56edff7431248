"""A stack of dense layers as a target, and its whole trajectories in C++."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from softleap.kernels.network import Network, Rows, compile_chains
from softleap.mcmc.geometry import Block
from softleap.mcmc.hyperparameters import Hyperparameters
from softleap.mcmc.trajectory import Leap, Observer, Readout, Target
from softleap.priors import SpikeSlab

# Visits of a single layer's weights that take about as long as Python's part of a transition.
_FREE_VISITS = 1000
_MOST_SWEEPS = 4


class NativeTarget:
    """The terms are each column's squared errors if Gaussian, and otherwise the one loss."""

    name = "native"
    grad_scale = 1.0

    def __init__(self, network: Network, rows: Rows, weights: list[Tensor]) -> None:
        self.network, self.weights = network, weights
        self.compiled = compile_chains(network, rows, weights)
        terms = rows.targets.shape[1] if rows.likelihood == "gaussian" else 1
        self.term_weights = np.ones((len(weights[0]), terms))
        self._terms = torch.zeros(self.term_weights.shape, dtype=torch.float64)
        self._grads = [torch.zeros_like(weight) for weight in weights]
        self._arrays = self._terms.numpy(), [grad.numpy() for grad in self._grads]

    def evaluate(self) -> tuple[Tensor, list[Tensor]]:
        self.compiled.evaluate(self.term_weights, *self._arrays, torch.get_num_threads())
        return self._terms, self._grads

    def gradient(self) -> list[Tensor]:
        return self.evaluate()[1]


def alike_dimensions(network: Network) -> dict[int, tuple[int, ...]]:
    """For ``Block.alike``, by tensor: those of hidden units, and of features behind gates."""
    found: dict[int, tuple[int, ...]] = {} if network.gates is None else {network.gates: (-1,)}
    for depth, layer in enumerate(network.layers):
        outputs = depth < len(network.layers) - 1
        inputs = depth > 0 or network.gates is not None
        found[layer.weight] = (-2,) * outputs + (-1,) * inputs
        if layer.bias is not None:
            found[layer.bias] = (-1,) * outputs
    return found


class NativeTrajectory:
    """Before each trajectory it offers spike-and-slab weights a switch on or off."""

    def __init__(self, target: NativeTarget, blocks: Sequence[Block]) -> None:
        self._compiled, self._network = target.compiled, target.network
        self._inv_mass = [block.state["inv_mass"].numpy() for block in blocks]
        chains, terms = target.term_weights.shape
        self.readout = Readout(len(blocks), chains, terms, torch.device("cpu"))
        self._sparse = {
            row: block.weight
            for row, block in enumerate(blocks)
            if isinstance(block.prior, SpikeSlab)
        }
        self._sparse_size = sum(weight[0].numel() for weight in self._sparse.values())
        self._no_thresholds = np.zeros((len(blocks), chains))
        self.coasts = not self._network.is_single_layer

    def propose(
        self, target: Target, hyper: Hyperparameters, leap: Leap, observe: Observer | None
    ) -> None:
        if observe:
            observe(target.gradient())
        self._compiled.propose(
            target.term_weights,
            self._inv_mass,
            None if leap.root is None else leap.root.numpy(),
            hyper.kernel_settings,
            hyper.threshold if self._sparse else self._no_thresholds,
            leap.step_size,
            leap.seed,
            leap.attempt,
            self._visits(leap.steps),
            leap.steps,
            leap.temperature,
            self.readout.terms,
            self.readout.sums,
            torch.get_num_threads(),
        )

    def settle(self, accepted: list[bool]) -> None:
        self._compiled.settle(accepted)

    def curvatures(self, target: Target) -> dict[int, Tensor]:
        row = self._network.layers[0].weight
        if self.coasts or row not in self._sparse:
            return {}
        found = torch.empty_like(self._sparse[row])
        self._compiled.curvature(target.term_weights, found.numpy())
        return {row: found}

    def _visits(self, steps: int) -> int:
        size = self._sparse_size
        if self.coasts:  # a visit costs a forward pass, about half a step
            return min(size, steps)
        return max(size, min(_MOST_SWEEPS * size, _FREE_VISITS))
