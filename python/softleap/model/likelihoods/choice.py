"""Fits the likelihood that the user named to the model's output, or checks the one they wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import memory
from softleap.data.batch import Batch, Inputs
from softleap.data.columns import Column
from softleap.data.sources import slices
from softleap.model import probes
from softleap.model.calls import REFUSALS, Call, OutputKey, keywords_of, part_of, repeated
from softleap.model.likelihoods.base import Likelihood, without_ones
from softleap.model.likelihoods.classes import Bernoulli, Categorical
from softleap.model.likelihoods.custom import Custom, Loss
from softleap.model.likelihoods.gaussian import Gaussian
from softleap.model.outputs import attributes_of, flatten

NAMED: dict[str, Any] = {kind.name: kind for kind in (Categorical, Bernoulli, Gaussian)}
_BERNOULLI_PROBES = 4

Probe = Callable[[], Iterable[Tensor]]  # the output at random weights


def _fits(name: str, output: Any, targets: Column) -> bool:
    if not isinstance(output, Tensor) or not output.is_floating_point() or not output.ndim:
        return False
    shapes = [output.shape[1:]]
    shapes += [output.shape[2:], output.shape[1:-1]] * (name == Categorical.name)
    same_rows = len(output) == len(targets)
    return same_rows and without_ones(targets.shape[1:]) in map(without_ones, shapes)


def choose_output(
    name: str, module: nn.Module, call: Call, inputs: Inputs, targets: Column
) -> OutputKey:
    """The part of the output that a named likelihood reads: its logits, or else the part that
    suits the targets and that the most parameters feed. Features come before their head."""
    output = call(module, inputs)
    if isinstance(output, Tensor):
        return None
    if isinstance(getattr(output, "logits", None), Tensor):
        return "logits"
    keys: list[Any] = list(range(len(output))) if isinstance(output, tuple | list) else []
    if isinstance(output, Mapping):
        keys = list(output)
    elif not keys and not isinstance(output, torch.distributions.Distribution):
        keys = list(attributes_of(output))
    if "logits" in keys:
        return "logits"
    parameters = [p for p in module.parameters() if p.requires_grad]
    reach = {}
    for key in keys:
        if _fits(name, part := part_of(output, key), targets) and part.requires_grad:
            grads = torch.autograd.grad(part.sum(), parameters, None, True, allow_unused=True)
            reach[key] = {place for place, grad in enumerate(grads) if grad is not None}
    last = [key for key in reach if not any(reach[key] < other for other in reach.values())]
    if len(last) != 1:
        raise TypeError(
            f'likelihood="{name}" reads one tensor, but the model returns a '
            f"{type(output).__name__} in which {len(last)} suit the targets: "
            + (f"give output= as one of {keys}, or " * bool(keys))
            + "pass a callable likelihood"
        )
    chosen: OutputKey = last[0]
    return chosen


def _class_dim(output: Tensor, targets: Column, is_logits: bool) -> int:
    if output.ndim < 3 or targets.shape == output.shape:
        return 1
    labels = without_ones(targets.shape[1:])
    first, last = (labels == without_ones(s) for s in (output.shape[2:], output.shape[1:-1]))
    if first and last and output.ndim == 3 and output.stride(1) != 1:
        if is_logits:  # Hugging Face's order
            return 2
        raise ValueError(
            f"there is no telling which dimension of the output {tuple(output.shape)} holds the "
            "classes: return (N, positions, classes).transpose(1, 2), or pass a callable likelihood"
        )
    return output.ndim - 1 if last and not first else 1


def _always(outputs: Iterable[Tensor], low: float, high: float) -> bool:
    """Whether the outputs keep within bounds; an overflow counts for neither side."""
    return not any(((output < low) | (output > high)).any() for output in outputs)


def _categorical(output: Tensor, class_dim: int, probe: Probe) -> Categorical:
    if output.ndim < 2 or output.shape[class_dim] == 1:
        raise ValueError(
            "the model has one output, so a categorical likelihood would always be certain: "
            'use likelihood="bernoulli", or one output per class'
        )
    probabilities = _always(probe(), 0, 1)
    if probabilities and not _always((o.sum(class_dim) for o in probe()), 0.999, 1.001):
        raise ValueError(
            "the model's outputs are confined to [0, 1] but do not sum to 1 over the classes: it "
            "ends in a sigmoid, or in a softmax over the wrong dimension. Remove that last layer"
        )
    return Categorical(tuple(output.shape[1:]), probabilities, class_dim=class_dim)


def _is_shifted(
    likelihood: Categorical, module: nn.Module, call: Call, inputs: Inputs, targets: Column
) -> bool:
    """A model that can compute its own loss shows there which label each position predicts."""
    if likelihood.class_dim != 2 or len(likelihood.shape) != 2 or not isinstance(targets, Tensor):
        return False
    with suppress(RuntimeError, TypeError, ValueError, AttributeError, IndexError):
        labels = likelihood.targets(targets, torch.float32).to(call.device)
        args, kwargs = call.schema.arrange(tuple(x.clone() for x in inputs))
        output = module(*args, **{**kwargs, "labels": labels})
        gaps = []
        for kind in (likelihood, replace(likelihood, shifted=True)):
            y = kind.targets(labels, torch.float32)
            own = kind.terms(part_of(output, call.output), Batch(inputs, y)) / (y >= 0).sum()
            gaps.append(float((own - output.loss).abs()))
        return gaps[1] < gaps[0] / 10
    return False


def _bernoulli(output: Tensor, short_probe: Probe) -> Bernoulli:
    def probe() -> Iterable[Tensor]:
        # Where one input dominates, all rows share a sign, so each output is a single coin toss.
        return (each for _ in range(_BERNOULLI_PROBES) for each in short_probe())

    if _always(probe(), 0, 1):
        if _always(probe(), 1, 1):
            raise ValueError("the model's output is always 1: remove the softmax over one output")
        return Bernoulli(tuple(output.shape[1:]), probabilities=True)
    if _always(probe(), -torch.inf, 0):
        raise ValueError(
            "the model's outputs are never positive: it ends in a log-sigmoid or log-softmax. "
            "Remove that last layer, so that it gives logits"
        )
    return Bernoulli(tuple(output.shape[1:]))


def _row_gradients(
    function: Loss, output: Any, by_row: Iterable[bool], y: Tensor, rows: slice
) -> Tensor:
    """Each row's gradient, in a batch of only these rows. The output's rows are repeated to match
    the targets."""
    leaves, rebuild = flatten(output)
    given, watched = [], []
    for leaf, has_rows in zip(leaves, by_row, strict=True):
        is_watched = has_rows and leaf.is_floating_point()
        part = repeated((leaf,), len(y))[0][rows] if has_rows else leaf
        given.append(part.detach().requires_grad_(is_watched))
        watched += given[-1:] * is_watched
    loss = function(rebuild(given), y[rows])
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ValueError(
            "the likelihood must return one differentiable number: the negative log "
            "likelihood summed over the batch"
        )
    if not loss.isfinite():
        raise FloatingPointError(f"the likelihood is {loss.item()} at the model's starting weights")
    parts = torch.autograd.grad(loss, watched, materialize_grads=True)
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)


def _couples_rows(function: Loss, output: Any, by_row: tuple[bool, ...], y: Tensor) -> bool:
    """In a sum over examples, a row's gradient does not depend on the other rows."""
    halves = slices(len(y), max(-(-len(y) // 2), 3))

    def differ(whole: Tensor, part: Tensor) -> bool:
        return bool((whole - part).abs().max() > 1e-3 * part.abs().max())

    def is_sum_or_mean(targets: Tensor) -> tuple[bool, bool]:
        gradients = partial(_row_gradients, function, output, by_row, targets)
        whole = gradients(slice(None))
        try:
            parts = list(map(gradients, halves))
        except FloatingPointError:  # the terms of a finite sum are finite
            return False, False
        as_mean = torch.cat([part * len(part) / len(y) for part in parts])
        return not differ(whole, torch.cat(parts)), not differ(whole, as_mean)

    is_sum, is_mean = is_sum_or_mean(y)
    if is_sum:
        return False
    if is_mean:
        raise ValueError('the likelihood takes a mean over the examples: use reduction="sum"')
    if y[0].numel() == 1:  # targets (N,) against outputs (N, 1), or the reverse, give (N, N)
        broadcasts = False
        with suppress(RuntimeError, ValueError, IndexError, FloatingPointError):
            broadcasts = any(is_sum_or_mean(y[:, None] if y.ndim == 1 else y.flatten()))
        if broadcasts:
            raise ValueError(
                "the likelihood is not a sum over examples: its targets and outputs broadcast "
                "against each other, as shapes (N,) and (N, 1) do"
            )
    return True


def _custom(function: Loss, output: Any, call: Call, few: Tensor, many: Tensor) -> Custom:
    """``few`` are the output's own targets. A rare event, which may be all that couples the rows,
    shows only among ``many``."""
    row_bytes = sum(leaf.nbytes for leaf in flatten(output)[0]) / len(few)
    most = max(int(memory.CHUNK_BYTES / (row_bytes + few[0].nbytes)), len(few))
    y = few
    with suppress(FloatingPointError, *REFUSALS):  # an output may rule out another row's target
        if len(few) > 1:
            _row_gradients(function, output, call.by_row, many[:most], slice(None))
            y = many[:most]
    try:
        return Custom(function, call.by_row, _couples_rows(function, output, call.by_row, y))
    except FloatingPointError as error:
        raise ValueError(str(error)) from None


def choose_likelihood(
    given: str | Loss, module: nn.Module, call: Call, inputs: Inputs, targets: Column, more: Column
) -> Likelihood:
    """``inputs`` and ``targets`` are a few rows, and ``more`` has a large sample's targets."""
    with torch.no_grad():
        output = call(module, inputs)
    if not isinstance(given, str):
        dtype = next(p.dtype for p in module.parameters() if p.requires_grad)
        more = more if len(more) > len(targets) else targets
        few, many = (Custom(given).targets(y, dtype).to(call.device) for y in (targets, more))
        return _custom(given, output, call, few, many)
    if not isinstance(output, Tensor):
        raise TypeError(f'likelihood="{given}" reads one tensor, not a {type(output).__name__}')
    if given == Gaussian.name:
        return Gaussian(tuple(output.shape[1:]))
    probe = partial(probes.outputs_at_random_weights, module, call, inputs)
    if given == Bernoulli.name:
        return _bernoulli(output, probe)
    found = _categorical(output, _class_dim(output, targets, call.output == "logits"), probe)
    names, open_ended = keywords_of(module)
    with torch.no_grad():
        may_know = call.output == "logits" and (open_ended or "labels" in names)
        shifted = may_know and _is_shifted(found, module, call, inputs, targets)
    known = getattr(getattr(module, "config", None), "label2id", None)
    return replace(found, shifted=shifted, known_labels=known)
