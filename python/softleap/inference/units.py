"""Make a regression independent of the units of its targets.

The samplers see standardised targets. Most models are linear in their last parameters, the
*head*, so multiplying those and shifting the bias turns each draw back into a plain set of
weights that predicts in the user's units. The head is found by running the model, which works
whatever it is made of: several output layers, a skip connection, a bare ``x @ self.beta``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from softleap.inference.models import restoring
from softleap.inference.sampled import Sampled
from softleap.priors import SpikeSlab

Forward = Callable[[], Tensor]  # the model's output on some fixed rows, as (values, columns)

_SEARCH_DEPTH = 48


@dataclass(frozen=True)
class Units:
    """``user = scale * internal + offset`` for each target column, and likewise for the head."""

    scale: Tensor
    offset: Tensor
    head: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def identity(cls, columns: int) -> Units:
        ones = torch.ones(columns, dtype=torch.float64)
        return cls(ones, torch.zeros_like(ones))

    def standardise(self, targets: Tensor) -> Tensor:
        return (targets - self.offset.to(targets.device)) / self.scale.to(targets.device)

    def to_user(self, name: str, value: Tensor) -> Tensor:
        if name not in self.head:
            return value
        scale, shift = self.head[name]
        return (value.cpu() * scale + shift).to(value.dtype)

    def to_internal(self, name: str, value: Tensor) -> Tensor:
        scale, shift = self.head[name]
        return ((value.cpu() - shift) / scale).to(value)

    def convert_prior(self, sampled: Sampled) -> Sampled:
        """A scale that the user fixed is in the user's units."""
        if sampled.name not in self.head or not _has_fixed_scale(sampled):
            return sampled
        plain = sampled.prior.to_plain()
        changes = {"scale": plain["scale"] / float(self.scale[0])}
        return replace(sampled, prior=replace(sampled.prior, **changes))


def _has_fixed_scale(sampled: Sampled) -> bool:
    return getattr(sampled.prior, "scale", None) is not None


def _output_at(forward: Forward, head: Sequence[Sampled], values: Sequence[Tensor]) -> Tensor:
    with restoring([s.value for s in head]):
        for sampled, value in zip(head, values, strict=True):
            sampled.value.copy_(value)
        return forward().clone()


def _random(head: Sequence[Sampled]) -> list[Tensor]:
    return [3 * torch.randn_like(s.value) for s in head]


def _negligible(error: Tensor, size: Tensor) -> bool:
    return bool(error.abs().max() < 1e-4 * size.abs().max())


def _is_affine(forward: Forward, head: Sequence[Sampled]) -> bool:
    step = _random(head)
    up, middle, down, far = (
        _output_at(forward, head, [length * s for s in step]) for length in (1, 0, -1, 3)
    )
    bends = torch.stack([up + down - 2 * middle, far - 3 * up + 2 * middle])
    return _negligible(bends, torch.stack([up, down]))


def _is_homogeneous(forward: Forward, head: Sequence[Sampled]) -> bool:
    step = _random(head)
    once, tenfold = (
        torch.stack(
            [_output_at(forward, head, [sign * length * s for s in step]) for sign in (1, -1)]
        )
        for length in (0.1, 1)
    )
    zero = _output_at(forward, head, [0 * s for s in step])
    return not zero.any() and _negligible(tenfold - 10 * once, tenfold)


def _find_head(forward: Forward, last_first: Sequence[Sampled]) -> list[Sampled]:
    """Parameters that, multiplied together by any positive number, multiply the output by it."""
    head: list[Sampled] = []
    for candidate in last_first[:_SEARCH_DEPTH]:
        if _is_affine(forward, [*head, candidate]):
            head.append(candidate)
            if _is_homogeneous(forward, head):
                return head
    # A final ReLU is not affine, but it passes a scale.
    endings = (list(last_first[:count]) for count in (2, 1))
    return next((ending for ending in endings if _is_homogeneous(forward, ending)), [])


