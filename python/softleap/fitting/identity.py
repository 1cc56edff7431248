"""What makes two calls of ``fit`` the same job, so that one may continue the other.

Nothing here gives back a training example, since a checkpoint stores it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from softleap._support import files
from softleap._support.seeding import seeded
from softleap.data.batch import Batch
from softleap.data.columns import Rows
from softleap.fitting.problem import Problem
from softleap.model import models
from softleap.model.intake import Data
from softleap.model.rescaling import Rescaling
from softleap.posterior.store import DrawStore

_ROWS = 128
_START_VALUES = 256
_BEYOND_CHANCE = 6.0  # standard errors
_BUFFER = "..buffer."


def data_digest(data: Data | None) -> str | None:
    """The same for the same examples in any form."""
    if data is None:
        return None
    source, intake = data.source, replace(data.intake, rescaling=Rescaling())
    parts: list[Rows] = source.parts(data.chunk_rows)
    if source.is_ragged:  # a loader may group them afresh
        parts = [slice(row, row + 1) for row in range(data.size)]
    hashes = [xxhash.xxh3_128() for _ in range(len(intake.call.dtypes) + 2)]
    for part, fields in zip(parts, source.read(parts), strict=True):
        batch = intake(fields, None if source.weights is None else source.weights[part])
        # Random inputs never repeat, so only their targets can be compared.
        inputs = () if source.random else batch.inputs
        for hashed, tensor in zip(hashes, (batch.target, batch.weight, *inputs), strict=False):
            hashed.update(b"" if tensor is None else files.bytes_of(tensor))
    return files.checksum([], f"{data.size}{[hashed.hexdigest() for hashed in hashes]}")


def model_digest(problem: Problem) -> str:
    model, noise = problem.model, problem.noise
    shapes = [
        (s.name, tuple(s.value.shape), s.cost, problem.user_priors.get(s.name))
        for s in model.sampled
    ]
    sigma = None if noise.is_inferred or noise.scale is None else noise.start * noise.scale
    description = (
        shapes,
        problem.likelihood.name,
        None if sigma is None else sigma.astype(np.float32),
    )
    gates = problem.rescaling.gates
    return files.checksum([], repr(description) + repr(gates.features if gates else ""))


def fixed_digest(problem: Problem) -> str:
    """Of the frozen parameters that the model reads. Buffers are part of the start."""
    used, frozen = problem.model.footprint.last_use, models.frozen(problem.model.module)
    is_visible = any(id(weight) in used for weight in problem.model.weights)
    return files.checksum(p.to_dense() for p in frozen if id(p) in used or not is_visible)


def _dense_buffers(problem: Problem) -> list[Tensor]:
    return [b for b in problem.model.module.buffers() if b.layout == torch.strided]


def _made_up(batch: Batch) -> Batch:
    inputs = (torch.randn_like(x) if x.is_floating_point() else 0 * x for x in batch.inputs)
    return batch._replace(inputs=tuple(inputs))


def behaviour(problem: Problem, networks: DrawStore) -> list[list[float]]:
    """The loss on some rows at one of these networks, and the sizes of its gradients, with dropout
    as in the fit. They tell apart models and losses that differ only in what they compute."""
    model, draw = problem.model, networks.draw(0, networks.capacity - 1)
    weights = problem.rescaling.to_internal({name: draw[name] for name in problem.user_priors})
    buffers = _dense_buffers(problem)
    with models.restoring([*model.weights, *buffers]), seeded(0, model.device, reads_data=True):
        models.assign(model.module, weights)
        batch = problem.sample.first(min(_ROWS, model.chunk_rows))
        with torch.enable_grad():
            terms = problem.terms(_made_up(batch) if problem.data.source.random else batch)
            grads = torch.autograd.grad(terms.sum(), model.weights, materialize_grads=True)
    return [terms.tolist(), [float(grad.to_dense().norm()) for grad in grads]]


def behave_alike(first: Sequence[list[float]], second: Sequence[list[float]]) -> bool:
    """Loose enough for another machine's arithmetic."""
    return all(
        len(a) == len(b) and np.allclose(a, b, share, share * np.abs(a).max(), equal_nan=True)
        for a, b, share in zip(first, second, (2e-4, 5e-3), strict=True)
    )


