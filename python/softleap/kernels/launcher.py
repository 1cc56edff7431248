"""The one door to native code: runs a rule over a table of tensors on the right back end."""

from __future__ import annotations

import functools
import os
import warnings
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from softleap import _native
from softleap._support.torch_private import foreach_copy_
from softleap.kernels import cuda
from softleap.kernels.reference import joined
from softleap.kernels.reference.driver import Segment, run_segment
from softleap.kernels.rows import Row, admit, as_real, staged
from softleap.kernels.rules import SOFT_THRESHOLD, Rule

Columns: TypeAlias = Sequence[Sequence[Tensor | None]]
Settings: TypeAlias = "array[float] | NDArray[np.float64]"
Batch: TypeAlias = dict[int, Sequence[Tensor | None]]  # rows of one device, by place in the table

BACKENDS = ("auto", "native", "reference")
_ALL = 99  # more operands than any rule has
_CPU = torch.device("cpu")

if _isa := os.environ.get("SOFTLEAP_ISA"):
    _native.select_isa(_isa.lower())


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    return backend


@functools.cache
def kernels_load_on(device: torch.device) -> bool:
    """Tries one kernel on a GPU. Where that fails, it warns once."""
    cuda.refuse_capture()
    try:
        cuda.open_device(device)
        probe = [[torch.zeros(1, device=device)]]
        launch(SOFT_THRESHOLD, probe, array("d", [0]), backend="native")
    except (ImportError, OSError, RuntimeError) as error:
        message = f"softleap's kernels cannot run on {device}, so plain PyTorch will: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def backend_for(device: torch.device, backend: str = "auto") -> str:
    """``"native"`` or ``"reference"``: what runs on ``device`` when ``backend`` is asked for."""
    if backend == "auto":
        is_native = device.type == "cpu" or (cuda.serves(device) and kernels_load_on(device))
        return "native" if is_native else "reference"
    if backend == "native" and not (device.type == "cpu" or cuda.serves(device)):
        raise RuntimeError(f"there are no native kernels for {device}; use backend='auto'")
    return check_backend(backend)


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
            whole, which need fewer checks. With it, a list of steps must hold only counters.
        seed, step, keys: with the rule, chain and element, they select the noise. ``keys`` names
            each row's parameter (by default, its place). ``step`` may be a list with an entry per
            row, where a 0-dim tensor is a counter: it is advanced, and its new value used.
        sums: float64 ``(rows, chains, len(rule.sums))`` on the tensors' device; overwritten.
        describe: names a row in an error.

    Returns:
        Whether every row was fit to run as it was, with no checks in Python.
    """
    suspects: Sequence[int] = range(len(columns[0]))
    on_gpu = backend == "auto" and suspects and getattr(columns[0][0], "is_cuda", False)
    if backend == "auto" and not on_gpu:
        threads = torch.get_num_threads()
        suspects = _native.run(
            rule.index, columns, settings, chains, user_operands, seed, step, keys, sums, threads
        )
    elif suspects and (backend_for(_device_of(columns[0][0])) if on_gpu else backend) == "native":
        table = rule.index, columns, settings, chains, user_operands, seed, step, keys
        suspects = _run_compiled(rule, _device_of(columns[0][0]), table, sums)
    direct = True
    if suspects:
        rows = len(columns[0])
        given = np.asarray(settings)
        shape = (rows, chains, len(rule.settings))
        direct = _Launch(
            rule,
            np.broadcast_to(given.ravel(), shape)
            if given.size == shape[2]
            else given.reshape(shape),
            chains,
            _ALL if isinstance(step, int) else user_operands,
            seed,
            [step] * rows if isinstance(step, int) else list(step),
            range(rows) if keys is None else keys,
            None if sums is None else sums.view(rows, chains, len(rule.sums)),
            describe or "tensor {}".format,
        ).run(list(zip(*columns, strict=True)), set(suspects) - {-1}, check_backend(backend))
    if rule.written:
        # A graph recorded before a raw write must refuse to go backward.
        increment_version(columns[0])  # type: ignore[arg-type]
    return direct


def _device_of(tensor: object) -> torch.device:
    return tensor.device if isinstance(tensor, Tensor) else _CPU


def _run_compiled(
    rule: Rule, device: torch.device, table: _native.Table, sums: Tensor | None
) -> list[int]:
    """Runs a table whose tensors are all on ``device``, or returns the rows that it declines."""
    if not cuda.serves(device):
        return _native.run(*table, sums, torch.get_num_threads())
    plan = _native.GpuPlan(*table)
    if not (declined := plan.declined()):
        cuda.refuse_capture()
        cuda.open_device(device).run(plan, sums, len(rule.sums))
    return declined


@dataclass
class _Launch:
    """A launch that needs Python: unusual tensors, several devices or the reference back end."""

    rule: Rule
    settings: NDArray[np.float64]
    chains: int
    user_operands: int
    seed: int
    steps: list[int | Tensor]
    keys: Sequence[int]
    sums: Tensor | None
    describe: Callable[[int], str]

    def run(self, given: list[Sequence[Tensor | None]], suspects: set[int], backend: str) -> bool:
        """Returns whether no row had to be checked here."""
        devices = [_device_of(tensors[0]) for tensors in given]
        suspects -= self._cleared(given, devices, suspects)
        rows = [
            admit(self.rule, tensors, self.chains, self.describe(i))
            if i in suspects
            else Row(tensors, devices[i])
            for i, tensors in enumerate(given)
        ]
        is_native = {d: _prepare(d, backend) for d in {row.device for row in rows}}
        self._check_counters(sorted(suspects))
        # A compiled kernel advances the counters that it can read.
        self._advance_counters(
            i for i, row in enumerate(rows) if i in suspects or not is_native[row.device]
        )

        together: dict[torch.device, Batch] = defaultdict(dict)
        runners = {d: self._run_native if is_native[d] else self._run_reference for d in is_native}
        for i, row in enumerate(rows):
            if row.to_stage:
                with staged(self.rule, row, self.chains) as tensors:
                    runners[row.device](row.device, {i: tensors})
            else:
                together[row.device][i] = as_real(row.tensors) if i in suspects else row.tensors
        for device, batch in together.items():
            runners[device](device, batch)
        return not suspects

    def _cleared(
        self, given: list[Sequence[Tensor | None]], devices: list[torch.device], suspects: set[int]
    ) -> set[int]:
        """Rows that are suspect only for being on an accelerator. C++ checks them far faster."""
        cleared: set[int] = set()
        for device in filter(joined.pays_on, set(devices)):
            if chosen := [i for i in suspects if devices[i] == device]:
                table = self._table({i: given[i] for i in chosen}, self.user_operands)
                declined = set(_native.check(*table))
                cleared.update(i for place, i in enumerate(chosen) if place not in declined)
        return cleared

    def _table(self, batch: Batch, user_operands: int = _ALL) -> _native.Table:
        """The arguments that native code takes for these rows."""
        chosen = list(batch)
        return (
            self.rule.index,
            [list(column) for column in zip(*batch.values(), strict=True)],
            np.ascontiguousarray(self.settings[chosen]),
            self.chains,
            user_operands,
            self.seed,
            [self.steps[i] for i in chosen],
            [self.keys[i] for i in chosen],
        )

    def _check_counters(self, rows: list[int]) -> None:
        for i in rows:
            step = self.steps[i]
            if self.user_operands != _ALL and not isinstance(step, Tensor):
                raise TypeError(f"the step count of {self.describe(i)} must be a tensor")
            if not 0 <= float(step) < 2**53:
                raise ValueError(f"the step count of {self.describe(i)} is {float(step)}")

    def _advance_counters(self, rows: Iterable[int]) -> None:
        for i in rows:
            counter = self.steps[i]
            if isinstance(counter, Tensor):
                self.steps[i] = step = int(counter) + 1
                counter.fill_(step)

    def _run_native(self, device: torch.device, batch: Batch) -> None:
        sums = self.sums
        if sums is not None:
            sums = sums.new_empty((len(batch), *sums.shape[1:]), device=device)
        declined = _run_compiled(self.rule, device, self._table(batch), sums)
        if declined == [-1]:
            for i, tensors in batch.items():
                self._run_native(device, {i: tensors})
        elif declined:
            raise RuntimeError(f"the chains of tensor {list(batch)[declined[0]]} share memory")
        elif self.sums is not None and sums is not None and self.rule.sums:
            # Indexing by a list would wait for the device to receive it.
            foreach_copy_([self.sums[i] for i in batch], sums.unbind())

    @torch.no_grad()
    def _run_reference(self, device: torch.device, batch: Batch) -> None:
        segments = [
            Segment(
                [t if t is None or self.chains == 1 else t[chain] for t in tensors],
                tuple(self.settings[row, chain].tolist()),
                chain,
                self.keys[row],
                int(self.steps[row]),
                None if self.sums is None else self.sums[row, chain],
            )
            for row, tensors in batch.items()
            for chain in range(self.chains)
        ]
        # Rows that share memory must see each other's writes.
        if joined.pays_on(device) and not _native.check(*self._table(batch)):
            joined.run_segments(self.rule, segments, self.seed)
        else:
            for segment in segments:
                run_segment(self.rule, segment, self.seed)


def _prepare(device: torch.device, backend: str) -> bool:
    """Whether ``device`` runs compiled kernels. Raises if it could not go on to run anything."""
    is_native = backend_for(device, backend) == "native"
    if cuda.serves(device):
        cuda.refuse_capture()
        if is_native:
            cuda.open_device(device)
    return is_native
