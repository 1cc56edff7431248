"""Make a regression independent of the units of its targets.

The samplers see standardised targets. Most models are linear in their last parameters, the
*head*, so multiplying those and shifting the bias turns each draw back into a plain set of
weights that predicts in the user's units. The head is found by running the model, which works
whatever it is made of: several output layers, a skip connection, a bare ``x @ self.beta``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from softleap._support.torch_private import foreach_add_, foreach_copy_
from softleap.model.models import restoring
from softleap.model.sampled import Sampled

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
        """In float64 on the CPU."""
        return (targets.cpu().double() - self.offset) / self.scale

    def to_user(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The head, in float64 on the CPU. It may have a leading draw dimension."""
        return {n: weights[n].cpu() * scale + shift for n, (scale, shift) in self.head.items()}

    def to_internal(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: (weights[n].cpu() - shift) / scale for n, (scale, shift) in self.head.items()}

    def convert_prior(self, sampled: Sampled) -> Sampled:
        """A scale that the user fixed is in the user's units."""
        if sampled.name not in self.head or not sampled.has_fixed_scale:
            return sampled
        plain = sampled.prior.to_plain()
        changes = {"scale": plain["scale"] / float(self.scale[0])}
        return replace(sampled, prior=replace(sampled.prior, **changes))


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
    values: list[Tensor] = [s.value for s in head]
    point = _random(head)
    plain, numbered = ([torch.zeros_like(value) for value in values] for _ in range(2))
    for sign in (1, -1):  # a final ReLU passes each column at one of the two
        with restoring(values):
            foreach_copy_(values, [sign * p for p in point])
            with torch.enable_grad():
                output = forward()
            weights = torch.randn_like(output)
            numbers = torch.arange(output.shape[1], device=output.device)
            # An element that feeds only column k has the second gradient k times the first.
            for totals, w in ((plain, weights), (numbered, weights * numbers)):
                grads = torch.autograd.grad(output, values, w, True, materialize_grads=True)
                foreach_add_(totals, grads)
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
        if not sampled.may_shift:
            continue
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
    head = _find_head(forward, last_first)
    if not head:
        return Units.identity(len(mean))
    biases = _find_biases(forward, head)
    columns = _find_columns(forward, head) if len(mean) > 1 else None

    offset = mean if biases else torch.zeros_like(mean)
    if columns is None and len(mean) > 1:
        offset = offset.mean().expand_as(mean)
    spread = variance + (mean - offset).square()
    if columns is None or any(s.has_fixed_scale for s in head):  # a fixed prior has one scale
        spread = spread.mean().expand_as(mean)
    scale = torch.where(spread > 0, spread.sqrt(), 1.0)
    columns = columns or [torch.zeros([1] * s.value.ndim, dtype=torch.long) for s in head]
    maps = {
        s.name: (scale[column], offset[column] * (s.name in biases))
        for s, column in zip(head, columns, strict=True)
    }
    return Units(scale, offset, maps)
