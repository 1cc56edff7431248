"""The file of a compressed module.

Tensors have the names of the plain module's state. Each is ``dense/NAME``, or ``values/NAME`` with
``gaps/NAME``, whichever is smaller. The file has no code: the module given to ``load`` has that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import files, memory
from softleap.compression import gaps
from softleap.compression.examples import Example, agree
from softleap.compression.frozen import frozen_copy
from softleap.compression.fusing import fused_in, set_forward
from softleap.compression.sparse_layers import NonZeros, SparseLayer, can_be_sparse, make_sparse

KIND, VERSION = "compressed", 1
_PROBE_VALUES = 64
Outline = list[list[Any]] | None


def packed(name: str, tensor: NonZeros, shape: tuple[int, ...]) -> dict[str, Tensor]:
    between = torch.from_numpy(gaps.encode(tensor.positions.cpu().numpy()))
    if between.nbytes + tensor.values.nbytes >= math.prod(shape) * tensor.values.itemsize:
        return {f"dense/{name}": tensor.expand(shape)}
    return {f"gaps/{name}": between, f"values/{name}": tensor.values}


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _sparse_layers(module: nn.Module) -> dict[str, SparseLayer]:
    return {name: part for name, part in module.named_modules() if isinstance(part, SparseLayer)}


def _other_state(module: nn.Module) -> dict[str, Tensor]:
    """All but the sparse weights. A tensor with several names goes by the first."""
    layers = _sparse_layers(module).values()
    seen = {id(tensor) for layer in layers for tensor in (layer.positions, layer.values)}
    state = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise TypeError(f"cannot store {name}, which is not a plain tensor: use pickle")
        if id(tensor) not in seen:
            seen.add(id(tensor))
            state[name] = tensor
    return state


def _probe(module: nn.Module, outline: Outline) -> list[Tensor]:
    """Some outputs on made-up inputs, by which to know the architecture again."""
    if outline is None:
        return []
    memory.require(sum(16 * math.prod(shape) for _, shape, _ in outline), "the example", "")
    outputs = Example.like(outline).outputs(module)
    return [t.flatten()[:: 1 + t.numel() // _PROBE_VALUES].clone() for t in outputs]


def _steady_probe(module: nn.Module, outline: Outline) -> list[Tensor]:
    """Nothing if the module refuses made-up inputs, or answers them differently each time."""
    copy = frozen_copy(module)
    try:
        first = _probe(copy, outline)
        return first if agree(_probe(copy, outline), first, tolerance=0) else []
    except Exception:  # in the user's forward
        return []


def save(path: files.FilePath, module: nn.Module, outline: Outline) -> None:
    tensors: dict[str, Tensor] = {}
    shapes = {}
    for name, layer in _sparse_layers(module).items():
        shapes[_join(name, "weight")] = layer.weight_shape
        weight = NonZeros(layer.positions.cpu(), layer.values.cpu().float().clone())
        tensors |= packed(_join(name, "weight"), weight, layer.weight_shape)
    for name, tensor in _other_state(module).items():
        shapes[name] = tuple(tensor.shape)
        if tensor.dtype == torch.float32 and tensor.ndim > 1:
            tensors |= packed(name, NonZeros.of(tensor.cpu()), shapes[name])
        else:
            tensors[f"dense/{name}"] = tensor.detach().clone()
    probe = _steady_probe(module, outline)
    header = {
        "shapes": shapes,
        "sparse": list(_sparse_layers(module)),
        "fused": {name: fused.inputs for name, fused in fused_in(module).items()},
        "outline": outline,
    }
    tensors |= {f"probe/{index}": values for index, values in enumerate(probe)}
    files.write(path, KIND, VERSION, tensors, header)


class _MismatchError(Exception):
    pass


@torch.inference_mode(False)
def load(path: files.FilePath, model: nn.Module) -> tuple[nn.Module, Outline]:
    tensors, header = files.read(path, KIND, VERSION)
    module = frozen_copy(model)
    try:
        with files.parsing(path):
            _fill(module, tensors, header)
            outline, stored = header["outline"], files.section(tensors, "probe")
            probe = [stored[str(index)] for index in range(len(stored))]
        if probe:
            _check_function(module, outline, probe)
    except _MismatchError as error:
        raise ValueError(f"{path} was saved from another architecture: {error}") from error
    return module, outline


def _check_function(module: nn.Module, outline: Outline, probe: list[Tensor]) -> None:
    try:
        outputs = _probe(module, outline)
    except Exception as error:
        raise _MismatchError(f"this model does not take its inputs ({error})") from error
    if not agree(outputs, probe):
        raise _MismatchError("with the same weights, this model computes something else")


def _fill(module: nn.Module, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    parts: dict[str, Any] = dict(module.named_modules())
    shapes = {name: tuple(shape) for name, shape in header["shapes"].items()}

    def take(name: str, shape: torch.Size) -> NonZeros | Tensor:
        if (stored := shapes.pop(name, None)) != shape:
            raise _MismatchError(f"{name} is {tuple(shape)} here, and {stored or 'absent'} there")
        if (dense := tensors.get(f"dense/{name}")) is not None:
            return dense.view(shape)
        values = tensors[f"values/{name}"]
        if values.dtype != torch.float32 or values.ndim != 1:
            raise ValueError(f"the values of {name} are not a row of float32")
        positions = gaps.decode(tensors[f"gaps/{name}"].numpy(), len(values), shape.numel())
        return NonZeros(torch.from_numpy(positions), values)

    for name in header["sparse"]:
        if name not in parts or not can_be_sparse(parts[name]):
            raise _MismatchError(f"{name or 'the model'} is no linear or convolutional layer here")
        weight = take(_join(name, "weight"), parts[name].weight.shape)
        make_sparse(
            parts[name], NonZeros.of(weight.float()) if isinstance(weight, Tensor) else weight
        )
    for name, tensor in _other_state(module).items():
        value = take(name, tensor.shape)
        tensor.copy_(value if isinstance(value, Tensor) else value.expand(tuple(tensor.shape)))
    if shapes:
        raise _MismatchError(f"this model has no {', '.join(shapes)}")
    for name, inputs in header["fused"].items():
        if name not in parts or "forward" in vars(parts[name]):
            raise _MismatchError(f"this model has no plain module {name}")
        set_forward(parts[name], int(inputs))
