"""Which of a model's tensors are trained already: as the user says, or as the data shows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from softleap.data.batch import Batch
from softleap.model import models
from softleap.model.likelihoods.base import Likelihood
from softleap.model.network import Model

Pretrained = bool | str | Sequence[str] | None

_ROWS, _MOST_VALUES = 256, 512  # examples that are run, and rows of features that are kept
_TWINS, _TWINS_COST = (2, 30), 2e9  # narrow layers differ more by luck, and cost less to try
_CLEAR_GAIN = 0.05  # of the targets' variance
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def named(model: Model, given: bool | str | Sequence[str]) -> frozenset[str]:
    """Each name is a parameter's, a module's or a glob."""
    sampled = frozenset(s.name for s in model.sampled)
    if isinstance(given, bool):
        return sampled if given else frozenset()
    aliases, found = models.first_names(model.module), set[str]()
    for key in [given] if isinstance(given, str) else given:
        names = {n for a, n in aliases.items() if fnmatchcase(a, key) or a.startswith(key + ".")}
        if not names:
            raise ValueError(f"pretrained={key!r} matches no parameter of {list(aliases)}")
        found |= names
    return sampled & found


@torch.no_grad()
def redraw(weights: Iterable[Tensor], generator: torch.Generator) -> None:
    """Gives each row and column of each matrix a random sign. That is another draw from the usual
    initialisers, whichever it was, and undoes training. A matrix of mostly one sign has it for a
    reason, and is left."""
    for weight in weights:
        if weight.ndim > 1 and 2 * abs(weight.sign().sum()) <= weight.count_nonzero() + 4:
            for shape in ((len(weight), *[1] * (weight.ndim - 1)), weight.shape[1:]):
                signs = torch.randint(2, shape, generator=generator, device="cpu")
                weight.mul_((2 * signs - 1).to(weight))


def last_layer(model: Model) -> nn.Module | None:
    """The module whose own parameters are read last."""
    used = model.footprint.last_use
    places = {
        layer: max((used.get(id(p), 0) for p in layer.parameters(recurse=False)), default=0)
        for layer in model.module.modules()
    }
    last = max(places, key=places.__getitem__)
    return last if places[last] else None


def _fits_already(model: Model, likelihood: Likelihood, batch: Batch) -> bool:
    """A trained model fits its examples' own targets far better than each other's."""
    output = model(batch.inputs)
    own, others = (
        float(likelihood.terms(output, batch._replace(target=y)).detach().sum())
        for y in (batch.target, batch.target.roll(1, 0))
    )
    return others - own > abs(others) / 2


def _seen_by(
    head: nn.Module, model: Model, likelihood: Likelihood, batches: list[Batch]
) -> tuple[Tensor, Tensor] | None:
    """The head's inputs, and the loss's gradient at an output of zero, which stands for the
    targets under any likelihood. There is a row for each example, token or pixel."""
    calls: list[tuple[Tensor, Tensor]] = []

    def replace_output(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # the body's graph is not needed
        calls.append((inputs[0].detach(), torch.zeros_like(output, requires_grad=True)))
        return calls[-1][1].clone()

    features, targets = [], []
    with head.register_forward_hook(replace_output):
        for batch in batches:
            with torch.no_grad():
                loss = likelihood.terms(model(batch.inputs), batch._replace(weight=None)).sum()
            if not calls or not loss.requires_grad:
                return None
            (x, zeros), calls = calls[-1], []
            (y,) = torch.autograd.grad(loss, zeros, materialize_grads=True)
            x, y = (t.movedim(1, -1) if isinstance(head, _CONVOLUTIONS) else t for t in (x, y))
            if x.shape[:-1] != y.shape[:-1]:
                return None
            x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
            rows = y.any(1).nonzero()[:, 0]
            rows = rows[:: math.ceil(max(len(rows), 1) * len(batches) / _MOST_VALUES)]
            features.append(x[rows].cpu().double())
            targets.append(y[rows].cpu().double())
    return torch.cat(features), torch.cat(targets)


def _errors(features: Tensor, targets: Tensor) -> Tensor:
    """Each row's squared error when ridge regression leaves it out, over the targets' variance."""
    x, y = features - features.mean(0), targets - targets.mean(0)
    y = y / y.square().sum(1).mean().sqrt()
    bases, sizes, _ = torch.linalg.svd(
        (x / x.square().sum(1).mean().sqrt()).nan_to_num(0, 0, 0), False
    )

    def with_ridge(ridge: float) -> Tensor:
        shrunk = bases * (sizes**2 / (sizes**2 + ridge))
        left = 1 - (shrunk * bases).sum(1) - 1 / len(y)
        errors: Tensor = (y - shrunk @ (bases.T @ y)).square().sum(1) / left**2
        return errors

    return min(map(with_ridge, _RIDGES), key=lambda errors: float(errors.mean()))


def _useful_body(model: Model, likelihood: Likelihood, batches: list[Batch]) -> frozenset[str]:
    """All but the last layer, if the features that it reads predict the targets better than
    those of every twin with redrawn weights, and clearly better on average."""
    head = last_layer(model)
    if not isinstance(head, (nn.Linear, *_CONVOLUTIONS)):
        return frozenset()
    body = [s for s in model.sampled if all(s.value is not p for p in head.parameters())]
    seen = _seen_by(head, model, likelihood, batches) if body else None
    if seen is None or len(seen[0]) < 8:
        return frozenset()
    own, generator = _errors(*seen), torch.Generator().manual_seed(0)
    fewest, most = _TWINS
    gains = []
    with models.restoring([s.value for s in body]):
        for _ in range(min(max(int(_TWINS_COST / (model.row_cost * _ROWS)), fewest), most)):
            redraw((s.value for s in body), generator)
            twin = _seen_by(head, model, likelihood, batches)
            gains.append(_errors(*twin) - own if twin and len(twin[0]) == len(own) else 0 * own)
            if not gains[-1].mean() > 0:
                return frozenset()
    gain = torch.stack(gains).mean(0)
    is_clear = gain.mean() > max(_CLEAR_GAIN, 2 * float(gain.std()) / math.sqrt(len(own)))
    return frozenset(s.name for s in body if is_clear)


def measured(model: Model, likelihood: Likelihood, sample: Iterable[Batch]) -> frozenset[str]:
    """``sample`` is a random one of the data, in the user's units. One layer has nothing to
    forget, and may fit by luck."""
    if model.is_one_layer:
        return frozenset()
    batches, rows = [], _ROWS
    for batch in sample:
        batches.append(batch if len(batch.target) <= rows + 1 else batch.take(slice(rows + 1)))
        if (rows := rows - len(batch.target)) <= 0:
            break
    buffers = [b for b in model.module.buffers() if b.layout == torch.strided]
    with models.restoring(buffers), torch.enable_grad():
        if len(batches[0].target) > 8 and _fits_already(model, likelihood, batches[0]):
            return named(model, True)
        try:
            return _useful_body(model, likelihood, batches)
        except Exception:  # the model or the loss cannot take a head of zeros
            return frozenset()
