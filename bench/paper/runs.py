"""One training run, and its stored result. A run whose result is stored is not run again."""

import copy
import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.paper.data import Splits
from bench.paper.fused import FusedNetwork
from bench.paper.job import Job, Monitor
from bench.paper.methods import trainer
from bench.paper.networks import NETWORKS


@dataclass(frozen=True)
class Run:
    network: str
    method: str
    seed: int
    epochs: int
    batch_size: int
    settings: dict[str, Any] = field(default_factory=dict)  # keywords for the method
    fused: bool = False


class Result(NamedTuple):
    run: Run
    record: dict[str, Any]  # seconds, norms, the curve and the method's notes
    probabilities: torch.Tensor  # for the test images


def fingerprint(splits: Splits) -> str:
    """Tells data sets, subsets and image sizes apart, and ignores rounding in the pixels."""
    digest = hashlib.sha256()
    for images, labels in splits:
        digest.update(str(tuple(images.shape)).encode())
        digest.update(np.packbits((images > 0).numpy()).tobytes() + labels.numpy().tobytes())
    return digest.hexdigest()


def result_of(run: Run, splits: Splits, folder: Path) -> Result:
    """The result stored in `folder` for these settings and data, after running them if need be."""
    identity = json.dumps([asdict(run), fingerprint(splits)], sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()[:12]
    path = folder / f"{run.network}-{run.method}-{key}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _store(execute(run, splits), path)
    probabilities = torch.from_numpy(np.load(path.with_suffix(".npy")))
    return Result(run, json.loads(path.read_text()), probabilities)


def execute(run: Run, splits: Splits) -> Result:
    train = trainer(run.method)
    torch.manual_seed(run.seed)  # every method starts from the same weights
    classes = 1 + max(int(split.labels.max()) for split in splits)
    model = NETWORKS[run.network](splits.train.images.shape[1:], classes)
    if run.fused:
        model = FusedNetwork(*model)
        copy.deepcopy(model)(splits.train.images[:2])  # compiles, off the clock
    torch.optim.SGD(model.parameters())  # the first optimizer imports for seconds: off the clock
    monitor = Monitor(model, splits)
    job = Job(model, splits.train, run.epochs, run.batch_size, run.seed, monitor)
    trained = train(job, **run.settings)
    seconds = monitor.seconds()
    weights = torch.cat([p.detach().flatten() for p in trained.model.parameters()]).double()
    record = {
        "run": asdict(run),
        "seconds": seconds,
        "parameters": len(weights),
        "l0": int(weights.count_nonzero()),
        "l1": float(weights.abs().sum()),
        "notes": trained.notes,
        "curve": monitor.curve,
    }
    return Result(run, record, trained.probabilities(splits.test.images))


def _store(result: Result, path: Path) -> None:
    np.save(path.with_suffix(".npy"), result.probabilities.numpy())
    # The JSON file marks the run as done, so it appears last and whole.
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(result.record, indent=1))
    os.replace(unfinished, path)
