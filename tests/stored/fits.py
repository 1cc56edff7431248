"""The fits that wrote the stored files. Never change one: add another, with files of its own."""

from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file
from torch import nn

import softleap as sl

FOLDER = Path(__file__).with_name("version1")


def normalised(outputs):
    layers = nn.Linear(4, 4), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs)
    model = nn.Sequential(*layers)
    model[0].requires_grad_(False)
    return model


def plain(outputs):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.05), nn.Linear(8, outputs))


def deep(outputs):
    layers = nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)
    return nn.Sequential(*layers)


def linear(outputs):
    return nn.Linear(4, outputs)


def poisson(log_rate, counts):
    return (log_rate[:, 0].exp() - counts * log_rate[:, 0]).sum()


@dataclass(frozen=True)
class Fit:
    name: str
    network: object
    outputs: int
    columns: tuple[str, str]
    likelihood: object
    options: dict = field(default_factory=dict)

    def tensors(self, part):
        """The data, the starting weights, or what the release computed from a file."""
        stored, prefix = load_file(FOLDER / "inputs-and-answers.safetensors"), f"{part}/"
        return {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}

    def data(self):
        return tuple(self.tensors("data")[column] for column in self.columns)

    def model(self):
        model = self.network(self.outputs)
        model.load_state_dict(self.tensors(f"start/{self.name}"))
        return model

    def run(self, **changes):
        options = {"seed": 0, "progress": False, **self.options, **changes}
        return sl.fit(self.model(), self.data(), self.likelihood, **options)


_EXACT = {"method": "exact", "chains": 2, "draws": 20}
_MINIBATCH = {"epochs": 40, "batch_size": 20, "draws": 6}
_SPIKED, _SPARSE = {**_EXACT, "prior": sl.SpikeSlab()}, {**_MINIBATCH, "sparsity": 0.5}
_TWICE = {**_MINIBATCH, "chains": 2}

EXACT = [
    Fit("exact-gaussian", linear, 2, ("raw", "prices"), "gaussian", _SPIKED),
    Fit("exact-bernoulli", plain, 1, ("x", "flags"), "bernoulli", _EXACT),
    Fit("exact-callable", linear, 1, ("x", "counts"), poisson, _EXACT),
]
MINIBATCH = [
    Fit("sparse-categorical", normalised, 3, ("x", "labels"), "categorical", _SPARSE),
    Fit("dense-gaussian", plain, 2, ("raw", "prices"), "gaussian", _TWICE),
    Fit("backbone-callable", deep, 1, ("x", "counts"), poisson, _MINIBATCH),
]
# Each chain has 400 steps. These are the steps, over all chains, at which a checkpoint was kept.
STOPS = {"sparse-categorical": (96, 352), "dense-gaussian": (320, 528), "backbone-callable": (320,)}
