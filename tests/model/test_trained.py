"""Trained weights are named by the user, or shown by the data; never taken from their looks."""

import pytest
import torch
from torch import nn

from small_networks import digits, fit, mlp, trained
from softleap.fitting.preparation import prepare
from softleap.model.trained import redraw

BODY = {"0.weight", "0.bias"}


def found(model, data=None, likelihood="categorical", **options):
    return prepare(model, data or digits().train, likelihood, **options).pretrained


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.kaiming_normal_,
        nn.init.orthogonal_,
        nn.init.uniform_,
        nn.init.zeros_,
        nn.init.ones_,
        nn.init.eye_,
        lambda weight: weight.data.exponential_(),
        lambda weight: nn.init.sparse_(weight, 0.95),
        lambda weight: weight.data.mul_(torch.randn(64).mul(2).exp()),
    ],
)
def test_no_initialiser_passes_for_training(initialise):
    model = mlp(64, 10)
    initialise(model[0].weight)
    assert not found(model)


def test_luck_seldom_makes_a_narrow_network_look_trained():
    x = torch.randn(200, 3)
    y = (x[:, 0] * x[:, 1]).sin() + x[:, 2]
    networks = (nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)) for _ in range(40))
    # It must beat 30 twins, so the rate is under 1 in 31: five of 40 would be 1 in 100.
    assert sum(bool(found(model, (x, y), "gaussian")) for model in networks) < 5


@pytest.mark.parametrize("initialise", [None, nn.init.kaiming_normal_])
def test_a_trained_body_is_found_under_a_fresh_head(initialise):
    model = trained(initialise)
    assert found(model) == BODY | {"2.weight", "2.bias"}
    model[2] = nn.Linear(64, 10)
    assert found(model) == BODY
    loss = nn.CrossEntropyLoss(reduction="sum")
    assert found(model, likelihood=loss) == BODY


@pytest.mark.parametrize(
    ("given", "names"),
    [("0", BODY), (["*.bias", "0.weight"], BODY | {"2.bias"}), (False, set()), ([], set())],
)
def test_the_users_word_is_taken(given, names):
    assert found(trained(), pretrained=given) == names


@pytest.mark.parametrize(("given", "error"), [("body", ValueError), ([0], TypeError)])
def test_what_names_no_parameter_is_refused(given, error):
    with pytest.raises(error, match="pretrained"):
        fit(mlp(64, 10), digits().train, pretrained=given)


def test_a_redrawn_matrix_keeps_what_its_initialiser_promised():
    orthogonal, positive = nn.init.orthogonal_(torch.empty(32, 32)), torch.rand(32, 32)
    before = orthogonal.clone(), positive.clone()
    redraw([orthogonal, positive], torch.Generator().manual_seed(0))
    torch.testing.assert_close(orthogonal @ orthogonal.T, torch.eye(32), atol=1e-5, rtol=0)
    assert abs((orthogonal * before[0]).sum()) / 32 < 0.3 and torch.equal(positive, before[1])
