"""Whether a model is the one that a stored posterior was fitted with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import files
from softleap.model import models
from softleap.model.calls import REFUSALS, Call
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.record import Record

_CHECK_ROWS = 4
_MOST_VALUES = 4096  # of the output: a language model's has millions
_OTHER_MODEL = "this is not the model that was fitted"
_CPU = torch.device("cpu")


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers."""
    persistent = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: t for name, t in models.tensors_of(model).items() if id(t) in persistent}


def describe(tensor: Tensor) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "checksum": files.checksum([tensor.to_dense()])}


def require_same_shapes(model: nn.Module, stored: Mapping[str, tuple[int, ...]]) -> None:
    live = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    faults = [f"it has no {name}" for name in stored if name not in live]
    faults += [f"the posterior has no {name}" for name in live if name not in stored]
    faults += [
        f"its {name} has shape {shape}, not {stored[name]}"
        for name, shape in live.items()
        if stored.get(name, shape) != shape
    ]
    if faults:
        raise ValueError(f"{_OTHER_MODEL}: {'; '.join(faults[:4])}")


def require_same_frozen(
    model: nn.Module, stored: Mapping[str, Any], unread: Collection[str]
) -> None:
    live = models.tensors_of(model)
    others = [n for n in stored if n not in unread and describe(live[n]) != stored[n]]
    if others:
        raise ValueError(
            f"{_OTHER_MODEL}: its frozen {', '.join(others[:4])} must have the values that they "
            "had then. The file holds only their checksums, unless saved with frozen=True"
        )


def _answer(ensemble: Ensemble, inputs: list[Tensor]) -> Tensor:
    """The first draw's, on the CPU: on a GPU, an index out of range would end all later work."""
    interface, given = ensemble.interface, tuple(inputs)
    if ensemble.device != _CPU:
        ensemble = Ensemble(ensemble.module({}).cpu(), ensemble.store, interface)
    call = Call(interface.schema, _CPU, tuple(x.dtype for x in given), output=interface.output)
    try:
        leaves = ensemble.first_draw(replace(call, overwrites=True), given)
    except RuntimeError:
        leaves = ensemble.first_draw(replace(call, overwrites=True, needs_grad=True), given)
    return torch.cat([leaf.flatten() for leaf in leaves])


def _some(answer: Tensor, count: int) -> Tensor:
    return answer[:: -(-len(answer) // count)].clone()


def check_tensors(ensemble: Ensemble, record: Record) -> dict[str, Tensor]:
    """Made-up inputs and the first draw's answer, to tell apart models that have equal shapes.

    They are made up so that the file holds no training example.
    """
    generator, inputs = torch.Generator().manual_seed(0), []
    rows = 1 if record.takes_one_row else _CHECK_ROWS
    for shape, name in zip(record.input_shapes, record.input_types, strict=True):
        dtype: torch.dtype = getattr(torch, name)
        values = torch.randn(rows, *shape, generator=generator)
        inputs.append((values if dtype.is_floating_point else values > 0).to(dtype))
    with suppress(*REFUSALS):  # it takes only real inputs
        if not record.is_random and (answer := _answer(ensemble, inputs)).isfinite().all():
            made_up = {f"input/{place}": x for place, x in enumerate(inputs)}
            return {"output": _some(answer, _MOST_VALUES), **made_up}
    return {}


def require_same_answer(ensemble: Ensemble, inputs: list[Tensor], expected: Tensor) -> None:
    fault = (
        f"{_OTHER_MODEL}: its parameters have the right shapes, but it computes something else "
        "with them (another activation or stride, perhaps)"
    )
    try:
        answer = _answer(ensemble, inputs)
        # Loose enough for another machine's arithmetic.
        tolerance = 0.02 * (expected.max() - expected.min()) + 1e-5 * expected.abs().max()
    except REFUSALS as error:
        raise ValueError(fault) from error
    answer = answer if answer.shape == expected.shape else _some(answer, _MOST_VALUES)
    if answer.shape != expected.shape or not ((answer - expected).abs() <= tolerance).all():
        raise ValueError(fault)
