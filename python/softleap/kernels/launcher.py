"""The one door to native code: runs a rule over a table of tensors on the right back end."""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from softleap import _native
from softleap.kernels.reference.driver import run_segment
from softleap.kernels.rows import Row, admit, as_real, staged
from softleap.kernels.rules import Rule

Columns: TypeAlias = Sequence[Sequence[Tensor | None]]
Settings: TypeAlias = "array[float] | NDArray[np.float64]"

BACKENDS = ("auto", "native", "reference")
_ALL = 99  # more operands than any rule has

if _isa := os.environ.get("SOFTLEAP_ISA"):
    _native.select_isa(_isa.lower())


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    return backend


def backend_for(device: torch.device, backend: str = "auto") -> str:
    """``"native"`` or ``"reference"``: what runs on ``device`` when ``backend`` is asked for."""
    if device.type == "cpu" and backend != "reference":
        return "native"
    if backend == "native":
        raise RuntimeError(f"there are no native kernels for {device}; use backend='auto'")
    return "reference"


def launch(
    rule: Rule,
    columns: Columns,
    settings: Settings,
    *,
    chains: int = 1,
    user_operands: int = _ALL,
    seed: int = 0,
    step: int | Sequence[int | Tensor] = 0,
    keys: Sequence[int] | None = None,
    sums: Tensor | None = None,
    backend: str = "auto",
    describe: Callable[[int], str] | None = None,
) -> bool:
    """Applies ``rule`` in place, or raises before anything is written.

    Args:
        columns: a list per operand, with a tensor (or None, if optional) per row. Rows that
            share memory run one after another.
        settings: float64 values in the order of ``rule.settings``: one set for all, or one for
            each row and chain.
        chains: above 1, the length of every tensor's first dimension.
        user_operands: the operands after this many are tensors that the caller allocated
            whole, which need fewer checks.
        seed, step, keys: with the rule, chain and element, they select the noise. ``keys`` names
            each row's parameter (by default, its place). ``step`` may be a list with an entry per
            row, where a 0-dim tensor is a counter: it is advanced, and its new value used.
        sums: float64 ``(rows, chains, len(rule.sums))`` on the tensors' device; overwritten.
        describe: names a row in an error.

    Returns:
        Whether the kernel took the table as it was, with no work in Python.
    """
    suspects: Sequence[int] = range(len(columns[0]))
    if backend != "reference":
        threads = torch.get_num_threads()
        suspects = _native.run(
            rule.index, columns, settings, chains, user_operands, seed, step, keys, sums, threads
        )
    if suspects:
        rows = len(columns[0])
        given = np.asarray(settings)
        shape = (rows, chains, len(rule.settings))
        _Launch(
            rule,
            np.broadcast_to(given.ravel(), shape)
            if given.size == shape[2]
            else given.reshape(shape),
            chains,
            seed,
            [step] * rows if isinstance(step, int) else list(step),
            range(rows) if keys is None else keys,
            None if sums is None else sums.view(rows, chains, len(rule.sums)),
        ).run(columns, set(suspects), check_backend(backend), describe or "tensor {}".format)
    if rule.written:
        # A graph recorded before a raw write must refuse to go backward.
        increment_version(columns[0])  # type: ignore[arg-type]
    return not suspects


@dataclass
class _Launch:
    """A launch that needs Python: unusual tensors, other devices or the reference back end."""

    rule: Rule
    settings: NDArray[np.float64]
    chains: int
    seed: int
    steps: list[int | Tensor]
    keys: Sequence[int]
    sums: Tensor | None

    def run(
        self, columns: Columns, suspects: set[int], backend: str, describe: Callable[[int], str]
    ) -> None:
        cpu = torch.device("cpu")
        rows = [
            admit(self.rule, given, self.chains, describe(i)) if i in suspects else Row(given, cpu)
            for i, given in enumerate(zip(*columns, strict=True))
        ]
        is_native = {d: backend_for(d, backend) == "native" for d in {row.device for row in rows}}
        self._advance_counters(sorted(suspects - {-1}), describe)

        together: dict[torch.device, dict[int, Sequence[Tensor | None]]] = defaultdict(dict)
        for i, row in enumerate(rows):
            if is_native[row.device] and not row.to_stage:
                together[row.device][i] = as_real(row.tensors) if i in suspects else row.tensors
                continue
            with staged(self.rule, row, self.chains) as tensors:
                if is_native[row.device]:
                    self._run_native({i: tensors})
                else:
                    self._run_reference(i, tensors)
        for batch in together.values():
            self._run_native(batch)

    def _advance_counters(self, rows: list[int], describe: Callable[[int], str]) -> None:
        for i in rows:
            if not 0 <= float(self.steps[i]) < 2**53:
                raise ValueError(f"the step count of {describe(i)} is {float(self.steps[i])}")
        for i in rows:
            counter = self.steps[i]
            if isinstance(counter, Tensor):
                self.steps[i] = step = int(counter) + 1
                counter.fill_(step)

    def _run_native(self, batch: dict[int, Sequence[Tensor | None]]) -> None:
        chosen = list(batch)
        sums = None if self.sums is None else self.sums[chosen]
        declined = _native.run(
            self.rule.index,
            [list(column) for column in zip(*batch.values(), strict=True)],
            np.ascontiguousarray(self.settings[chosen]),
            self.chains,
            _ALL,
            self.seed,
            [self.steps[i] for i in chosen],
            [self.keys[i] for i in chosen],
            sums,
            torch.get_num_threads(),
        )
        if declined == [-1]:
            for i, tensors in batch.items():
                self._run_native({i: tensors})
        elif declined:
            raise RuntimeError(f"the chains of tensor {chosen[declined[0]]} share memory")
        elif self.sums is not None and sums is not None:
            self.sums[chosen] = sums

    def _run_reference(self, row: int, tensors: Sequence[Tensor | None]) -> None:
        for chain in range(self.chains):
            run_segment(
                self.rule,
                [t if t is None or self.chains == 1 else t[chain] for t in tensors],
                self.settings[row, chain].tolist(),
                seed=self.seed,
                chain=chain,
                key=self.keys[row],
                step=int(self.steps[row]),
                sums=None if self.sums is None else self.sums[row, chain],
            )
