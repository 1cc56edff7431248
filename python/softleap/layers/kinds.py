"""The layers. Tensors go by their names in the module, so a description outlives their values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

Function: TypeAlias = Literal[
    "relu",
    "clamp",  # settings: low, high
    "leaky_relu",  # slope
    "elu",  # alpha
    "gelu",
    "gelu_tanh",
    "silu",
    "tanh",
    "sigmoid",
    "hardswish",
    "softplus",  # beta, threshold
]


@dataclass(frozen=True)
class Linear:
    weight: str
    bias: str | None


@dataclass(frozen=True)
class Window:
    """What slides over an image. Each field has an entry for each spatial dimension."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]


@dataclass(frozen=True)
class Convolution:
    weight: str
    bias: str | None
    window: Window
    groups: int


@dataclass(frozen=True)
class Pool:
    largest: bool  # or else the mean, which counts padding as zeros
    dimensions: int
    window: Window | None  # None for the whole image


@dataclass(frozen=True)
class BatchNorm:
    """In evaluation mode, with running statistics."""

    module: str
    ranks: tuple[int, ...]  # of the inputs that it takes


@dataclass(frozen=True)
class Activation:
    function: Function
    settings: tuple[float, ...] = ()


@dataclass(frozen=True)
class Gate:
    """The input times a parameter, which broadcasts."""

    weight: str


@dataclass(frozen=True)
class SharedGate:
    """The input times ``weight[groups]``, so that several columns may have one gate."""

    weight: str
    groups: str


@dataclass(frozen=True)
class Flatten:
    """To ``(rows, features)``. If ``features`` is given, it is the rows that are inferred."""

    features: int | None = None


@dataclass(frozen=True)
class Squeeze:
    """Drops one dimension of size 1, or all of them."""

    dim: int | None


@dataclass(frozen=True)
class Identity:
    """Dropout in evaluation mode, for one."""


@dataclass(frozen=True)
class Add:
    """The sum of two results."""


Layer: TypeAlias = (
    Linear
    | Convolution
    | Pool
    | BatchNorm
    | Activation
    | Gate
    | SharedGate
    | Flatten
    | Squeeze
    | Identity
    | Add
)
