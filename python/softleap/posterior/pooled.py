"""A posterior's pooled prediction as a module."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from softleap.model import models
from softleap.model.calls import part_of
from softleap.model.likelihoods.base import Likelihood
from softleap.model.outputs import Group, flatten
from softleap.posterior.ensemble import Ensemble

_MOST_UNROLLED = 16  # more draws run as one batch, or in an exported graph as a loop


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
        count = len(stacked[0])

        def predicted(*draw: Tensor) -> Group:
            model = models.bound(self.model, dict(zip(self._names, draw, strict=True)))
            leaves, rebuild = flatten(part_of(model(*args, **kwargs), self._output))
            return self._likelihood.expected(Group([t[None] for t in leaves], rebuild=rebuild))

        def added(place: Tensor, *totals: Tensor) -> tuple[Tensor, ...]:
            draw = (each.index_select(0, place.reshape(1))[0] for each in stacked)
            return place + 1, *map(torch.add, totals, predicted(*draw).leaves)

        first = predicted(*(each[0] for each in stacked))
        if count > _MOST_UNROLLED and not torch.compiler.is_exporting():
            with suppress(RuntimeError, ValueError):  # a real fault recurs in the plain loop
                leaves = torch.vmap(lambda *draw: predicted(*draw).leaves)(*stacked)
                return first.rebuild([leaf.mean(0)[0] for leaf in leaves])
        state = (stacked[0].new_ones((), dtype=torch.long), *first.leaves)
        if (
            count > _MOST_UNROLLED and torch.compiler.is_exporting()
        ):  # vmap would fix the batch size
            state = torch.while_loop(lambda place, *_: place < count, added, state)
        else:
            for _ in range(1, count):
                state = added(*state)
        return first.rebuild([total[0] / count for total in state[1:]])
