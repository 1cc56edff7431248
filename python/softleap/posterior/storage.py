"""The stored form of a posterior: one safetensors file, described in docs/files.md."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import files
from softleap._support.files import FilePath, section, under
from softleap.model import models
from softleap.model.calls import REFUSALS
from softleap.model.likelihoods.base import Likelihood
from softleap.model.likelihoods.choice import NAMED
from softleap.model.likelihoods.custom import Custom, Loss
from softleap.posterior import identity
from softleap.posterior.ensemble import Ensemble, Interface
from softleap.posterior.record import Monitors, Record
from softleap.posterior.store import NOISE, DrawStore, Slot

KIND = "posterior"
VERSION = 2

Packed = tuple[dict[str, Tensor], dict[str, Any]]  # tensors, and a header for JSON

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


def interface_of(record: Record) -> Interface:
    dims = [1 + len(shape) for shape in record.input_shapes]
    return Interface(record.input_schema(), dims, record.output, record.takes_one_row)


def pack(contents: Contents, with_frozen: bool = False) -> Packed:
    ensemble, likelihood, monitors = contents.ensemble, contents.likelihood, contents.monitors
    store = ensemble.store
    fixed = {
        n: t for n, t in identity.stored_tensors(ensemble.model).items() if n not in store.slots
    }
    frozen = {} if with_frozen else {n: t for n, t in fixed.items() if isinstance(t, nn.Parameter)}
    tensors = {
        **under("draws", store.state_dict()),
        **under("mean_statistics", contents.mean_statistics.state_dict()),
        **under("pruned", contents.pruned.state_dict() if contents.pruned else {}),
        **under("fixed", files.portable({n: t for n, t in fixed.items() if n not in frozen})),
        **under("traces", monitors.traces),
        **under("curve", monitors.curve),
        **under("check", identity.check_tensors(ensemble, contents.record)),
        # A close fit's predictions are its training targets. R-hat needs only their changes.
        "predictions": monitors.predictions - monitors.predictions[0, 0],
        "reliability": monitors.reliability,
    }
    header = {
        "dtype": str(store.dtype).removeprefix("torch."),
        "slots": {name: asdict(slot) for name, slot in store.slots.items()},
        "statistics": list(contents.mean_statistics.slots),
        "frozen": {name: identity.describe(tensor) for name, tensor in frozen.items()},
        "likelihood": likelihood.name,
        "output": likelihood.to_plain(),
        "record": asdict(contents.record),
    }
    return tensors, header


def _likelihood(header: Mapping[str, Any], function: Loss | None) -> Likelihood:
    values: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in header["output"].items()
    }
    if header["likelihood"] == Custom.name:
        return Custom(function, **values)
    likelihood: Likelihood = NAMED[header["likelihood"]](**values)
    return likelihood


def _run_once(model: nn.Module, interface: Interface, inputs: list[Tensor]) -> None:
    """Gives a lazy model its shapes."""
    device = next(model.parameters()).device
    with torch.random.fork_rng([]), torch.no_grad(), suppress(*REFUSALS):
        args, kwargs = interface.schema.arrange(tuple(x.to(device, copy=True) for x in inputs))
        model(*args, **kwargs)


def unpack(packed: Packed, path: FilePath, model: nn.Module, function: Loss | None) -> Contents:
    model, (tensors, header) = models.private_copy(model), packed
    with files.parsing(path):
        dtype = _DTYPES[header["dtype"]]
        slots = {n: Slot(tuple(s["shape"]), s["sparse"]) for n, s in header["slots"].items()}
        store = DrawStore.from_state(slots, section(tensors, "draws"), dtype)
        statistics = {name: slots[name] for name in header["statistics"]}
        means = DrawStore.from_state(statistics, section(tensors, "mean_statistics"), dtype)
        pruned = None
        if any(slot.sparse for slot in slots.values()):
            pruned = DrawStore.from_state(slots, section(tensors, "pruned"), dtype)
        record, likelihood = Record.from_plain(header["record"]), _likelihood(header, function)
        interface, check = interface_of(record), section(tensors, "check")
        monitors = Monitors(
            section(tensors, "traces"),
            tensors["predictions"],
            tensors["reliability"],
            section(tensors, "curve"),
        )
        inputs = [check[f"input/{place}"] for place in range(len(check) - 1)]
        expected = check["output"] if check else None
        if inputs and [list(x.shape[1:]) for x in inputs] != record.input_shapes:
            raise ValueError("its parts disagree about the shapes of the inputs")
        fixed, frozen = files.restored(section(tensors, "fixed")), header.get("frozen", {})
        shapes = {name: slot.shape for name, slot in slots.items() if name != NOISE}
        _require_consistent(record, store, monitors, [means, pruned or means], shapes)
        shapes |= {name: tuple(tensor.shape) for name, tensor in fixed.items()}
        shapes |= {name: tuple(each["shape"]) for name, each in frozen.items()}
    if function is not None and not isinstance(likelihood, Custom):
        raise ValueError(f"the posterior has the {likelihood.name} likelihood, not a callable one")

    model.double() if dtype == torch.float64 else model.float()  # to() would drop imaginary parts
    if inputs and any(map(nn.parameter.is_lazy, model.parameters())):
        _run_once(model, interface, inputs)
    identity.require_same_shapes(model, shapes)
    identity.require_same_frozen(model, frozen, record.unread)
    with files.parsing(path):
        models.assign(model, fixed)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in slots)
    ensemble = Ensemble(model, store, interface)
    if expected is not None:
        identity.require_same_answer(ensemble, inputs, expected)
    return Contents(ensemble, likelihood, record, monitors, means, pruned)


def _require_consistent(
    record: Record,
    store: DrawStore,
    monitors: Monitors,
    by_chain: list[DrawStore],
    shapes: Mapping[str, object],
) -> None:
    chains = len(store.counts)
    if (
        min(store.counts) != store.capacity
        or not store.capacity
        or monitors.predictions.shape[:-1] != (chains, store.capacity)
        or any(len(other.counts) != chains for other in by_chain)
        or not 0 <= record.best_chain < chains
        or not record.priors
        or not record.priors.keys() <= shapes.keys()
    ):
        raise ValueError("its parts disagree about the chains, draws or parameters")
