"""A posterior's pooled prediction as a module."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from softleap.model import models
from softleap.model.calls import part_of
from softleap.model.likelihoods.base import Likelihood
from softleap.model.outputs import Group, Rebuild, flatten
from softleap.posterior.ensemble import Ensemble

_MOST_UNROLLED = 16  # more draws run as one batch, or an exported graph would repeat for each


class Pooled(nn.Module):
    """Takes the model's own arguments, and returns the mean of the draws' predictions."""

    def __init__(self, ensemble: Ensemble, likelihood: Likelihood, draws: int | None) -> None:
        super().__init__()
        self.model = ensemble.module({}).requires_grad_(False)
        self._names, self._output = ensemble.names, ensemble.interface.output
        self._likelihood = likelihood
        count = min(draws or ensemble.size, ensemble.size)
        chosen = (torch.arange(count) + 1) * ensemble.size // count - 1
        for place, name in enumerate(self._names):
            values = ensemble.store.whole(name).flatten(0, 1)[chosen]
            self.register_buffer(f"draws_{place}", values.to(ensemble.device))
        self.eval()

    def train(self, mode: bool = True) -> Pooled:
        """Predictions have no training mode."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stacked = [getattr(self, f"draws_{place}") for place in range(len(self._names))]
        rebuilds: list[Rebuild] = []

        def run(*draw: Tensor) -> list[Tensor]:
            model = models.bound(self.model, dict(zip(self._names, draw, strict=True)))
            leaves, rebuild = flatten(part_of(model(*args, **kwargs), self._output))
            rebuilds.append(rebuild)
            return leaves

        leaves = None
        if len(stacked[0]) > _MOST_UNROLLED:
            with suppress(RuntimeError, ValueError):  # a real fault recurs in the plain loop
                leaves = torch.vmap(run)(*stacked)
        if leaves is None:
            outputs = [run(*(each[draw] for each in stacked)) for draw in range(len(stacked[0]))]
            leaves = [torch.stack(parts) for parts in zip(*outputs, strict=True)]
        group = self._likelihood.expected(Group(leaves, rebuild=rebuilds[-1]))
        return group.rebuild([leaf.mean(0) for leaf in group.leaves])
