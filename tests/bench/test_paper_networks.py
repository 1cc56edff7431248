import copy

import pytest
import torch
from torch import nn

from bench.paper.fused import FusedNetwork
from bench.paper.networks import NETWORKS, cnn_1


def layers(network, kind):
    return [layer for layer in network if isinstance(layer, kind)]


@pytest.mark.parametrize(
    ("name", "filters", "units", "rates"),
    [
        ("cnn_1", [32, 64, 128], [64], [0.2, 0.3, 0.4, 0.3]),
        ("cnn_2", [32, 32, 64, 64, 128, 128], [128, 64], [0.2, 0.3, 0.4, 0.3, 0.2]),
        ("deep_cnn", [32] * 5 + [64] * 5 + [128] * 5, [], [0.2, 0.3, 0.4]),
        ("mlp", [], [300, 100], []),
    ],
)
def test_layers_are_the_papers_on_any_image_shape(name, filters, units, rates):
    network = NETWORKS[name]((3, 9, 17), classes=2)
    assert [layer.out_channels for layer in layers(network, nn.Conv2d)] == filters
    assert [layer.num_features for layer in layers(network, nn.BatchNorm2d)] == filters
    assert [layer.out_features for layer in layers(network, nn.Linear)] == [*units, 2]
    assert [layer.p for layer in layers(network, nn.Dropout)] == rates
    assert network(torch.randn(2, 3, 9, 17)).shape == (2, 2)


def test_cnn_1_size_on_fashion_mnist():
    assert sum(parameter.numel() for parameter in cnn_1().parameters()) == 167_562


def test_dropout_share():
    assert [layer.p for layer in layers(cnn_1(dropout=0.5), nn.Dropout)] == [0.1, 0.15, 0.2, 0.15]
    assert not layers(cnn_1(dropout=0), nn.Dropout)


def test_images_too_small_to_pool_are_refused():
    with pytest.raises(ValueError, match="at least 8 pixels"):
        cnn_1((1, 7, 28))


@pytest.mark.parametrize(("name", "shape"), [("cnn_1", (1, 28, 28)), ("cnn_2", (3, 9, 14))])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_fused_layers_match_torchs(name, shape, momentum):
    torch.manual_seed(0)
    plain = NETWORKS[name](shape, dropout=0)
    for norm in layers(plain, nn.BatchNorm2d):
        norm.momentum = momentum
        nn.init.normal_(norm.weight)  # a negative gain pools the least value
        nn.init.normal_(norm.bias)
    fused, exact = FusedNetwork(*copy.deepcopy(plain)), plain.double()
    for images in torch.randn(2, 3, *shape):
        images[:, :, :5] = 0  # a flat background ties in the pooling windows
        outputs = fused(images), exact(images.double())
        torch.testing.assert_close(outputs[0].double(), outputs[1], rtol=0, atol=1e-4)
        for output in outputs:
            output.square().sum().backward()
    for ours, theirs in zip(fused.buffers(), exact.buffers(), strict=True):
        torch.testing.assert_close(ours.to(theirs), theirs, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(fused.parameters(), exact.parameters(), strict=True):
        grad = 0 if ours.grad is None else ours.grad  # BatchNorm cancels the bias before it
        assert (grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-9
