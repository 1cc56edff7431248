from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

GPU_THREADS: int

def run(
    rule: int,
    columns: Sequence[Sequence[Tensor | None]],
    settings: array[float] | NDArray[np.float64],
    chains: int,
    user_operands: int,
    seed: int,
    steps: int | Sequence[int | Tensor],
    keys: Sequence[int] | None,
    sums: Tensor | None,
    threads: int,
    /,
) -> list[int]: ...
def check(
    rule: int,
    columns: Sequence[Sequence[Tensor | None]],
    settings: array[float] | NDArray[np.float64],
    chains: int,
    user_operands: int,
    seed: int,
    steps: int | Sequence[int | Tensor],
    keys: Sequence[int] | None,
    /,
) -> list[int]: ...

class GpuPlan:
    def __init__(
        self,
        rule: int,
        columns: Sequence[Sequence[Tensor | None]],
        settings: array[float] | NDArray[np.float64],
        chains: int,
        user_operands: int,
        seed: int,
        steps: int | Sequence[int | Tensor],
        keys: Sequence[int] | None,
        /,
    ) -> None: ...
    def declined(self) -> list[int]: ...
    # Each one's variant, tiles, entries, and the address of its list of kernel arguments.
    def launches(self) -> list[tuple[str, int, int, int]]: ...
    def most_tiles(self) -> int: ...
    def commit(self, sums: Tensor | None, scratch: Tensor | None, /) -> None: ...

def signatures() -> list[tuple[str, int, int, int, int, int]]: ...
def available_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def selected_isa() -> str: ...
def openmp_version() -> int: ...
