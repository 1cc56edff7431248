"""Sparse draws predict on the sparse kernels, and give what the plain model gives."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from known_draws import jittered_posterior, plain_outputs


def rows():
    return nn.Sequential(nn.Linear(150, 120), nn.ReLU(), nn.Linear(120, 3)), (150,)


def images():
    body = nn.Conv2d(1, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(24 * 36, 3)), (1, 12, 12)


def tied_and_frozen():
    layers = [nn.Linear(130, 130) for _ in range(3)]
    layers[1].weight = layers[0].weight
    layers[2].requires_grad_(False)
    return nn.Sequential(layers[0], nn.LayerNorm(130), *layers[1:], nn.Linear(130, 3)), (130,)


def masked():
    model, shape = rows()
    prune.random_unstructured(model[0], "weight", 0.5)
    model[0].weight = model[0].weight.detach()
    return model, shape


def posterior_of(build, likelihood="categorical"):
    torch.manual_seed(0)
    model, shape = build()
    x = torch.randn(40, *shape)
    y = torch.arange(40) % 3 if likelihood == "categorical" else torch.randn(40, 3)
    return jittered_posterior(model, (x, y), likelihood, sparsity=0.9, draws=3), model, x, y


@pytest.mark.parametrize("build", [rows, images, tied_and_frozen, masked])
def test_each_draw_gives_the_plain_output(build):
    posterior, model, x, _ = posterior_of(build)
    for inputs in (x, x[:1], 1e30 * x[:3], x[:17]):
        expected = plain_outputs(posterior, model, inputs)
        outputs = posterior.outputs(inputs).flatten(0, 1)
        tolerance = 1e-5 * expected.nan_to_num(0, 0, 0).abs().max()
        torch.testing.assert_close(outputs, expected, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("build", [rows, images])
def test_no_dense_layer_runs(build):
    posterior, _, x, y = posterior_of(build)
    posterior.predict(x)
    with torch.profiler.profile() as profile:
        posterior.predict(x), posterior.evaluate((x, y))
    names = {event.name for event in profile.events()}
    assert "aten::stack" in names and not names & {"aten::linear", "aten::convolution"}


def test_each_draw_keeps_its_own_noise():
    posterior, model, x, y = posterior_of(rows, "gaussian")
    noise = posterior.noise.flatten(0, 1)[:, None]
    densities = torch.distributions.Normal(plain_outputs(posterior, model, x), noise).log_prob(y)
    expected = -(densities.logsumexp(0) - torch.tensor(6.0).log()).mean()
    assert posterior.evaluate((x, y))["nll"] == pytest.approx(expected.item(), rel=1e-4)


def test_copies_and_threads():
    posterior, _, x, _ = posterior_of(rows)
    expected = posterior.predict(x).mean
    for twin in (copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior))):
        with ThreadPoolExecutor(3) as pool:
            assert all(torch.equal(p.mean, expected) for p in pool.map(twin.predict, [x] * 6))
