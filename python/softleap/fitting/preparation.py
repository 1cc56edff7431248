"""From the arguments of ``fit`` to a ``Problem``. Every example is checked on the way."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from softleap._support import memory
from softleap.data.batch import Inputs, possible_schemas
from softleap.data.columns import Column, take
from softleap.data.fields import rows_in, shapes_of
from softleap.data.opening import open_source
from softleap.data.sources import READ_ROWS, Source
from softleap.fitting.problem import Problem
from softleap.fitting.weights import ClassWeight, class_weights, with_sample_weight
from softleap.model import models, trained
from softleap.model.calls import (
    REFUSALS,
    Call,
    OutputKey,
    find_call,
    keywords_of,
    repeated,
    without_unread,
)
from softleap.model.gates import Groups, add_gates
from softleap.model.intake import Data, Intake, checked_targets
from softleap.model.likelihoods.base import Likelihood
from softleap.model.likelihoods.choice import choose_likelihood, choose_output
from softleap.model.likelihoods.custom import Loss
from softleap.model.likelihoods.gaussian import Gaussian
from softleap.model.network import Model
from softleap.model.probes import PROBE_ROWS
from softleap.model.rescaling import choose_rescaling, set_start
from softleap.model.sampled import PriorChoice, choose_priors, trainable

GivenNoise = float | Sequence[float] | Tensor | NDArray[Any]

_COARSEST = 1e-3  # float32's rounding of a column, over the column's spread


def _find_call(
    module: nn.Module, sample: Source, target: str | None
) -> tuple[Call, Inputs, Column]:
    """The call, and a few rows of prepared inputs and of targets."""
    fields, first = (
        sample.first(PROBE_ROWS),
        next(p for p in module.parameters() if p.requires_grad),
    )
    schemas = list(
        possible_schemas(fields, sample.nesting, sample.columns, *keywords_of(module), target)
    )
    # A loop that has only ever given its model one example may have a model that needs that.
    counts = [PROBE_ROWS, 1] if sample.batch_size == 1 else [PROBE_ROWS]
    for count in counts:
        options = ((schema, repeated(schema.inputs_of(fields), count)) for schema in schemas)
        try:
            call = find_call(module, options, first.dtype, first.device)
            break
        except ValueError:
            if count == counts[-1]:
                raise
    call = without_unread(module, call, repeated(call.schema.inputs_of(fields), count))
    targets = take(call.schema.target_of(fields), torch.arange(count) % rows_in(fields))
    return call, call.prepare(repeated(call.schema.inputs_of(fields), count)), targets


def _needs_float64(sample: Source, call: Call, likelihood: str | Loss) -> bool:
    """Whether float32 would round away a column that lies far from zero, such as a timestamp."""
    fields = sample.first(len(sample))
    pairs = zip(call.schema.inputs_of(fields), call.dtypes, strict=True)
    columns: list[Column] = [x for x, dtype in pairs if dtype.is_floating_point and x.ndim <= 2]
    columns += [call.schema.target_of(fields)] * (likelihood not in ("categorical", "bernoulli"))
    for column in columns:
        if isinstance(column, Tensor) and column.dtype in (torch.float64, torch.int64, torch.int32):
            spread, mean = torch.std_mean(column.cpu().double(), 0, correction=0)
            rounding = mean.abs() * torch.finfo(torch.float32).eps
            if ((rounding > _COARSEST * spread) & (spread > 1e-6 * rounding)).any():
                return True
    return False


def _fit_together(
    module: nn.Module,
    source: Source,
    sample: Source,
    given: str | Loss,
    target: str | None,
    output: OutputKey,
) -> tuple[Call, Inputs, Likelihood]:
    call, inputs, targets = _find_call(module, sample, target)
    if inputs and _needs_float64(sample, call, given):
        with suppress(*REFUSALS):  # it may insist on float32
            _find_call(models.private_copy(module).double(), sample, target)
            call, inputs, targets = _find_call(module.double(), sample, target)
    trainable(module)
    if not all(x.isfinite().all() for x in (*inputs, targets) if isinstance(x, Tensor)):
        list(checked_targets(source, call, READ_ROWS))  # or the likelihood would get the blame
    if isinstance(given, str):
        if output is None:
            output = choose_output(given, module, call, inputs, targets)
        call = replace(call, output=output, by_row=(True,))
    elif output is not None:
        raise ValueError("output= is for a named likelihood: a callable gets the whole output")
    more = call.schema.target_of(sample.first(len(sample)))
    likelihood = choose_likelihood(given, module, call, inputs, targets, more)
    if isinstance(likelihood, Gaussian) and source.is_ragged:
        key, parts = call.schema.target, sample.read(sample.parts(READ_ROWS))
        likelihood = replace(likelihood, is_sequence=len({shapes_of(f)[key] for f in parts}) > 1)
    return call, inputs, likelihood


def _held_out(validation: Any, data: Data) -> Data:
    call, likelihood = data.intake.call, data.intake.likelihood
    try:
        source = open_source(validation, keep=True, schema=call.schema)
        for targets, _ in checked_targets(source, call, data.chunk_rows):
            likelihood.targets(targets, data.intake.dtype)
    except (ValueError, TypeError) as error:
        raise type(error)(f"validation: {error}") from error
    return data.over(source)


def prepare(
    model: nn.Module,
    data: Any,
    likelihood: str | Loss,
    *,
    noise: GivenNoise | None = None,
    prior: PriorChoice = "auto",
    sparsity: float | None = None,
    validation: Any = None,
    class_weight: ClassWeight = None,
    sample_weight: Any = None,
    target: str | None = None,
    output: OutputKey = None,
    budget: str = "weights",
    select: str | None = None,
    groups: Groups = None,
    batch_size: int | None = None,
    seed: int = 0,
    rescales_outputs: bool = True,
    pretrained: trained.Pretrained = None,
) -> Problem:
    module = models.private_copy(model)
    if not any(map(nn.parameter.is_lazy, module.parameters())):
        choose_priors(module, prior, sparsity)  # refuse these before reading any data
    whole = with_sample_weight(open_source(data, keep=True, batch_size=batch_size), sample_weight)
    source, held = whole, None
    if isinstance(validation, numbers.Real) and validation:
        source, held = whole.split(float(validation), seed)
    sample = source.small_sample()

    call, probe, chosen = _fit_together(module, whole, sample, likelihood, target, output)
    network = Model(module, call, choose_priors(module, prior, sparsity), probe)
    if budget == "multiply-adds":
        uses = {key: count // len(probe[0]) for key, count in network.footprint.uses.items()}
        network.sampled = [replace(s, cost=uses.get(id(s.value)) or 1) for s in network.sampled]
    user_priors = {s.name: s.prior for s in network.sampled}
    targets = checked_targets(whole, call, network.chunk_rows)
    chosen = chosen.informed(targets)
    list(targets)  # a callable has not read them
    if chosen.couples_rows:
        _allow_coupling(network, source)

    intake = Intake(call, chosen, network.dtype, class_weights(class_weight, chosen))
    rows = sample.first_rows(len(sample))
    plain = intake(
        next(sample.read([rows])), None if sample.weights is None else sample.weights[rows]
    )
    if pretrained is None:
        batches = map(intake, sample.read(sample.parts(network.chunk_rows)))
        learned = trained.measured(network, chosen, batches)
    else:
        learned = trained.named(network, pretrained)
    rescaling = choose_rescaling(
        network, chosen, plain, of_outputs=rescales_outputs, of_inputs=bool(select)
    )
    intake = replace(intake, rescaling=rescaling)
    training = Data(source, intake, network.chunk_rows, network.batch_statistics)
    few = training.over(sample)
    set_start(network, rescaling, chosen, few.first(network.chunk_rows), learned)
    if rescaling.units is not None:
        network.sampled = [rescaling.units.convert_prior(s) for s in network.sampled]
    if select:
        gates = add_gates(network, rescaling.features, groups)
        user_priors |= {s.name: s.prior for s in network.sampled if s.name in gates.readers}
        training.intake = few.intake = replace(intake, rescaling=replace(rescaling, gates=gates))

    held_out = None if held is None else training.over(held)
    if validation is not None and not isinstance(validation, numbers.Real):
        held_out = _held_out(validation, training)
    weight = len(source) if source.weights is None else float(source.weights.sum())
    sigma = chosen.noise(noise, rescaling.units, weight)
    return Problem(network, training, few, sigma, user_priors, held_out, learned)


def _allow_coupling(network: Model, source: Source) -> None:
    why = "the likelihood couples the examples, as Cox's does"
    if source.weights is not None or source.is_ragged:
        raise ValueError(f"{why}, so they can have neither weights nor different shapes")
    needed = len(source) * network.row_bytes
    memory.require(needed, f"{why}, so one pass over all of them", "Use fewer examples.")
    network.chunk_rows = max(network.chunk_rows, len(source))
