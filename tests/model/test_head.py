"""A network under a callable loss reaches targets of any size."""

import pytest
import torch
from torch import nn

import softleap as sl

pytestmark = pytest.mark.filterwarnings("error::softleap.SamplingWarning")

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(1500, 10, generator=GENERATOR)
SIGNAL, NOISE = X[:, 0] + X[:, 1].abs(), 0.2 * torch.randn(1500, generator=GENERATOR)


def absolute(output, y):
    return (output[:, 0] - y).abs().sum()


def squared(output, y):
    return (output[:, 0] - y).square().sum()


def heteroscedastic(output, y):
    return -torch.distributions.Normal(output[:, 0], output[:, 1].exp()).log_prob(y).sum()


def fit(y, loss, outputs=1, model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, outputs))
    options = {"sparsity": 0.5, "epochs": 40, "seed": 0, "progress": False, **options}
    return sl.fit(model, (X[:1000], y[:1000]), loss, **options)


@pytest.mark.parametrize(
    ("loss", "outputs", "unit", "offset"),
    [
        (absolute, 1, 5e4, 3e5),
        (squared, 1, 5e4, 3e5),
        (absolute, 1, 1, -900),
        (heteroscedastic, 2, 5e4, 3e5),
    ],
)
def test_prices(loss, outputs, unit, offset):
    post = fit(offset + unit * (SIGNAL + NOISE), loss, outputs)
    for predicted in (post.predict(X[1000:]).mean, post.sparse_model()(X[1000:])):
        assert ((predicted[:, 0] - offset) / unit - SIGNAL[1000:]).square().mean().sqrt() < 0.2


def test_large_counts_under_a_log_link():
    rate = (9 + SIGNAL / 2).exp()

    def poisson(output, y):
        return (output[:, 0].exp() - y * output[:, 0] + y * y.log() - y).sum()

    predicted = fit(torch.poisson(rate, GENERATOR), poisson).predict(X[1000:]).mean[:, 0]
    assert (predicted - rate[1000:].log()).abs().mean() < 0.05


def test_a_trained_network_keeps_its_predictions():
    y = 3e5 + 5e4 * (SIGNAL + NOISE)
    trained = fit(y, absolute).sparse_model()
    again = fit(y, absolute, model=trained, sparsity=None, temperature=0, lr=0, epochs=1)
    torch.testing.assert_close(again.predict(X).mean, trained(X), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("head", "shape", "offset"),
    [
        (lambda: [nn.Linear(10, 24)], (24,), 3e5),
        (lambda: [nn.Linear(10, 1, bias=False)], (1,), 0),
        (lambda: [nn.Unflatten(1, (10, 1)), nn.Conv1d(10, 2, 1)], (2, 1), 3e5),
        (lambda: [nn.Unflatten(1, (10, 1, 1)), nn.ConvTranspose2d(10, 2, 2)], (2, 2, 2), 3e5),
    ],
    ids=["many outputs", "no bias", "convolution", "transposed convolution"],
)
def test_any_last_layer_reaches_the_prices(head, shape, offset):
    columns = torch.arange(1.0, shape[0] + 1).reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
    signal = X[:, 0].reshape(-1, *[1] * len(shape))
    y = columns * (offset + 5e4 * (signal + NOISE.view_as(signal)))
    options = {"sparsity": None, "temperature": 0, "lr": 0.05, "epochs": 15}
    post = fit(y, lambda output, y: (output - y).abs().sum(), 1, nn.Sequential(*head()), **options)
    assert ((post.predict(X).mean / columns - offset) / 5e4 - signal).abs().mean() < 0.1
