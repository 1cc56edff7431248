"""Turns a sampler's draws into networks that predict, and scores them on held-out rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from softleap.fitting.problem import Problem
from softleap.model import batchnorm, models
from softleap.model.likelihoods.base import shaped, weighed
from softleap.posterior import metrics
from softleap.posterior.ensemble import Ensemble, Interface
from softleap.posterior.store import NOISE, DrawStore, Slot

Weights = Mapping[str, Tensor]


class Predictor:
    """A plain copy of the model, so that nothing done with it disturbs the sampler's."""

    def __init__(self, problem: Problem, module: nn.Module | None = None) -> None:
        self._problem, model = problem, problem.model
        self._module = model.plain_copy() if module is None else module
        dims, takes_one_row = [x.ndim for x in model.probe], len(model.probe[0]) == 1
        self._interface = Interface(model.call.schema, dims, model.call.output, takes_one_row)
        self._last: Ensemble | None = None

    def statistics(
        self, draws: int, chains: int, weights: Callable[[int, int], Weights]
    ) -> DrawStore:
        """BatchNorm statistics for ``weights(chain, draw)``, from the fixed sample of the data."""
        model, sample = self._problem.model, self._problem.sample.source
        live = batchnorm.statistics(batchnorm.live_layers(self._module))
        slots = {name: Slot(tuple(value.shape)) for name, value in live.items()}
        store = DrawStore(slots, chains, draws, model.dtype)
        parts = sample.read(sample.parts(model.chunk_rows) if live else [])
        chunks = [model.call.prepare(model.call.schema.inputs_of(fields)) for fields in parts]
        for chain in range(chains if live else 0):
            for draw in range(draws):
                values = weights(chain, draw)
                models.assign(self._module, {k: v for k, v in values.items() if k != NOISE})
                batchnorm.recalibrate(self._module, model.call, chunks)
                store.append(chain, list(live.values()))
        return store

    def ensemble(self, store: DrawStore, statistics: bool = True) -> Ensemble:
        """``store`` is a rectangle, and gains each draw's BatchNorm statistics."""
        if statistics:
            store.attach(self.statistics(store.capacity, len(store.counts), store.draw))
        last = self._last
        self._last = last.of(store) if last else Ensemble(self._module, store, self._interface)
        return self._last

    def scores(self, store: DrawStore) -> dict[str, float]:
        """The metrics of these draws on the held-out rows."""
        problem = self._problem
        assert problem.held_out is not None
        ensemble = self.ensemble(store)
        return metrics.evaluate(ensemble, problem.likelihood, problem.held_out.source).metrics


@torch.no_grad()
def refit_noise(problem: Problem, ensemble: Ensemble) -> None:
    """Gives each draw the sigma of its own residuals. Those that the sampler saw had the noise of
    dropout or of a batch's statistics in them."""
    store, source = ensemble.store, problem.sample.source
    columns = store.slots[NOISE].size
    squares, count = torch.zeros(ensemble.size, columns, dtype=torch.float64), 0.0
    for block in ensemble.blocks(source):
        y = problem.likelihood.targets(block.call.schema.target_of(block.fields), store.dtype)
        weight = None if source.weights is None else source.weights[block.place]
        outputs = torch.cat([group.output for group in ensemble.groups(block)]).cpu()
        errors = (outputs - shaped(y.cpu(), outputs.shape[2:])).double().square().transpose(0, 1)
        squares += (
            weighed(errors, weight).transpose(0, 1).reshape(ensemble.size, -1, columns).sum(1)
        )
        count += y[0].numel() / columns * (len(y) if weight is None else float(weight.sum()))
    set_noise(store, sigma_of(problem, squares, count).reshape(len(store.counts), -1, columns))


def sigma_of(problem: Problem, squares: Tensor, count: float) -> Tensor:
    """From each column's summed squared errors, in the user's units. The prior keeps it above 0."""
    assert problem.noise.scale is not None
    floor = torch.from_numpy(2 * problem.noise.prior[1] * problem.noise.scale**2)
    return ((floor + squares) / count).sqrt()


def set_noise(store: DrawStore, sigmas: Tensor) -> None:
    """``sigmas`` is ``(chains, draws, columns)``."""
    noise = DrawStore({NOISE: store.slots[NOISE]}, len(sigmas), store.capacity, store.dtype)
    for chain, values in enumerate(sigmas):
        noise.extend(chain, [values])
    store.attach(noise)
