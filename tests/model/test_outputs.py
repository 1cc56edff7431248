"""An output of any structure is fitted, predicted and pickled."""

import dataclasses
import pickle

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import softleap as sl

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, 0].sigmoid()


class Wrapping(nn.Linear):
    def __init__(self, wrap):
        super().__init__(3, 1)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x)[:, 0])


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    centre: torch.Tensor


class Plain:
    def __init__(self, centre):
        self.centre = centre


class Dotted(dict):
    @property
    def centre(self):
        return self["centre"]


def fit(wrap, likelihood):
    torch.manual_seed(0)
    options = {"epochs": 20, "draws": 10, "validation": False, "seed": 0, "progress": False}
    return sl.fit(Wrapping(wrap), (X, Y), likelihood, **options)


def log_loss(distribution, y):
    return -distribution.log_prob(y).sum()


@pytest.mark.parametrize("wrap", [Slotted, Plain, lambda centre: Dotted(centre=centre)])
def test_any_record_keeps_its_class_through_predict_and_pickle(wrap):
    post = fit(wrap, lambda output, y: (output.centre - y).square().sum())
    each = post.draws["weight"][0, :, 0] @ X.T + post.draws["bias"][0]
    prediction = pickle.loads(pickle.dumps(post.predict(X)))
    assert_close(prediction.mean.centre, each.mean(0))
    assert_close(prediction.interval(0.5)[1].centre, each.quantile(0.75, 0))
    assert fit(wrap, "gaussian").predict(X).mean.shape == (40,)


def test_a_pickled_prediction_holds_no_example():
    pickled = pickle.dumps(fit(Plain, "gaussian").predict((X, Y)))
    assert X[0].numpy().tobytes() not in pickled and Y[:4].numpy().tobytes() not in pickled


def test_a_distribution_whose_arguments_are_computed():
    post = fit(lambda output: distributions.Beta(output.exp(), 2.0), log_loss)
    first = (post.draws["weight"][0, :, 0] @ X.T + post.draws["bias"][0]).exp()
    assert_close(post.predict(X).mean, distributions.Beta(first, 2.0).mean.mean(0))


def test_a_distribution_that_does_not_know_its_mean():
    def transformed(output):
        base = distributions.Normal(output, 0.5)
        return distributions.TransformedDistribution(base, distributions.ExpTransform())

    found = fit(transformed, log_loss).predict(X)
    known = fit(lambda output: distributions.LogNormal(output, 0.5), log_loss).predict(X)
    assert_close((found.mean, found.std), (known.mean, known.std), rtol=1e-3, atol=0)