def _sketch(buffer: Tensor) -> Tensor:
    """Its first values, and then a sum that nearly any change of the others would move."""
    values = buffer.detach().cpu().flatten()
    values = (values.abs() if values.is_complex() else values).double().nan_to_num(0, 1e9, -1e9)
    rest = values[_START_VALUES:]
    mixed = rest @ torch.arange(1, len(rest) + 1, dtype=torch.float64).sin()
    return torch.cat([values[:_START_VALUES], mixed[None]])


@torch.no_grad()
def start_of(problem: Problem) -> dict[str, Tensor]:
    """A few of each tensor's starting values, and whether the model already fitted its data."""
    model = problem.model
    batch = problem.sample.first(min(_ROWS, model.chunk_rows))
    buffers = _dense_buffers(problem)
    with models.restoring(buffers) as saved:
        output = model(batch.inputs)
        constant = {id(b) for b, was in zip(buffers, saved, strict=True) if torch.equal(b, was)}
    own, others = (
        float(problem.likelihood.terms(output, batch._replace(target=y)).sum())
        for y in (batch.target, batch.target.roll(1, 0))
    )
    # One layer's posterior is the same from any start, and a random one may fit by luck.
    is_trained = len(model.sampled) > 2 and others - own > 0.8 * abs(others)
    values = {s.name: s.value.flatten()[:_START_VALUES].cpu().clone() for s in model.sampled}
    for prefix, layer in model.module.named_modules():
        for name, buffer in layer.named_buffers(prefix, recurse=False):
            if id(buffer) in constant and not hasattr(layer, "running_mean"):
                values[f"{_BUFFER}{name}"] = _sketch(buffer)
    return {**values, "..trained": torch.tensor(is_trained)}


def _are_two_random_draws(first: Tensor, second: Tensor) -> bool:
    """Draws from one initialiser are unrelated, and of one size."""
    count = len(first)
    if count < 4 or torch.equal(first, second):
        return True
    correlation = torch.corrcoef(torch.stack([first, second]).double())[0, 1].nan_to_num()
    ratio = (first.double().norm() / second.double().norm()).log().abs()
    related = correlation.clamp(-1, 1).atanh() * math.sqrt(count - 3) > _BEYOND_CHANCE
    return not related and not (count >= 16 and ratio * math.sqrt(count) > _BEYOND_CHANCE)


def _buffers_agree(first: Tensor, second: Tensor | None) -> bool:
    """A mask, a graph or a setting must be the same. A random one comes back from the file."""
    if second is None or first.shape != second.shape:
        return False
    if torch.allclose(first, second, rtol=1e-4, atol=1e-7):
        return True
    a, b = first[:-1], second[:-1]
    if all(abs(each.norm() - 1) < 1e-4 for each in (a, b)) and a.all() and b.all():
        return True  # directions, as spectral normalisation keeps
    is_varied = len(a) >= 16 and all(len(each.unique()) > 0.9 * len(each) for each in (a, b))
    return is_varied and not torch.equal(a, b) and _are_two_random_draws(a, b)


def starts_agree(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """A restarted script cannot repeat a random start, but trained weights are part of the job."""
    if not all(_buffers_agree(first[n], second.get(n)) for n in first if n.startswith(_BUFFER)):
        return False
    pairs = [(first[name], second[name]) for name in first if not name.startswith("..")]
    if first["..trained"] or second["..trained"]:
        return all(torch.allclose(a, b.to(a), rtol=1e-4, atol=1e-7) for a, b in pairs)
    return all(_are_two_random_draws(a, b.to(a)) for a, b in pairs)
