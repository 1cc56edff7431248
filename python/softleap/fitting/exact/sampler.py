"""``fit(..., method="exact")``: a warm start, a warm-up, then draws of several chains."""

from __future__ import annotations

import math

import numpy as np
import torch

from softleap.fitting.exact.potential import Potential, fastest_potential
from softleap.fitting.exact.warm_start import warm_start
from softleap.fitting.problem import Problem
from softleap.fitting.run import Options, Run
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.hyperparameters import Array
from softleap.mcmc.transition import Chains, Outcome, Settings
from softleap.posterior.store import DrawStore
from softleap.priors import SpikeSlab

DEFAULT_CHAINS = 4
DEFAULT_DRAWS = 1000
_WORK_PER_TRAJECTORY = 1e8  # in multiply-adds of one chain's forward passes
_WORK_PER_TENSOR = 5e4  # the fixed cost of a layer's operations, in the same unit
_TRACE_POINTS = 1000
_BUFFER_BYTES = 1 << 20


def _settings(problem: Problem, options: Options, transitions: int) -> Settings:
    # A network always has a direction too slow to cross, so its trajectories take all they are
    # allowed. Cheap gradients are allowed more, which ill-conditioned regressions need.
    work = problem.work + _WORK_PER_TENSOR * len(problem.sampled)
    return Settings(
        backend=problem.backend,
        warmup=min(max(transitions, 150), 500),
        max_leapfrog_steps=int(np.clip(_WORK_PER_TRAJECTORY / work, 128, 1024)),
        temperature=options.temperature or 1.0,
    )


class _Recorder:
    """Gathers the draws, a few at a time since the store's cost is per call, and the traces."""

    def __init__(
        self, problem: Problem, store: DrawStore, potential: Potential, total: int
    ) -> None:
        self._problem, self._store, self._potential = problem, store, potential
        weights = potential.weights
        room = min(max(_BUFFER_BYTES // sum(weight.nbytes for weight in weights), 1), 128)
        self._buffers = [weight.new_empty((room, *weight.shape)) for weight in weights]
        self._noise = np.empty((room, *potential.term_weights.shape))
        self._held = self._stored = self._seen = 0
        self._stride = math.ceil(total / _TRACE_POINTS)
        self._sparse = [isinstance(s.prior, SpikeSlab) for s in problem.sampled]
        self._sparse_size = sum(problem.sparse_sizes)
        self._traces: dict[str, list[Array]] = {}
        self._accepted, self._divergent = np.zeros((2, len(weights[0])), dtype=np.int64)

    def observe(self, outcome: Outcome, sigma: Array | None, keep: bool) -> None:
        if self._seen % self._stride == 0:
            nll = (outcome.terms * self._potential.term_weights).sum(1)
            if sigma is not None:
                nll += self._problem.noise_count * np.log(sigma * math.sqrt(2 * math.pi)).sum(1)
            self._traces.setdefault("nll", []).append(nll / self._problem.size)
            if self._sparse_size:
                zeros = 1 - outcome.nonzero[self._sparse].sum(0) / self._sparse_size
                self._traces.setdefault("zeros", []).append(zeros)
        self._accepted += outcome.accepted
        self._divergent += outcome.divergent
        self._seen += 1
        if keep:
            for buffer, weight in zip(self._buffers, self._potential.weights, strict=True):
                buffer[self._held] = weight
            self._noise[self._held] = 0.0 if sigma is None else sigma
            self._held += 1
            if self._held == len(self._noise):
                self._flush()

    def _flush(self) -> None:
        """Safe to repeat after an interrupt: a chain that has its draws is skipped."""
        held = self._held
        for chain, count in enumerate(self._store.counts):
            if held and count == self._stored:
                noise = torch.from_numpy(self._noise[:held, chain])
                draws = [buffer[:held, chain] for buffer in self._buffers]
                self._store.extend(chain, draws, noise if self._problem.infers_noise else None)
        self._stored, self._held = self._stored + held, 0

    def finish(self, run: Run) -> None:
        self._flush()
        run.traces = {k: torch.from_numpy(np.stack(v, axis=1)) for k, v in self._traces.items()}
        run.acceptance = (self._accepted / max(self._seen, 1)).tolist()
        run.divergences = self._divergent.tolist()


def _noise_floor(start: Array, done: int, warmup: int) -> Array:
    """A warm start may interpolate the data, and a noise near 0 recovers very slowly."""
    return 0.1 * max(1 - 5 * done / warmup, 0.0) * start


def sample_exact(problem: Problem, options: Options) -> Run:
    from tqdm.auto import tqdm

    count = options.chains or DEFAULT_CHAINS
    transitions = options.draws or DEFAULT_DRAWS
    draws = options.draws or problem.affordable_draws(count, transitions)
    thinning = transitions // draws
    store = problem.new_store(count, draws)
    settings = _settings(problem, options, transitions)
    if problem.random_data:
        problem.freeze_data()

    weights = [torch.stack([s.value.detach()] * count).contiguous() for s in problem.sampled]
    potential = fastest_potential(problem, weights)
    blocks = [
        Block(s.name, weight, s.prior, s.hyper_scale, initial_state(weight))
        for s, weight in zip(problem.sampled, potential.weights, strict=True)
    ]
    chains = Chains(blocks, settings, options.seed, count, potential.term_weights.shape[1])
    recorder = _Recorder(problem, store, potential, draws * thinning)
    run = Run(store, "exact", settings.temperature)
    start_noise = np.sqrt(0.5 / potential.term_weights)
    sigma = None if problem.noise is None else start_noise
    total = settings.warmup + draws * thinning
    try:
        with tqdm(desc="warm-up", total=total, disable=not options.progress) as bar:
            warm_start(potential)
            for done in range(total):
                outcome = chains.transition(potential, verify=done in (0, settings.warmup))
                if problem.infers_noise:
                    sigma = problem.draw_noise(outcome.terms, outcome.rng, settings.temperature)
                    if outcome.warming_up:
                        sigma = np.maximum(sigma, _noise_floor(start_noise, done, settings.warmup))
                    potential.set_noise(sigma)
                if done == settings.warmup:
                    bar.set_description("sampling")
                if not outcome.warming_up:
                    recorder.observe(outcome, sigma, (done - settings.warmup + 1) % thinning == 0)
                bar.update()
    except KeyboardInterrupt:
        run.interrupted = True
    recorder.finish(run)
    run.settings = {
        "warm-up": settings.warmup,
        "step size": float(np.median(chains.step_size)),
        "leapfrog steps": round(chains.mean_steps),
        "thinning": thinning,
        "chains run": potential.name,
    }
    return run
