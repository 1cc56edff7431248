"""A fit's state in a file, from which it resumes to the same bits, with its result so far."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from softleap._support import files
from softleap._support.files import FilePath, section, under
from softleap.fitting import identity, version1
from softleap.fitting.problem import Problem
from softleap.fitting.run import CannotContinueError, Options, Sampler, State
from softleap.posterior import storage
from softleap.posterior.diagnostics import SamplingWarning
from softleap.posterior.storage import Contents, Packed

KIND, VERSION = "checkpoint", 2
INTERVAL_SECONDS = 30.0
_SLOW_WRITE_SECONDS = 1.5  # longer writes are spaced out, to take at most 5% of the time
_SAME = (
    "seed",
    "chains",
    "temperature",
    "sparsity",
    "batch_size",
    "lr",
    "warmup",
    "target_accept",
    "pretrained",
    "keep_zeros",
)
_MAY_GROW = ("epochs", "draws")
_DIGESTS = {
    "data": "its data or their weights differ",
    "validation": "its validation data differ",
    "model": "its model's shapes, priors, likelihood or noise differ",
    "frozen": "its model's frozen parameters differ",
}


def read_result(path: FilePath) -> Packed:
    tensors, header = files.read(path, KIND, VERSION)
    if not isinstance(header, dict) or not header.get("result"):
        raise ValueError(
            f"the checkpoint {path} holds a sampler's state but no finished result, as those of "
            "format version 1 do. Repeat its call of fit; with callback=lambda p: p.stop() that "
            "returns almost at once"
        )
    return section(tensors, "result"), header["result"]


@dataclass(frozen=True)
class Stored:
    """A checkpoint as it was found."""

    seed: int
    method: str
    dropout: bool
    rescales_outputs: bool
    may_hold_out: bool
    tensors: dict[str, Tensor]
    header: dict[str, Any]

    @classmethod
    def at(cls, path: Path | None) -> Stored | None:
        if path is None or not path.exists():
            return None
        tensors, header = files.read(path, KIND, VERSION)
        with files.parsing(path):
            if "sampler" not in header:
                tensors, header = version1.migrated(tensors, header)
            seed, setup = header["job"]["seed"], header["setup"]
            if setup["method"] not in ("exact", "minibatch") or not 0 <= seed < 2**63:
                raise ValueError("it names no sampler, or no seed")
            return cls(int(seed), **setup, tensors=tensors, header=header)


class Checkpoint:
    def __init__(
        self, problem: Problem, options: Options, setup: dict[str, Any], stored: Stored | None
    ) -> None:
        """Make it before the sampler, which may move the model from its start. ``setup`` has the
        choices that a later call must make alike, before it can look at anything else."""
        assert options.checkpoint is not None
        self._path, self._problem, self._setup = options.checkpoint, problem, setup
        self._stored = stored
        self._job: dict[str, Any] = {name: getattr(options, name) for name in _SAME + _MAY_GROW}
        self._job |= {
            "data": identity.data_digest(problem.data),
            "validation": identity.data_digest(problem.held_out),
            "model": identity.model_digest(problem),
            "frozen": identity.fixed_digest(problem),
        }
        self._patience, self._start = options.patience, identity.start_of(problem)
        self._due = time.monotonic()
        self._has_warned = self._is_untried = False
        self.curve: dict[str, list[float]] = {}

    def resume(self, make: Callable[[State | None], Sampler]) -> Sampler:
        """The sampler, from the file if there is one. Another job's is refused, and left alone."""
        if (stored := self._stored) is None:
            return make(None)
        with files.parsing(self._path):
            differences = self._differences(stored)
        self._refuse(differences)
        try:
            with files.parsing(self._path):
                sampler, is_same = self._restored(stored, make)
        except ValueError as error:
            if isinstance(error.__cause__, CannotContinueError):
                self._refuse([str(error.__cause__)])
            raise
        self._refuse(["its model or likelihood computed something else"] * (not is_same))
        self._start = section(stored.tensors, "start") or self._start
        self._due += INTERVAL_SECONDS
        self._is_untried = True
        return sampler

    def _restored(self, stored: Stored, make: Callable[[State], Sampler]) -> tuple[Sampler, bool]:
        """The sampler, and whether its model and likelihood compute what they did."""
        tensors, header = stored.tensors, stored.header
        state = State(section(tensors, "sampler"), header["sampler"])
        if header["shares_draws"]:
            state.tensors.update(under("store", section(tensors, "result/draws")))
        sampler = make(state)
        self.curve = {name: list(map(float, line)) for name, line in header["curve"].items()}
        if not 0 <= sampler.step <= sampler.steps:
            raise ValueError(f"it is at step {sampler.step} of {sampler.steps}")
        if "behaviour" not in header:
            return sampler, version1.fits_as_it_did(self._problem, state.plain)
        found = identity.behaviour(self._problem, sampler.latest())
        return sampler, identity.behave_alike(header["behaviour"], found)

    def advance(self, sampler: Sampler) -> None:
        """Some of a stored state is first read by the sampler's next step."""
        try:
            sampler.advance()
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
            if not self._is_untried:
                raise
            raise ValueError(
                f"the first step from the checkpoint {self._path} failed, so it may be damaged: "
                f"{error!r}"
            ) from error
        self._is_untried = False

    def ended_early(self) -> Packed | None:
        """The stored result, if patience ended this very job. It lets go of the file's contents."""
        stored, self._stored = self._stored, None
        if stored is None or stored.header["job"] != self._job or self._patience is None:
            return None
        is_over = (
            stored.header.get("ended_by_patience") == self._patience and stored.header["result"]
        )
        return (section(stored.tensors, "result"), stored.header["result"]) if is_over else None

    def _differences(self, stored: Stored) -> list[str]:
        job, own, reached = stored.header["job"], self._job, stored.header["sampler"]["reached"]
        names = [name for name in _SAME if job.get(name) != own[name]]
        for name in _MAY_GROW:
            if job[name] != own[name] and (own[name] or -1) < reached.get(name, math.inf):
                names.append(name)
        found = [f"its {name} is {job.get(name)}, not {own[name]}" for name in names]
        if stored.method != self._setup["method"]:
            found.append(f"its method is {stored.method}, not {self._setup['method']}")
        found += [
            words for name, words in _DIGESTS.items() if job.get(name, own[name]) != own[name]
        ]
        if not (start := section(stored.tensors, "start")):
            return found + version1.differences(self._problem, stored.tensors)
        if not found and not identity.starts_agree(start, self._start):
            found.append("its trained starting weights differ, or its buffers")
        return found

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(
                f"the checkpoint {self._path} belongs to another fit: {'; '.join(differences)}. "
                "Delete it, or name another file"
            )

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(
        self,
        sampler: Sampler,
        curve: dict[str, list[float]],
        result: Callable[[], Contents],
        *,
        is_over: bool = False,
        is_last: bool = False,
    ) -> None:
        """A file that cannot be written costs a warning, not the fit."""
        began, state = time.monotonic(), sampler.state()
        tensors = {**under("sampler", state.tensors), **under("start", self._start)}
        header = {
            "job": self._job,
            "setup": self._setup,
            "sampler": state.plain,
            "curve": curve,
            "behaviour": identity.behaviour(self._problem, sampler.latest()),
            "ended_by_patience": self._patience if is_over else None,
            "result": None,
            "shares_draws": False,
        }
        if is_last and sampler.step < sampler.steps:
            self._write(tensors, header)  # whoever sent a signal may not wait for the result
        try:
            contents = result()
            packed, header["result"] = storage.pack(contents)
        except Exception:
            self._write(tensors, header)
            if is_last:
                raise
        else:
            tensors |= under("result", packed)
            counts = state.tensors["store/counts"].tolist()
            if contents.ensemble.store.counts == counts and not is_over:
                tensors = {n: t for n, t in tensors.items() if not n.startswith("sampler/store/")}
                header["shares_draws"] = True
            else:  # a file takes no two tensors that share memory
                tensors |= {
                    n: t.clone() for n, t in tensors.items() if n.startswith("sampler/store/")
                }
            self._write(tensors, header)
        ended = time.monotonic()
        self._due = ended + INTERVAL_SECONDS * max((ended - began) / _SLOW_WRITE_SECONDS, 1)

    def _write(self, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
        try:
            files.write(self._path, KIND, VERSION, tensors, header)
        except OSError as error:
            if not self._has_warned:
                message = f"The checkpoint could not be saved, and the fit goes on: {error}"
                warnings.warn(message, SamplingWarning, stacklevel=6)
            self._has_warned = True
