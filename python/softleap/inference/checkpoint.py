"""The state of a minibatch fit in a file, from which it resumes to the same bits."""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap.inference import files, models
from softleap.inference.minibatch_chain import Chain
from softleap.inference.minibatch_plan import Plan
from softleap.inference.problem import Problem
from softleap.inference.store import DrawStore

_KIND, _VERSION = "checkpoint", 1
INTERVAL_SECONDS = 30.0
_WORK_PER_WRITE = 20  # a large model is saved less often, so that saving takes at most 5%


def stored_seed(path: Path | None) -> int | None:
    """The seed of the fit that wrote this checkpoint, if there is one."""
    if path is None or not path.exists():
        return None
    return int(files.read(path, _KIND, _VERSION)[1]["job"]["seed"])


def _section(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    parts = ((key.partition("/"), tensor) for key, tensor in tensors.items())
    return {rest: tensor for (first, _, rest), tensor in parts if first == name}


class Checkpoint:
    def __init__(self, path: Path, problem: Problem, plan: Plan, seed: int) -> None:
        self._path, self._problem, self._plan = path, problem, plan
        self._job = {**asdict(plan), "seed": seed, "problem": problem.fingerprint()}
        self._due = time.monotonic() + INTERVAL_SECONDS

    def save(self, chain: Chain, store: DrawStore, trace: Tensor, *, now: bool = False) -> None:
        """Writes the file if it is time to."""
        start = time.monotonic()
        if not now and start < self._due:
            return
        sampler = chain.sampler.state_dict()
        sections = {
            # Copies, since safetensors refuses tensors that share memory.
            "model": {
                n: t.detach().clone() for n, t in models.tensors_of(self._problem.model).items()
            },
            "store": store.state_dict(),
            "run": {"trace": trace},
            **{str(place): state for place, state in sampler["state"].items()},
        }
        header = {
            "job": self._job,
            "chain": chain.number,
            "groups": sampler["param_groups"],
            "sigma": None if chain.sigma is None else chain.sigma.tolist(),
        }
        tensors = {f"{name}/{k}": t for name, part in sections.items() for k, t in part.items()}
        files.write(self._path, _KIND, _VERSION, tensors, header)
        end = time.monotonic()
        self._due = end + INTERVAL_SECONDS * max(1, _WORK_PER_WRITE * (end - start) / 30)

    def resume(self, store: DrawStore, trace: Tensor) -> Chain | None:
        """Restores the model, the draws and the trace. None if there is no file yet."""
        if not self._path.exists():
            return None
        tensors, header = files.read(self._path, _KIND, _VERSION)
        self._check_job(header["job"])
        chain = Chain(self._problem, self._plan, header["job"]["seed"], header["chain"])
        state = {place: _section(tensors, str(place)) for place in range(len(chain.weights))}
        chain.sampler.load_state_dict({"state": state, "param_groups": header["groups"]})
        chain.sigma = None if header["sigma"] is None else np.array(header["sigma"])
        with torch.no_grad():
            models.assign(self._problem.model, _section(tensors, "model"))
        store.load_state_dict(_section(tensors, "store"))
        trace.copy_(tensors["run/trace"])
        return chain

    def _check_job(self, stored: dict[str, Any]) -> None:
        differences = [
            "its data, likelihood, priors, model or starting weights differ (to repeat a fresh "
            "model's weights, call torch.manual_seed before building it)"
            if name == "problem"
            else f"its {name} is {stored.get(name)}, not {value}"
            for name, value in self._job.items()
            if stored.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"the checkpoint {self._path} belongs to another fit: {'; '.join(differences)}. "
                "Delete it, or name another file"
            )
