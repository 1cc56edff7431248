"""However chains are run, the loss and gradient are those of plain autograd on all the data."""

import numpy as np
import pytest
import torch
from torch import nn

from known_draws import total_nll
from softleap._support import memory
from softleap.fitting.exact.potential import fastest_potential
from softleap.fitting.preparation import prepare

ROWS = 40


class Wrapped(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function
        self.unused = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.function(self.layer, x)


def mlp(outputs, *middle):
    return nn.Sequential(nn.Linear(6, 4), *middle, nn.ReLU(inplace=True), nn.Linear(4, outputs))


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 1, 2), nn.Flatten())


def student(output, y):
    # The checks prevent batching. They are asked for, since torch.compile turns the default off.
    return -torch.distributions.StudentT(3.0, output[:, 0], validate_args=True).log_prob(y).sum()


def branching(layer, x):
    return layer(x) if layer.weight.sum() > 0 else layer(x).tanh()


def viewing(layer, x):
    return layer(x).view(-1, 2).view(len(x), 2, 2).sum(2)


def recurrent(layer, x):
    return layer(x.view(-1, 3, 2))[0][:, -1]


# A model, its likelihood, and whether its chains run as one batch (None: as torch allows).
CASES = {
    "gaussian": (lambda: mlp(1), "gaussian", True),
    "two columns": (lambda: mlp(2), "gaussian", True),
    "bernoulli": (lambda: mlp(1), "bernoulli", True),
    "categorical": (lambda: mlp(2, nn.Dropout()), "categorical", True),
    "batch norm": (lambda: mlp(2, nn.BatchNorm1d(4)), "categorical", True),
    "layer norm": (lambda: mlp(2, nn.LayerNorm(4)), "categorical", True),
    "convolution": (convolutional, "categorical", True),
    "view": (lambda: Wrapped(nn.Linear(6, 4), viewing), "categorical", True),
    "branch": (lambda: Wrapped(nn.Linear(6, 2), branching), "categorical", False),
    "lstm": (lambda: Wrapped(nn.LSTM(2, 2, batch_first=True), recurrent), "categorical", None),
    "distribution": (lambda: mlp(1), student, False),
}


def build(name):
    torch.manual_seed(0)
    make, likelihood, _ = CASES[name]
    x = torch.randn(ROWS, 6, dtype=torch.float64)
    y = x[:, :2].sin() if name == "two columns" else (x[:, 0] > 0).double()
    problem = prepare(make().double(), (x, y), likelihood)
    weights = [torch.randn(3, *s.value.shape, dtype=torch.float64) for s in problem.model.sampled]
    return problem, fastest_potential(problem, weights)


def assert_matches_autograd(problem, potential):
    for weight in potential.weights:
        weight.normal_()
    sigma = np.random.default_rng(0).uniform(0.5, 2, potential.term_weights.shape)
    if problem.noise.is_inferred:
        potential.set_noise(sigma)
    alone = [grad.clone() for grad in potential.gradient()]
    terms, grads = potential.evaluate()
    torch.testing.assert_close(alone, grads)
    for chain in range(3):
        leaves = [weight[chain].clone().requires_grad_() for weight in potential.weights]
        loss = total_nll(problem, leaves, sigma[chain] if problem.noise.is_inferred else None)
        expected = torch.autograd.grad(loss, leaves, materialize_grads=True)
        assert terms[chain].numpy() @ potential.term_weights[chain] == pytest.approx(loss.item())
        torch.testing.assert_close(tuple(grad[chain] for grad in grads), expected)


@pytest.mark.parametrize("name", CASES)
def test_any_model_gets_its_true_gradient(name):
    problem, potential = build(name)
    assert CASES[name][2] in (None, potential.name == "batched")
    assert_matches_autograd(problem, potential)


@pytest.mark.parametrize("held", [True, False])
def test_large_data_are_summed_in_chunks(monkeypatch, held):
    monkeypatch.setattr(memory, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(memory, "HELD_DATA_BYTES", 10**6 * held)
    problem, potential = build("gaussian")
    assert len(list(problem.data.chunks())) > 2
    assert (potential.name == "batched") == held
    assert_matches_autograd(problem, potential)


def test_a_likelihood_that_raises_on_nan_costs_only_that_chains_proposal():
    _, potential = build("distribution")
    potential.weights[-1][1] = torch.nan
    assert potential.evaluate()[0].isnan().flatten().tolist() == [False, True, False]
