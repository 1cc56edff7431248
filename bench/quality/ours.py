"""``softleap.fit`` on its defaults, but for the length of the run, which is the rivals'."""

import time
import warnings
from typing import Any, NamedTuple

import torch

import softleap as sl
from bench.quality import rivals
from bench.quality.cache import RESULTS, kept
from bench.quality.datasets import Rows
from bench.quality.scores import Pool
from bench.quality.tasks import Split, Task
from softleap.data.sources import shuffled

VARIANTS: dict[str, dict[str, Any]] = {
    "dense": {},
    "sparse": {"sparsity": 0.9},
    "four chains": {"sparsity": 0.95, "chains": 4},
}


class Fitted(NamedTuple):
    test: Pool
    strange: Pool
    single: Pool | None  # sparse_model() on the test rows
    seconds: float
    settings: dict[str, Any]
    warnings: list[str]


def joined(split: Split, seed: int) -> Rows:
    """All the rows, in an order that makes ``fit`` hold out the same ones as the rivals do."""
    inputs, targets = map(torch.cat, zip(split.held_out, split.train, strict=True))
    order = shuffled(len(inputs), seed).argsort()
    return inputs[order], targets[order]


def fit(task: Task, seed: int, **options: Any) -> Fitted:
    split, model = task.split(seed), task.model(seed)
    likelihood = "gaussian" if task.is_regression else "categorical"
    options |= {"epochs": task.epochs, "batch_size": task.batch_size, "method": "minibatch"}
    data, start = joined(split, seed), time.process_time()
    with warnings.catch_warnings(action="ignore", category=sl.SamplingWarning):
        post = sl.fit(model, data, likelihood, seed=seed, progress=False, **options)
    seconds, summary = time.process_time() - start, post.summary()
    assert summary.held_out == len(split.held_out[0])

    def pool(inputs: torch.Tensor) -> Pool:
        if task.is_regression:
            return Pool(post.outputs(inputs).flatten(0, 1), post.noise.reshape(-1, 1, 1))
        return Pool(post.predict(inputs).mean.clamp_min(1e-30).log()[None])

    single = None
    if "sparsity" in options:
        noise = post.predict(split.test[0]).std.mean().view(1, 1, 1) if task.is_regression else None
        single = Pool(rivals.outputs(post.sparse_model(), split.test[0])[None], noise)
    pools = pool(split.test[0]), pool(split.strange), single
    return Fitted(*pools, seconds, summary.settings, summary.warnings)


def run(task: Task, seed: int, variant: str) -> Fitted:
    """Delete the ``softleap-*`` files after a change to the library."""

    def make() -> tuple[object, ...]:
        fitted = fit(task, seed, **VARIANTS[variant])
        print(f"{task.name}, softleap {variant}, seed {seed}: {fitted.seconds:.1f} s", flush=True)
        return *(pool and tuple(pool) for pool in fitted[:3]), *fitted[3:]

    stored = kept(RESULTS / task.name / f"softleap-{variant.replace(' ', '-')}-{seed}.pt", make)
    return Fitted(*(pool and Pool(*pool) for pool in stored[:3]), *stored[3:])
