from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# rule, columns, settings, chains, user_operands, seed, steps, keys
Table: TypeAlias = tuple[
    int,
    Sequence[Sequence[Tensor | None]],
    array[float] | NDArray[np.float64],
    int,
    int,
    int,
    int | Sequence[int | Tensor],
    Sequence[int] | None,
]

GPU_THREADS: int

def run(*table_sums_and_threads: *tuple[*Table, Tensor | None, int]) -> list[int]: ...
def run_flat(
    rule: int,
    buffers: tuple[object, ...],
    settings: Sequence[float],
    seed: int,
    step: int,
    key: int,
    threads: int,
    /,
) -> list[float] | None: ...
def check(*table: *Table) -> list[int]: ...

class GpuPlan:
    def __init__(self, *table: *Table) -> None: ...
    def declined(self) -> list[int]: ...
    # Each one's variant, tiles, entries, and the address of its list of kernel arguments.
    def launches(self) -> list[tuple[str, int, int, int]]: ...
    def most_tiles(self) -> int: ...
    def commit(self, sums: Tensor | None, scratch: Tensor | None, /) -> None: ...

class SparseSchedule:
    gain: float
    group: int
    output: tuple[int, int, int]
    def run(self, input: Tensor, output: Tensor, threads: int, /) -> bool: ...

class SparseNetwork:
    def __init__(self, layers: Sequence[object], /) -> None: ...
    def schedule(
        self, examples: int, channels: int, height: int, width: int, threads: int, group: int, /
    ) -> SparseSchedule | None: ...

def signatures() -> list[tuple[str, int, str, int, int, int]]: ...
def available_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def selected_isa() -> str: ...
def openmp_version() -> int: ...
