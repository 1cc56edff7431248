"""The state of a minibatch fit in a file, from which it resumes to the same bits."""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from softleap._support import files
from softleap.fitting.minibatch.chain import Chain
from softleap.fitting.minibatch.plan import Plan
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options
from softleap.model import models
from softleap.posterior.store import DrawStore

_KIND, _VERSION = "checkpoint", 1
_JOB_OPTIONS = ("seed", "draws", "chains", "temperature", "sparsity", "epochs", "batch_size", "lr")
INTERVAL_SECONDS = 30.0
_SLOW_WRITE_SECONDS = 1.5  # longer writes are spaced out, to take at most 5% of the time


def stored_seed(path: Path | None) -> int | None:
    """The seed of the fit that wrote this checkpoint, if there is one."""
    if path is None or not path.exists():
        return None
    return int(files.read(path, _KIND, _VERSION)[1]["job"]["seed"])


class Checkpoint:
    """``plan`` is the stored one if the file exists: rounding could change a fresh one."""

    def __init__(self, path: Path, problem: Problem, options: Options, plan: Plan) -> None:
        self._path, self._problem = path, problem
        self._stored = files.read(path, _KIND, _VERSION) if path.exists() else None
        self.plan = plan if self._stored is None else Plan(**self._stored[1]["plan"])
        # A restarted script cannot repeat a random start, but trained weights are part of the job.
        fingerprint = problem.fingerprint(with_start=plan.fine_tunes or self.plan.fine_tunes)
        self._job = {name: getattr(options, name) for name in _JOB_OPTIONS} | {"fit": fingerprint}
        if self._stored is not None:
            self._check_job(self._stored[1]["job"])
        self._due = time.monotonic()  # a file that cannot be written should fail at once

    def save(
        self, chain: Chain, store: DrawStore, trace: Tensor, start: dict[str, Tensor], *, now: bool
    ) -> None:
        """Writes the file if it is time to. ``start`` is where later chains begin."""
        began = time.monotonic()
        if not now and began < self._due:
            return
        sampler = chain.sampler.state_dict()
        sections = {
            # Copies, since safetensors refuses tensors that share memory.
            "model": {
                n: t.detach().clone() for n, t in models.tensors_of(self._problem.model).items()
            },
            "store": store.state_dict(),
            "start": start,
            "run": {"trace": trace},
            **{str(place): state for place, state in sampler["state"].items()},
        }
        header = {
            "job": self._job,
            "plan": asdict(self.plan),
            "chain": chain.number,
            "groups": sampler["param_groups"],
            "misfit": chain.misfit,
            "sigma": None if chain.sigma is None else chain.sigma.tolist(),
        }
        tensors = {f"{name}/{k}": t for name, part in sections.items() for k, t in part.items()}
        files.write(self._path, _KIND, _VERSION, tensors, header)
        ended = time.monotonic()
        self._due = ended + INTERVAL_SECONDS * max((ended - began) / _SLOW_WRITE_SECONDS, 1)

    def resume(self, store: DrawStore, trace: Tensor, start: dict[str, Tensor]) -> Chain | None:
        """Restores the model and the arguments, in place. None if there is no file yet."""
        if self._stored is None:
            return None
        (tensors, header), self._stored = self._stored, None
        chain = Chain(self._problem, self.plan, header["job"]["seed"], header["chain"])
        state = {place: files.section(tensors, str(place)) for place in range(len(chain.weights))}
        chain.sampler.load_state_dict({"state": state, "param_groups": header["groups"]})
        chain.misfit = header["misfit"]
        chain.sigma = None if header["sigma"] is None else np.array(header["sigma"])
        start.update(files.section(tensors, "start"))
        models.assign(self._problem.model, files.section(tensors, "model"))
        store.load_state_dict(files.section(tensors, "store"))
        trace.copy_(tensors["run/trace"])
        return chain

    def _check_job(self, stored: dict[str, Any]) -> None:
        differences = [
            "its data, likelihood, priors, model or trained starting weights differ"
            if name == "fit"
            else f"its {name} is {stored.get(name)}, not {value}"
            for name, value in self._job.items()
            if stored.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"the checkpoint {self._path} belongs to another fit: {'; '.join(differences)}. "
                "Delete it, or name another file"
            )
