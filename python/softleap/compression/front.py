"""``compress``."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from softleap.compression.compressed import Compressed
from softleap.compression.examples import Example, agree
from softleap.compression.frozen import frozen_copy
from softleap.compression.fusing import Fused, Replayed, fuse, fused_in
from softleap.compression.sparse_layers import NonZeros, can_be_sparse, make_sparse, may_pay

Choice = Callable[[str, Tensor], bool]  # from a layer's name and weight, whether it is to be sparse


def compress(module: nn.Module, example: Any) -> Compressed:
    """A copy of ``module`` for inference, which skips its zero weights and stores none of them.

    Args:
        module: any float32 module on the CPU, whoever pruned it. It is left as it is. The copy
            computes what the module does in evaluation mode.
        example: an input: a tensor, a tuple of arguments, or a dict of keyword arguments. The
            copy is checked against the module on it, and later takes inputs of any size.

    Example:
        >>> model = nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 10))
        >>> _ = torch.nn.utils.prune.l1_unstructured(model[0], "weight", 0.9)
        >>> fast = compress(model, torch.randn(1, 784))
        >>> fast(torch.randn(64, 784)).shape
        torch.Size([64, 10])
    """
    if isinstance(module, Compressed):
        raise TypeError("this module is already compressed")
    given = Example.of(example)
    sparse = sparse_copy(module, given, _has_enough_zeros)
    if sparse is None:
        warnings.warn(
            "the module computes something else once its layers are sparse, so all of it stays in "
            "PyTorch. Does its forward test the exact type of a layer, or assign a weight?",
            stacklevel=2,
        )
    return Compressed(frozen_copy(module) if sparse is None else sparse, given.outline())


def _has_enough_zeros(name: str, weight: Tensor) -> bool:
    return may_pay(tuple(weight.shape), int(weight.count_nonzero()))


@torch.inference_mode(False)
def sparse_copy(module: nn.Module, example: Example, choose: Choice) -> nn.Module | None:
    """Fused if that agrees with the module, else layer by layer. None if not even that does."""
    plain = frozen_copy(module)
    try:
        calls, expected = example.tensor_calls(plain)
    except Exception as error:
        error.add_note("The module failed on the example, before anything was compressed.")
        raise
    if not expected or not agree(example.outputs(plain), expected, tolerance=0):
        # It is random or has a memory, so no run can vouch for a graph of it.
        return _converted(module, choose, {})
    for inputs in (calls, {}):
        sparse = _converted(module, choose, inputs)
        with suppress(Exception):  # from the user's forward, which ran before the change
            if agree(example.outputs(sparse), expected) and _is_faithful(sparse, plain, example):
                return sparse
    return None


def _is_faithful(sparse: nn.Module, plain: nn.Module, example: Example) -> bool:
    """A trace takes the wrong branch of ``isinstance(x, Tensor)``, which the example's outputs
    need not show. Its operations do. This changes ``plain``."""
    forwards = fused_in(sparse)
    if not any(fused.runs for fused in forwards.values()):
        return True
    expected = example.operations(plain)
    for name, fused in forwards.items():
        part = plain.get_submodule(name)
        vars(part)["forward"] = (Replayed if fused.runs else Fused)(part, fused.inputs)
    example.outputs(plain)  # traces them, which is not to be counted
    return example.operations(plain) == expected


def _converted(module: nn.Module, choose: Choice, inputs: Mapping[str, int]) -> nn.Module:
    copy = frozen_copy(module)
    parts: dict[str, Any] = dict(copy.named_modules())
    for name, part in parts.items():
        if can_be_sparse(part) and choose(name, part.weight):
            make_sparse(part, NonZeros.of(part.weight))
    fuse(copy, {parts[name]: count for name, count in inputs.items() if name in parts})
    return copy
