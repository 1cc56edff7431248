"""The stored form of a posterior: one safetensors file, described in docs/fit.md."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import files
from softleap._support.torch_private import tree_leaves
from softleap.model import models
from softleap.model.likelihoods import (
    Bernoulli,
    Categorical,
    Custom,
    Gaussian,
    Likelihood,
    Loss,
)
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.record import Monitors, Record
from softleap.posterior.store import NOISE, DrawStore, Slot

KIND = "posterior"
VERSION = 1

_CHECK_ROWS = 4
_LIKELIHOODS: dict[str, Any] = {kind.name: kind for kind in (Categorical, Bernoulli, Gaussian)}
_DTYPES = {"float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True)
class Contents:
    """All that a posterior consists of. The last two hold one entry per chain."""

    ensemble: Ensemble
    likelihood: Likelihood
    record: Record
    monitors: Monitors
    mean_statistics: DrawStore
    pruned: DrawStore | None


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers."""
    persistent = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: t for name, t in models.tensors_of(model).items() if id(t) in persistent}


def _answer(ensemble: Ensemble, inputs: list[Tensor]) -> Tensor:
    output = ensemble.run_draw(tuple(x.to(ensemble.device, copy=True) for x in inputs), 0, 0)
    return torch.cat([t.flatten().cpu() for t in tree_leaves(output) if isinstance(t, Tensor)])


def _check_tensors(contents: Contents) -> dict[str, Tensor]:
    """Made-up inputs and the first draw's answer, to tell apart models that have equal shapes.

    They are made up so that the file holds no training example.
    """
    generator, inputs = torch.Generator().manual_seed(0), []
    for shape, name in zip(contents.record.input_shapes, contents.record.input_types, strict=True):
        dtype: torch.dtype = getattr(torch, name)
        values = torch.randn(_CHECK_ROWS, *shape, generator=generator)
        inputs.append((values if dtype.is_floating_point else values > 0).to(dtype))
    try:
        with torch.random.fork_rng([]):
            answer, again = (_answer(contents.ensemble, inputs) for _ in range(2))
    except (RuntimeError, ValueError, IndexError, AssertionError):  # it only takes real inputs
        return {}
    if not answer.isfinite().all() or not torch.equal(answer, again):
        return {}
    return {"output": answer, **{f"input/{place}": x for place, x in enumerate(inputs)}}


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    store, likelihood, monitors = contents.ensemble.store, contents.likelihood, contents.monitors
    fixed = _stored_tensors(contents.ensemble.model)
    tensors = {
        **_under("draws", store.state_dict()),
        **_under("mean_statistics", contents.mean_statistics.state_dict()),
        **_under("pruned", contents.pruned.state_dict() if contents.pruned else {}),
        **_under(
            "fixed", {n: t.detach().clone() for n, t in fixed.items() if n not in store.slots}
        ),
        **_under("traces", monitors.traces),
        **_under("check", _check_tensors(contents)),
        "predictions": monitors.predictions,
        "reliability": monitors.reliability,
    }
    header = {
        "dtype": str(store.dtype).removeprefix("torch."),
        "slots": {name: asdict(slot) for name, slot in store.slots.items()},
        "statistics": list(contents.mean_statistics.slots),
        "likelihood": likelihood.name,
        "output": {} if isinstance(likelihood, Custom) else asdict(likelihood),
        "record": asdict(contents.record),
    }
    files.write(path, KIND, VERSION, tensors, header)


def _restore(
    slots: Mapping[str, Slot], state: Mapping[str, Tensor], dtype: torch.dtype
) -> DrawStore:
    counts = state["counts"].tolist()
    store = DrawStore(slots, len(counts), max(counts), dtype, zeros=1.0)
    store.load_state_dict(state)
    return store


def _require_same_shapes(model: nn.Module, stored: Mapping[str, tuple[int, ...]]) -> None:
    live = {name: tuple(tensor.shape) for name, tensor in _stored_tensors(model).items()}
    faults = [f"it has no {name}" for name in stored if name not in live]
    faults += [f"the posterior has no {name}" for name in live if name not in stored]
    faults += [
        f"its {name} has shape {shape}, not {stored[name]}"
        for name, shape in live.items()
        if stored.get(name, shape) != shape
    ]
    if faults:
        raise ValueError(f"this is not the model that was fitted: {'; '.join(faults[:4])}")


def _require_same_answer(ensemble: Ensemble, inputs: list[Tensor], expected: Tensor) -> None:
    fault = (
        "this is not the model that was fitted: its parameters have the right shapes, but it "
        "computes something else with them (another activation or stride, perhaps)"
    )
    try:
        answer = _answer(ensemble, inputs)
    except RuntimeError as error:
        raise ValueError(fault) from error
    # Loose enough for another device's arithmetic.
    tolerance = 0.02 * (expected.max() - expected.min()) + 1e-5 * expected.abs().max()
    if answer.shape != expected.shape or not ((answer - expected).abs() <= tolerance).all():
        raise ValueError(fault)


def read(path: str | os.PathLike[str], model: nn.Module, function: Loss | None) -> Contents:
    model = models.private_copy(model)
    tensors, header = files.read(path, KIND, VERSION)
    try:
        dtype = _DTYPES[header["dtype"]]
        slots = {n: Slot(tuple(s["shape"]), s["sparse"]) for n, s in header["slots"].items()}
        store = _restore(slots, files.section(tensors, "draws"), dtype)
        statistics = {name: slots[name] for name in header["statistics"]}
        mean_statistics = _restore(statistics, files.section(tensors, "mean_statistics"), dtype)
        has_zeros = any(slot.sparse for slot in slots.values())
        pruned = _restore(slots, files.section(tensors, "pruned"), dtype) if has_zeros else None
        record = Record(**header["record"])
        likelihood: Likelihood = Custom(function)
        if header["likelihood"] != Custom.name:
            output = {**header["output"], "shape": tuple(header["output"]["shape"])}
            likelihood = _LIKELIHOODS[header["likelihood"]](**output)
        # The file is mapped into memory, and may be replaced while the posterior lives.
        traces = {name: trace.clone() for name, trace in files.section(tensors, "traces").items()}
        monitors = Monitors(traces, tensors["predictions"].clone(), tensors["reliability"].clone())
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if function is not None and not isinstance(likelihood, Custom):
        raise ValueError(f"the posterior has the {likelihood.name} likelihood, not a callable one")

    model.to(dtype)
    check = files.section(tensors, "check")
    inputs = [check[f"input/{place}"] for place in range(len(check) - 1)]
    if inputs and any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.random.fork_rng([]), torch.no_grad():
            model(*(x.to(next(model.parameters()).device, copy=True) for x in inputs))
    fixed = files.section(tensors, "fixed")
    shapes = {name: slot.shape for name, slot in slots.items() if name != NOISE}
    _require_same_shapes(model, {**shapes, **{n: tuple(t.shape) for n, t in fixed.items()}})
    models.assign(model, fixed)
    ensemble = Ensemble(model, store, [1 + len(shape) for shape in record.input_shapes])
    if check:
        _require_same_answer(ensemble, inputs, check["output"])
    return Contents(ensemble, likelihood, record, monitors, mean_statistics, pruned)
