"""Which models ``fit`` runs natively, and that it then samples the same posterior."""

import numpy as np
import pytest
import torch
from torch import nn

import softleap as sl
from oracles import assert_means_agree, assert_moments_agree, badly_scaled_regression

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def fit(model, x, y, likelihood="gaussian", **options):
    return sl.fit(model, (x, y), likelihood, method="exact", seed=0, progress=False, **options)


class Gated(nn.Module):
    def __init__(self, groups=None):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(4 if groups is None else max(groups) + 1))
        self.register_buffer("groups", None if groups is None else torch.tensor(groups))
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 1)

    def forward(self, x):
        gates = self.gate if self.groups is None else self.gate[self.groups]
        return self.last(torch.tanh(self.first(gates * x))).squeeze(-1)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mlp(*middle, outputs=1):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, outputs))


def frozen():
    model = mlp(nn.ReLU())
    model[0].requires_grad_(False)
    return model


def tied():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 1))


def hooked():
    model = mlp(nn.ReLU())
    model[0].register_forward_hook(lambda layer, x, y: 2 * y)
    return model


@pytest.mark.parametrize(
    ("make", "likelihood", "options", "is_native"),
    [
        (lambda: mlp(nn.GELU(), nn.Dropout()), "gaussian", {}, True),
        (lambda: mlp(nn.SiLU()).double(), "gaussian", {"sample_weight": np.arange(30.0)}, True),
        (lambda: mlp(nn.ReLU(), outputs=2), "categorical", {"class_weight": [1, 3]}, True),
        (lambda: nn.Sequential(mlp(nn.ELU()), nn.Sigmoid()), "bernoulli", {}, True),
        (lambda: nn.Linear(4, 1, bias=False), "bernoulli", {"class_weight": "balanced"}, True),
        (frozen, "gaussian", {}, True),
        (Gated, "gaussian", {"prior": {"gate": sl.SpikeSlab(1.0)}}, True),
        (lambda: Gated([0, 1, 1, 2]), "gaussian", {"prior": {"gate": sl.SpikeSlab(1.0)}}, True),
        (
            lambda: Gated([0, 1, 1, 2]),
            "gaussian",
            {"prior": {"gate": sl.SpikeSlab()}, "backend": "reference"},
            False,
        ),
        (lambda: mlp(nn.Mish()), "gaussian", {}, False),
        (lambda: Doubled(4, 1), "gaussian", {}, False),
        (tied, "gaussian", {}, False),
        (hooked, "gaussian", {}, False),
    ],
)
def test_fit_takes_the_native_path_where_it_computes_the_same(make, likelihood, options, is_native):
    torch.manual_seed(0)
    x = torch.randn(30, 4)
    y = x[:, 0] if likelihood == "gaussian" else (x[:, 0] > 0).long()
    posterior = fit(make(), x, y, likelihood, draws=2, warmup=2, chains=2, **options)
    assert (posterior.summary().settings["chains run"] == "native") == is_native


def test_a_module_whose_gradient_is_not_its_graphs_is_not_run_natively():
    class Moody(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def forward(self, x):
            y = self.layer(x)
            return 2 * y if isinstance(y, torch.Tensor) else y

    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    posterior = fit(Moody(), x, x[:, 0], draws=2, warmup=2)
    assert posterior.summary().settings["chains run"] != "native"


def test_a_weight_counts_as_so_many_copies_of_its_row():
    x, y, _ = badly_scaled_regression(0, np.ones(2), rows=20)
    counts, options = np.arange(20) % 3, {"prior": sl.Normal(1.0), "likelihood": "bernoulli"}
    weighted = fit(nn.Linear(2, 1), x, y > 3, sample_weight=counts, **options)
    copied = fit(nn.Linear(2, 1), x.repeat(counts, 0), y.repeat(counts) > 3, **options)
    assert_moments_agree(*(p.draws["weight"][:, :, 0] for p in (weighted, copied)))


def test_a_long_regression_is_summarised_without_changing_its_posterior():
    """Under a flat prior the posterior is the classical one, with a constant column too."""
    x, y, _ = badly_scaled_regression(0, np.array([1.0, 3.0, 0.5]), 0.99, rows=20_000)
    x, counts = np.c_[x, np.ones(len(x))], 1.0 + np.arange(len(x)) % 2
    y = np.c_[y, x[:, 0] + np.random.default_rng(1).normal(size=len(x))]
    posterior = fit(nn.Linear(4, 2, bias=False), x, y, prior=sl.Flat(), sample_weight=counts)
    root = np.sqrt(counts)[:, None]
    solution, squared_errors, *_ = np.linalg.lstsq(root * x, root * y)
    errors = posterior.draws["weight"].double().numpy() - solution.T
    noise = np.sqrt(squared_errors / counts.sum())[:, None]
    standard = (errors @ np.linalg.cholesky(x.T @ (root**2 * x)) / noise).reshape(4, -1, 8)
    assert_means_agree(np.concatenate([standard, standard**2], -1), [0] * 8 + [1] * 8)
    assert posterior.summary().settings["chains run"] == "native"
