"""The samplers see the same problem in any units, and draws come back in the user's."""

import copy

import pytest
import torch
from torch import nn

from known_draws import total_nll
from softleap import Laplace, Normal
from softleap.fitting.preparation import prepare

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = torch.stack([X[:, 0] * X[:, 1], X[:, 2].square()], 1)
SCALE, OFFSET = torch.tensor([[3e4, 2e-3], [-7e5, 5.0]], dtype=torch.float64)


def mlp(outputs=2, *ending):
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, outputs), *ending)


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def zeros(*shape):
    return nn.Parameter(torch.zeros(shape))


MODELS = {
    "linear": lambda: nn.Linear(3, 2),
    "mlp": mlp,
    "no activation": lambda: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)),
    "batch norm last": lambda: mlp(2, nn.BatchNorm1d(2)),
    "head declared first": lambda: Wired(
        lambda m, x: m.head(m.body(x).tanh()), head=nn.Linear(8, 2), body=nn.Linear(3, 8)
    ),
    "skip": lambda: Wired(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(3, 2), b=mlp()),
    "two heads": lambda: Wired(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=mlp(1), b=mlp(1)),
    "bare parameters": lambda: Wired(lambda m, x: x @ m.w + m.c, w=zeros(3, 2), c=zeros(2)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
}


def assert_draws_map_back(model, problem):
    """A stored draw, loaded into the user's model, gives the internal output in user units."""
    weights = [torch.randn_like(s.value) for s in problem.model.sampled]
    store = problem.new_store(1, 1)
    store.append(0, weights)
    plain = copy.deepcopy(model)
    plain.load_state_dict(store.draw(0, 0), strict=False)
    torch.testing.assert_close(
        problem.rescaling.units.standardise(plain(X)), problem.model.at(weights, (X,))
    )


@pytest.mark.parametrize("kind", MODELS)
def test_each_column_may_have_its_own_scale_and_offset(kind):
    model = MODELS[kind]().double()
    base, other = (prepare(model, (X, y), "gaussian") for y in (Y, Y * SCALE + OFFSET))
    torch.testing.assert_close(other.sample.first(2048)[1], base.sample.first(2048)[1])
    torch.testing.assert_close(other.noise.start, base.noise.start)
    torch.testing.assert_close(other.noise.prior[1], base.noise.prior[1])
    assert other.sample.first(2048)[1].mean(0).abs().max() < 1e-9
    assert_draws_map_back(model, other)


@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 2, bias=False), lambda: mlp(2, nn.ReLU())])
def test_a_model_that_takes_no_offset_is_still_free_of_scale(make):
    model = make().double()
    base, other = (prepare(model, (X, y), "gaussian") for y in (Y, Y * 1e4))
    torch.testing.assert_close(other.sample.first(2048)[1], base.sample.first(2048)[1])
    assert_draws_map_back(model, other)


def frozen_head():
    model = mlp()
    model[2].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "make", [lambda: mlp(2, nn.Softplus()), lambda: mlp(2, nn.Tanh()), frozen_head]
)
def test_a_model_that_fixes_its_own_units_keeps_them(make):
    problem = prepare(make().double(), (X, 50 * Y), "gaussian")
    assert torch.equal(next(problem.data.chunks())[1], 50 * Y)


def test_fixed_priors_and_noise_are_in_the_users_units():
    """The internal energy of a draw equals the user's energy of the stored draw."""
    y, prior = Y * 300 + 1000, {"weight": Laplace(40.0), "bias": Normal(500.0)}
    problem = prepare(nn.Linear(3, 2).double(), (X, y), "gaussian", prior=prior, noise=[9.0, 20.0])

    def energy(nll, weight, bias, weight_prior, bias_prior):
        return (
            nll
            + weight.abs().sum() / weight_prior.scale
            + (bias / bias_prior.scale).square().sum() / 2
        )

    weights = [torch.randn_like(s.value) for s in problem.model.sampled]
    internal = total_nll(problem, weights)
    store = problem.new_store(1, 1)
    store.append(0, weights)
    weight, bias, noise = store.draw(0, 0).values()
    assert noise.tolist() == pytest.approx([9.0, 20.0])
    user = ((X @ weight.T + bias - y) / noise).square().sum() / 2
    torch.testing.assert_close(
        energy(internal, *weights, *(s.prior for s in problem.model.sampled)),
        energy(user, weight, bias, *prior.values()),
    )


def test_a_trained_model_keeps_its_predictions():
    model = mlp().double().requires_grad_(False)
    model[2].weight *= SCALE[:, None]
    model[2].bias += OFFSET
    y = model(X) + 0.01 * SCALE * torch.randn(60, 2)
    problem = prepare(model.requires_grad_(), (X, y), "gaussian")
    torch.testing.assert_close(problem.model((X,)), problem.rescaling.units.standardise(model(X)))


def test_float64_targets_are_centred_before_they_are_rounded():
    base, other = (prepare(mlp(), (X, y), "gaussian") for y in (Y, Y + 1e9))
    torch.testing.assert_close(other.sample.first(2048)[1].float(), base.sample.first(2048)[1])
