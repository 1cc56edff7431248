"""Badly scaled input columns are standardised for the samplers, invisibly."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from softleap import Laplace, SpikeSlab
from softleap.fitting.preparation import prepare

X = torch.randn(80, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
RAW = X * torch.tensor([1e-4, 1.0, 3e4]) + torch.tensor([0.0, 2000.0, -5e4])
TARGETS = {"gaussian": 500 * X[:, 0] + 9000, "bernoulli": X[:, 0] > 0}


def mlp(*first):
    return nn.Sequential(*first, nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def in_user_units(model, problem, weights):
    store = problem.new_store(1, 1)
    store.append(0, weights)
    model = copy.deepcopy(model)
    model.load_state_dict(store.draw(0, 0), strict=False)
    return model


@pytest.mark.parametrize("likelihood", TARGETS)
@pytest.mark.parametrize("make", [mlp, lambda: nn.Linear(3, 1), lambda: nn.Linear(3, 1, False)])
def test_draws_predict_from_the_raw_columns(make, likelihood):
    model = make().double()
    problem = prepare(model, (RAW, TARGETS[likelihood]), likelihood, prior=SpikeSlab())
    (((x,), *_),) = problem.data.chunks()
    assert x.square().mean(0).tolist() == pytest.approx([1, 1, 1], abs=0.3)
    weights = [torch.randn_like(s.value) for s in problem.model.sampled]
    weights[0][:, 1] = 0
    user = in_user_units(model, problem, weights)
    assert not next(user.parameters())[:, 1].any()
    units = problem.rescaling.units
    assert_close(
        units.standardise(user(RAW)) if units else user(RAW), problem.model.at(weights, (x,))
    )


@pytest.mark.parametrize("likelihood", TARGETS)
def test_a_trained_model_keeps_its_weights_and_a_fresh_one_is_not_saturated(likelihood):
    model = nn.Linear(3, 1).double()
    fresh = prepare(model, (RAW, TARGETS[likelihood]), likelihood)
    assert fresh.model(fresh.sample.first(2048)[0]).abs().max() < 10
    model.weight.data = torch.tensor([[5e6, 0, 0]], dtype=torch.float64)
    model.bias.data.fill_(9000 * (likelihood == "gaussian"))
    problem = prepare(model, (RAW, TARGETS[likelihood]), likelihood)
    start = in_user_units(model, problem, [s.value for s in problem.model.sampled])
    assert_close(start.state_dict(), model.state_dict())


class AlsoReadsItsInput(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x[:, :1]


@pytest.mark.parametrize(
    ("model", "x", "prior"),
    [
        (mlp(), X, "auto"),
        (mlp(), RAW, Laplace(1.0)),
        (mlp(nn.LayerNorm(3)), RAW, "auto"),
        (AlsoReadsItsInput(3, 1).double(), RAW, "auto"),
    ],
)
def test_inputs_are_otherwise_left_alone(model, x, prior):
    problem = prepare(model, (x, TARGETS["bernoulli"]), "bernoulli", prior=prior)
    assert torch.equal(next(problem.data.chunks())[0][0], x)


def test_pixels_that_rarely_light_up_are_not_blown_up():
    pixels = torch.randint(2, (80, 30)) * 255.0
    pixels[:, 0] = torch.arange(80) == 5
    for image, largest in ((pixels, 0.03), (pixels / 255, 1 / 254)):
        problem = prepare(nn.Linear(30, 1), (image, TARGETS["bernoulli"]), "bernoulli")
        assert problem.sample.first(2048)[0][0][:, 0].max() < largest
