"""``select="inputs"``."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from torch import nn
from torch.testing import assert_close

import softleap as sl
from oracles import assert_means_agree

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(200, 3)) * [1, 1e4, 1e-3], columns=["age", "income", "junk"])
LEVELS = pd.get_dummies(
    pd.DataFrame(RNG.choice(["a", "b", "c"], (200, 2)), columns=["town", "day"])
)
TABLE = pd.concat([X, LEVELS], axis=1)
Y = X["age"] ** 2 + X["income"] / 1e4 + 2 * LEVELS["town_b"] + 0.3 * RNG.normal(size=200)
GROUPS = {"town": ["town_a", "town_b", "town_c"], "day": [6, 7, 8]}


def network(inputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.SiLU(), nn.Linear(8, 1))


def fit(model, data, likelihood="gaussian", **options):
    return sl.fit(model, data, likelihood, select="inputs", seed=0, progress=False, **options)


def test_the_users_own_module_comes_back_with_whole_columns_of_zeros(tmp_path):
    fit(network(9), (TABLE, Y), groups=GROUPS, draws=100, chains=2).save(tmp_path / "p")
    post = sl.load(tmp_path / "p", network(9))
    inclusion = post.features()["inclusion"]
    assert (inclusion > 0.5).to_dict() == {
        "age": True,
        "income": True,
        "junk": False,
        "town": True,
        "day": False,
    }
    assert post.summary().settings["chains run"] == "native" and "town " in str(post.summary())
    used = post.draws["0.weight"] != 0
    assert (used.all(2) == used.any(2)).all() and (
        used[..., 6:].all(3) == used[..., 6:].any(3)
    ).all()
    model = post.sparse_model()
    assert (
        type(model) is nn.Sequential and model.state_dict().keys() == network(9).state_dict().keys()
    )
    assert model[0].weight.any(0).tolist() == [1, 1, 0, 1, 1, 1, 0, 0, 0]
    predicted = model(torch.tensor(TABLE.to_numpy(np.float32))).detach().numpy()[:, 0]
    assert np.std(predicted - Y) < 0.4


def test_inclusion_is_the_posterior_probability():
    """Against importance sampling from the prior, which two faint effects allow."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(12, 2)) + rng.normal(size=(12, 1))
    x /= np.sqrt((x**2).mean(0))
    y = 0.5 * x[:, 0] + rng.normal(size=12)
    y /= np.sqrt((y**2).mean())
    post = fit(nn.Linear(2, 1, bias=False).double(), (x, y), noise=0.8, draws=3000)
    count = 400_000
    slab = (
        rng.laplace(size=(count, 2)) * rng.normal(size=(count, 2)) / rng.gamma(2, size=(count, 1))
    )
    is_open = rng.random((count, 2)) < rng.beta(1, 2**0.5, (count, 1))
    mass = np.exp(-np.square((slab * is_open) @ x.T - y).sum(1) / (2 * 0.8**2))
    used = (post.draws["weight"][:, :, 0] != 0).double().numpy()
    assert_means_agree(used, mass @ is_open / mass.sum())
    assert post.features()["inclusion"].tolist() == pytest.approx(used.mean((0, 1)))


def test_the_minibatch_sampler_selects_too_and_resumes(tmp_path):
    x, y = make_friedman1(3000, 30, noise=1.0, random_state=0)
    options = {"method": "minibatch", "checkpoint": tmp_path / "c"}
    fit(network(30), (x, y), callback=lambda p: p.phase == "sampling" and p.stop(), **options)
    inclusion = fit(network(30), (x, y), **options).features()["inclusion"]
    assert inclusion[:5].min() > 0.9 and inclusion[5:].max() < 0.5


def test_a_model_with_two_readers_that_is_called_by_keyword():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.straight, self.curved = nn.Linear(3, 1), network(3)

        def forward(self, *, table):
            return self.straight(table) + self.curved(table)

    post = fit(Skip(), {"table": X, "y": Y}, draws=20, warmup=60, chains=1)
    assert_close(post.draws["straight.weight"].any(2), post.draws["curved.0.weight"].any(2))
    assert post.features()["inclusion"][["age", "income"]].min() > 0.9


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 1)), {}, "read only by nn.Linear"),
        (network(3), {"sparsity": 0.5}, "give one"),
        (network(3), {"groups": ["a", "b"]}, "each of the 3 columns"),
        (network(3), {"groups": {"a": ["height"]}}, "'height', which is not among"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(model, (X, Y), **options)
