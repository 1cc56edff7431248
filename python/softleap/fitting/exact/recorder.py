"""Gathers the exact sampler's draws and traces."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap.fitting.problem import Problem
from softleap.fitting.run import Report
from softleap.mcmc.hyperparameters import Array
from softleap.mcmc.transition import Outcome
from softleap.posterior.record import DRAW_TRACE
from softleap.posterior.store import DrawStore
from softleap.priors import SpikeSlab

_TRACE_POINTS = 1000
_BUFFER_BYTES = 1 << 20
_SAMPLE_STATS = {  # by ArviZ's names
    "diverging": "divergent",
    "energy": "energy",
    "acceptance_rate": "accept_prob",
    "step_size": "step_size",
    "n_steps": "leapfrog_steps",
}


class Recorder:
    """Draws reach the store a few at a time, since its cost is per call."""

    def __init__(
        self, problem: Problem, store: DrawStore, weights: list[Tensor], transitions: int
    ) -> None:
        self._problem, self.store, self._weights = problem, store, weights
        room = min(max(_BUFFER_BYTES // sum(weight.nbytes for weight in weights), 1), 128)
        self._buffers = [weight.new_empty((room, *weight.shape)) for weight in weights]
        self._sigmas = np.empty((room, len(store.counts), len(problem.noise.start)))
        self._held, self._stored, self._seen = 0, store.counts[0], 0
        self._stride = math.ceil(transitions / _TRACE_POINTS)
        self._sparse = [isinstance(s.prior, SpikeSlab) for s in problem.model.sampled]
        self._sparse_size = sum(problem.model.sparse_sizes)
        self._unread: list[tuple[Outcome, Array]] = []
        self._kept: list[Outcome] = []
        self._traces: dict[str, list[Any]] = {}
        self._accepted, self._divergent = np.zeros((2, len(store.counts)), dtype=np.int64)

    def observe(self, outcome: Outcome, sigma: Array, keep: bool) -> None:
        self._unread.append((outcome, sigma))
        if keep:
            self._kept.append(outcome)
            for buffer, weight in zip(self._buffers, self._weights, strict=True):
                buffer[self._held] = weight
            self._sigmas[self._held] = sigma
            self._held += 1
            if self._held == len(self._sigmas):
                self.flush()

    def flush(self) -> DrawStore:
        """Safe to repeat after an interrupt: a chain that has its draws is skipped."""
        self._read_outcomes()
        held = self._held
        for chain, count in enumerate(self.store.counts):
            if held and count == self._stored:
                sigmas = torch.from_numpy(self._sigmas[:held, chain])
                self.store.extend(chain, [buffer[:held, chain] for buffer in self._buffers], sigmas)
        self._stored, self._held = self._stored + held, 0
        return self.store

    def _read_outcomes(self) -> None:
        unread, self._unread = self._unread, []
        if traced := unread[-self._seen % self._stride :: self._stride]:
            terms, sigmas = np.array(
                [(outcome.terms, sigma) for outcome, sigma in traced]
            ).swapaxes(0, 1)
            nlls = self._problem.noise.nll(terms, sigmas) / self._problem.data.size
            self._traces.setdefault("nll", []).extend(nlls)
            if self._sparse_size:
                nonzero = np.array([outcome.nonzero for outcome, _ in traced])[:, self._sparse]
                self._traces.setdefault("zeros", []).extend(1 - nonzero.sum(1) / self._sparse_size)
        self._accepted += np.array([outcome.accepted for outcome, _ in unread], int).sum(0)
        self._divergent += np.array([outcome.divergent for outcome, _ in unread], int).sum(0)
        self._seen += len(unread)
        kept, self._kept = self._kept, []
        for name, field in _SAMPLE_STATS.items() if kept else ():
            values = np.array([getattr(outcome, field) for outcome in kept], float)
            by_chain = np.broadcast_to(
                values.reshape(len(kept), -1), (len(kept), len(self._accepted))
            )
            self._traces.setdefault(DRAW_TRACE + name, []).extend(by_chain)

    def report(self, temperature: float) -> Report:
        return Report(
            self.flush(),
            "exact",
            temperature,
            traces={k: torch.from_numpy(np.stack(v, axis=1)) for k, v in self._traces.items()},
            acceptance=(self._accepted / self._seen).tolist() if self._seen else None,
            divergences=self._divergent.tolist() if self._seen else None,
        )

    def to_plain(self) -> dict[str, Any]:
        self._read_outcomes()
        return {
            "seen": self._seen,
            "stride": self._stride,
            "counts": [self._accepted.tolist(), self._divergent.tolist()],
            "traces": {name: np.array(points).tolist() for name, points in self._traces.items()},
        }

    def restore(self, plain: dict[str, Any]) -> None:
        self._seen, self._stride = plain["seen"], plain["stride"]
        self._accepted[:], self._divergent[:] = plain["counts"]
        self._traces = {name: list(np.array(points)) for name, points in plain["traces"].items()}