def _find_columns(forward: Forward, head: Sequence[Sampled]) -> list[Tensor] | None:
    """For each head tensor, the output column that its elements feed, ready to broadcast."""
    values = [s.value for s in head]
    with torch.enable_grad():
        output = forward()
        weights = torch.randn_like(output)
        numbers = torch.arange(output.shape[1], device=output.device)
        # An element that feeds only column k has the second gradient k times the first.
        plain, numbered = (
            torch.autograd.grad(output, values, w, retain_graph=True, materialize_grads=True)
            for w in (weights, weights * numbers)
        )
    found = []
    for first, second in zip(plain, numbered, strict=True):
        for kept in range(max(first.ndim, 1)):
            shape = [size if dim == kept else 1 for dim, size in enumerate(first.shape)]
            ratio = (first * second).sum_to_size(shape) / first.square().sum_to_size(shape)
            column = ratio.round()
            if _negligible(second - column * first, first * len(numbers)):
                found.append(column.long().cpu())
                break
        else:
            return None
    return found


def _find_biases(forward: Forward, head: Sequence[Sampled]) -> set[str]:
    """Head tensors that between them add a constant to every column, once."""
    zeros = [torch.zeros_like(s.value) for s in head]
    biases, covered = set(), _output_at(forward, head, zeros)
    for place, sampled in enumerate(head):
        if isinstance(sampled.prior, SpikeSlab) or _has_fixed_scale(sampled):
            continue  # the user's prior is centred on zero, and a shift would move it
        lowered = [zero - int(other == place) for other, zero in enumerate(zeros)]
        added = -_output_at(forward, head, lowered)
        whole = added[:1].round().clamp(0, 1)
        if (added - whole).abs().max() < 1e-5 and whole.any() and (covered + whole).max() == 1:
            biases.add(sampled.name)
            covered = covered + whole
    return biases if covered.all() else set()


def find_units(
    forward: Forward, last_first: Sequence[Sampled], mean: Tensor, variance: Tensor
) -> Units:
    """Units for targets with these moments; the identity if the model cannot absorb any."""
    with restoring([s.value for s in last_first]):
        for sampled in last_first:  # layers that start at zero would hide what feeds them
            sampled.value.add_(torch.randn_like(sampled.value), alpha=0.3 * sampled.hyper_scale)
        head = _find_head(forward, last_first)
        if not head:
            return Units.identity(len(mean))
        biases = _find_biases(forward, head)
        columns = _find_columns(forward, head) if len(mean) > 1 else None

    offset = mean if biases else torch.zeros_like(mean)
    if columns is None and len(mean) > 1:
        offset = offset.mean().expand_as(mean)
    spread = variance + (mean - offset).square()
    if columns is None or any(map(_has_fixed_scale, head)):  # a fixed prior has one scale
        spread = spread.mean().expand_as(mean)
    scale = torch.where(spread > 0, spread.sqrt(), 1.0)
    columns = columns or [torch.zeros([1] * s.value.ndim, dtype=torch.long) for s in head]
    maps = {
        s.name: (scale[column], offset[column] * (s.name in biases))
        for s, column in zip(head, columns, strict=True)
    }
    return Units(scale, offset, maps)


def set_start(forward: Forward, targets: Tensor, sampled: Sequence[Sampled], units: Units) -> None:
    """Keep a trained model's predictions. Fresh weights have no units, so they stay as they are."""
    with torch.no_grad():
        output = forward().double()
        error = (units.standardise(output) - targets).square().mean()
        trained = (
            error < 0.95 * targets.square().mean() and error < (output - targets).square().mean()
        )
        size = float(output.square().mean().sqrt())
        for s in sampled:
            if s.name in units.head:
                s.value.copy_(
                    units.to_internal(s.name, s.value) if trained else s.value / max(size, 1.0)
                )
