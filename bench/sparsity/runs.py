"""One training run, scored and kept as a JSON file so that it is never repeated."""

import json
import time
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import softleap as sl
from bench.paper.data import fashion_mnist
from bench.paper.fused import FusedNetwork
from bench.paper.networks import NETWORKS
from bench.sparsity.rivals import train_adam

RESULTS = Path(__file__).parent / "results"
EPOCHS = {"mlp": 10, "cnn_1": 10}
_splits = cache(fashion_mnist)


@dataclass(frozen=True)
class Run:
    network: str
    method: str  # "adam", which prunes if sparsity is not 0, or "softleap"
    sparsity: float
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        settings = [f"{key}={value}" for key, value in sorted(self.settings.items())]
        parts = [self.network, self.method, str(self.sparsity), *settings, f"seed={self.seed}"]
        return RESULTS / f"{'-'.join(parts)}.json"

    def result(self, fused: bool = False) -> dict[str, Any]:
        """The stored scores, after training if there are none yet."""
        if not self.path.exists():
            record = asdict(self) | self._train_and_score(fused)
            RESULTS.mkdir(exist_ok=True)
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps(record, indent=1))
            partial.replace(self.path)
            print(
                self.path.stem, record["validation"], f"{record['cpu_seconds']:.0f} s", flush=True
            )
        return dict(json.loads(self.path.read_text()))

    def _train_and_score(self, fused: bool) -> dict[str, Any]:
        train, validation, test = _splits()
        torch.manual_seed(self.seed)
        layers = NETWORKS[self.network](dropout=0.0)
        model: nn.Module = FusedNetwork(*layers) if fused else layers
        options = {"epochs": EPOCHS[self.network], "sparsity": self.sparsity, **self.settings}
        start = time.process_time()
        record: dict[str, Any] = {}
        if self.method == "adam":
            train_adam(model, train, **options)
            record["cpu_seconds"] = time.process_time() - start
        else:
            posterior = sl.fit(model, train, "categorical", progress=False, **options)
            record["cpu_seconds"] = time.process_time() - start
            record["draws"] = posterior.summary().draws
            record["pooled_test"] = score(posterior.predict(test.images).mean, test.labels)
            model = posterior.sparse_model()
        matrices = [p for p in model.parameters() if p.dim() > 1]
        return record | {
            "nonzero": [int(p.count_nonzero()) for p in matrices],
            "size": [p.numel() for p in matrices],
            "validation": score(predict(model, validation.images), validation.labels),
            "test": score(predict(model, test.images), test.labels),
        }


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model.eval()(part) for part in images.split(128)]).double().softmax(-1)


def score(probabilities: Tensor, labels: Tensor, bins: int = 15) -> dict[str, float]:
    """Accuracy, negative log likelihood and calibration error, the same way for every method."""
    confidence, predicted = probabilities.double().max(-1)
    right = (predicted == labels).double()
    bin_of = (confidence * bins).long().clamp(max=bins - 1)
    return {
        "accuracy": right.mean().item(),
        "nll": nn.functional.nll_loss(probabilities.log(), labels).item(),
        "ece": torch.bincount(bin_of, right - confidence).abs().sum().item() / len(right),
    }
