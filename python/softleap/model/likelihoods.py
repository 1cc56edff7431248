"""Likelihoods: how targets are read, and the summed negative log likelihood of an output."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softleap._support.torch_private import tree_flatten, tree_unflatten

Loss = Callable[[Any, Tensor], Tensor]
NAMES = ("categorical", "bernoulli", "gaussian")
_BERNOULLI_PROBES = 4


def _without_ones(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _shaped(targets: Tensor, shape: tuple[int, ...], advice: str = "") -> Tensor:
    """Targets as ``(rows, *shape)``, so that (N,) and (N, 1) never broadcast to (N, N)."""
    if _without_ones(targets.shape[1:]) != _without_ones(shape):
        raise ValueError(
            f"each target has shape {tuple(targets.shape[1:])}, but the model's output calls for "
            f"{shape}{advice}"
        )
    return targets.reshape(len(targets), *shape)


@dataclass(frozen=True)
class Categorical:
    shape: tuple[int, ...]  # of one example's output
    probabilities: bool = False  # the model ends in a softmax
    class_dim: int = 1
    name = "categorical"

    def targets(self, given: Tensor, dtype: torch.dtype) -> Tensor:
        classes = self.shape[self.class_dim - 1]
        if given.shape[1:] == self.shape:
            if not ((given == 0) | (given == 1)).all() or (given.sum(self.class_dim) != 1).any():
                raise ValueError("targets shaped like the output must be one-hot")
            given = given.to(torch.uint8).argmax(self.class_dim)
        if given.is_floating_point() and (given != given.round()).any():
            raise ValueError(
                'categorical labels must be whole numbers: for real values use "gaussian"'
            )
        shape = self.shape[: self.class_dim - 1] + self.shape[self.class_dim :]
        labels = _shaped(given, shape).long()
        for label in map(int, labels.aminmax()):
            if not 0 <= label < classes:
                raise ValueError(
                    f"label {label} is out of range: the model has {classes} outputs, so labels "
                    f"run from 0 to {classes - 1}"
                )
        return labels

    def logits(self, output: Tensor) -> Tensor:
        # Log-probabilities need nothing: they are their own logits.
        if self.probabilities:
            return output.clamp_min(torch.finfo(output.dtype).tiny).log()
        return output

    def nll(self, output: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(output)
        if logits.ndim <= len(self.shape):  # the model squeezed a batch of one
            logits = logits.reshape(-1, *self.shape)
        if self.class_dim != 1:
            logits = logits.movedim(self.class_dim, 1)
        return functional.cross_entropy(logits, targets, reduction="sum")


@dataclass(frozen=True)
class Bernoulli:
    shape: tuple[int, ...]
    probabilities: bool = False  # the model ends in a sigmoid
    name = "bernoulli"

    def targets(self, given: Tensor, dtype: torch.dtype) -> Tensor:
        labels = _shaped(given, self.shape, ': for one class out of several use "categorical"')
        wrong = labels[(labels != 0) & (labels != 1)]
        if len(wrong):
            raise ValueError(f"label {wrong[0].item()} is out of range: bernoulli takes 0 and 1")
        return labels.to(dtype)

    def logits(self, output: Tensor) -> Tensor:
        if self.probabilities:
            limits = torch.finfo(output.dtype)
            return output.clamp_min(limits.tiny).log() - (1 - output).clamp_min(limits.eps).log()
        return output

    def nll(self, output: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(output)
        if logits.shape != targets.shape:
            logits = logits.reshape(targets.shape)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")


@dataclass(frozen=True)
class Gaussian:
    shape: tuple[int, ...]
    name = "gaussian"

    @property
    def columns(self) -> int:
        """Each column of a table has its own units and noise; an image or sequence has one."""
        return self.shape[0] if len(self.shape) == 1 else 1

    def targets(self, given: Tensor, dtype: torch.dtype) -> Tensor:
        return _shaped(given, self.shape).to(dtype)

    def squared_errors(self, output: Tensor, targets: Tensor) -> Tensor:
        return (output - targets).square().reshape(-1, self.columns).sum(0)


@dataclass(frozen=True)
class Custom:
    function: Loss | None  # None in a posterior that was loaded without it
    name = "custom"

    def targets(self, given: Tensor, dtype: torch.dtype) -> Tensor:
        if given.dtype == torch.bool:
            return given
        return given.to(dtype if given.is_floating_point() else torch.int64)

    def nll(self, output: Any, targets: Tensor) -> Tensor:
        if self.function is None:
            raise ValueError(
                "a callable likelihood is not stored: pass it again, as "
                "load(path, model, likelihood=f)"
            )
        return self.function(output, targets)


Likelihood = Categorical | Bernoulli | Gaussian | Custom


def _class_dim(output: Tensor, targets: Tensor) -> int:
    if output.ndim < 3 or targets.shape == output.shape:
        return 1
    labels = _without_ones(targets.shape[1:])
    first, last = (labels == _without_ones(s) for s in (output.shape[2:], output.shape[1:-1]))
    if first and last and output.ndim == 3 and output.stride(1) != 1:
        raise ValueError(
            f"there is no telling which dimension of the output {tuple(output.shape)} holds the "
            "classes: return (N, positions, classes).transpose(1, 2), or pass a callable likelihood"
        )
    return output.ndim - 1 if last and not first else 1


def _always(outputs: Iterable[Tensor], low: float, high: float) -> bool:
    """Whether the outputs keep within bounds; an overflow counts for neither side."""
    return not any(((output < low) | (output > high)).any() for output in outputs)


def _categorical(
    output: Tensor, targets: Tensor, probe: Callable[[], Iterable[Tensor]]
) -> Categorical:
    class_dim = _class_dim(output, targets)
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
    return Categorical(tuple(output.shape[1:]), probabilities, class_dim)


def _bernoulli(output: Tensor, short_probe: Callable[[], Iterable[Tensor]]) -> Bernoulli:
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


def _check_is_summed(function: Loss, output: Any, targets: Tensor) -> None:
    """In a sum over examples, a row's gradient does not depend on the other rows."""
    leaves, layout = tree_flatten(output)
    rows = len(targets)

    def gradient(count: int) -> Tensor:
        given, watched = list(leaves), []
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,):
                given[place] = leaf[:count].detach().requires_grad_(leaf.is_floating_point())
                watched += [given[place]] * leaf.is_floating_point()
        loss = function(tree_unflatten(given, layout), targets[:count])
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "the likelihood must return one differentiable number: the negative log "
                "likelihood summed over the batch"
            )
        if not loss.isfinite():
            raise ValueError(f"the likelihood is {loss.item()} at the model's starting weights")
        parts = torch.autograd.grad(loss, watched, materialize_grads=True)
        return torch.cat([part[:2].flatten() for part in parts])

    whole, part = gradient(rows), gradient(min(rows, 2))
    if (whole - part).abs().max() > 1e-3 * part.abs().max():
        raise ValueError(
            "the likelihood is not a sum over examples. Either it takes a mean (use "
            'reduction="sum"), or targets (N,) broadcast against outputs (N, 1)'
        )


def choose_likelihood(
    given: str | Loss, output: Any, targets: Tensor, probe: Callable[[], Iterable[Tensor]]
) -> Likelihood:
    """Fit the likelihood to a sample of the output. ``probe`` gives more, at random weights."""
    if not isinstance(given, str):
        custom = Custom(given)
        first = next(t for t in tree_flatten(output)[0] if isinstance(t, Tensor))
        _check_is_summed(given, output, custom.targets(targets, first.dtype).to(first.device))
        return custom
    if not isinstance(output, Tensor):
        raise TypeError(
            f'likelihood="{given}" needs a model that returns one tensor, not a '
            f"{type(output).__name__}: wrap the model, or pass a callable likelihood"
        )
    if given == "categorical":
        return _categorical(output, targets, probe)
    if given == "bernoulli":
        return _bernoulli(output, probe)
    return Gaussian(tuple(output.shape[1:]))
