"""A posterior in ArviZ's form."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from softleap._support import memory
from softleap.data.columns import join
from softleap.data.sources import Source
from softleap.posterior import features, metrics
from softleap.posterior.assembly import Assembly
from softleap.posterior.record import DRAW_TRACE
from softleap.posterior.storage import Contents
from softleap.posterior.store import NOISE

Arrays = dict[str, NDArray[Any]]


def _sample_stats(contents: Contents) -> Arrays:
    store, settings = contents.ensemble.store, contents.record.settings
    shape = len(store.counts), store.capacity
    stats = {
        name.removeprefix(DRAW_TRACE): trace[:, : store.capacity].numpy().copy()
        for name, trace in contents.monitors.traces.items()
        if name.startswith(DRAW_TRACE) and trace.shape[1] >= store.capacity
    }
    for name, kind in {"diverging": bool, "n_steps": np.int64}.items() if stats else ():
        stats[name] = stats[name].astype(kind)
    return stats or {"step_size": np.full(shape, settings.get("step size", settings.get("lr", 0)))}


@torch.no_grad()
def _pointwise(contents: Contents, source: Source) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Each example's log likelihood at every draw, and the targets if they have one shape."""
    ensemble, likelihood = contents.ensemble, contents.likelihood
    if likelihood.couples_rows:
        raise ValueError("the likelihood couples the examples, so none has a likelihood of its own")
    size = ensemble.size * len(source) * 8
    memory.require(size, "the log likelihood of every example at every draw", "Give fewer.")
    logs, targets, places = Assembly(len(source), dim=1), [], []
    for block in ensemble.blocks(source):
        y = metrics.targets_of(ensemble, likelihood, block)
        parts = [likelihood.log_densities(group, y) for group in ensemble.groups(block)]
        logs.put(block.place, [torch.cat(parts).reshape(ensemble.size, len(y), -1).sum(2)], [True])
        targets.append(ensemble.interface.schema.target_of(block.fields))
        places.append(torch.arange(len(source))[block.place])
    values = logs.leaves[0].cpu().double().unflatten(0, (len(ensemble.store.counts), -1)).numpy()
    if len({target.shape[1:] for target in targets}) > 1:
        return values, None
    observed = join(targets)
    observed = observed.cpu().numpy() if isinstance(observed, torch.Tensor) else observed
    observed = observed[torch.cat(places).argsort().numpy()]
    return values, observed[:, 0] if observed.shape[1:] == (1,) else observed


def to_arviz(contents: Contents, source: Source | None) -> Any:
    from arviz_base import from_dict

    ensemble, record = contents.ensemble, contents.record
    store = ensemble.store
    size = sum(store.slots[name].size for name in record.priors) * ensemble.size
    memory.require(size * store.dtype.itemsize, "the dense draws", "Use draws[name] instead.")
    posterior = {name: store.whole(name).numpy() for name in record.priors}
    dims: dict[str, list[str]] = {"prediction": ["example"]}
    coords: dict[str, list[str]] = {}
    readers = features.readers_of(contents)
    for name in readers:
        outputs, columns = store.slots[name].shape
        coords["feature"] = ensemble.interface.schema.column_names(columns)
        dims[name] = [f"{name}_unit", "feature"]
        if features.is_linear(contents, readers):
            coords["output"] = features.output_names(contents, outputs)
            dims |= {name: ["output", "feature"], f"{name[:-6]}bias": ["output"]}
    if NOISE in store.slots:
        name, sigma = "noise_sigma" if "noise" in posterior else "noise", store.whole(NOISE)
        posterior[name] = sigma.squeeze(2).numpy()
        if sigma.shape[2] > 1:
            dims[name], coords["output"] = (
                ["output"],
                features.output_names(contents, sigma.shape[2]),
            )
    groups: dict[Any, Any] = {
        "posterior": posterior,
        "sample_stats": _sample_stats(contents),
        "predictions": {"prediction": contents.monitors.predictions.numpy().copy()},
    }
    if source is not None:
        logs, observed = _pointwise(contents, source)
        groups["log_likelihood"], dims["y"] = {"y": logs}, ["observation"]
        if observed is not None:
            groups["observed_data"] = {"y": observed}
    return from_dict(groups, coords=coords, dims=dims, check_conventions=False)
