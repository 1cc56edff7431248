"""Random networks with zeros, for every test of the sparse kernels."""

import copy
import random

import torch
from torch import nn

from softleap.compression.examples import Example
from softleap.compression.front import sparse_copy

ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.Hardtanh(-0.3, 0.4), nn.LeakyReLU(0.2)),
    *(nn.ELU(0.7), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid(), nn.Hardswish()),
]


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def thin_out(module, zeros, seed=0):
    """Random zeros, some dead rows and columns, and BatchNorm statistics that matter."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    with torch.no_grad():
        for part in module.modules():
            if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d):
                weight = part.weight
                weight.mul_((uniform(*weight.shape) >= zeros) * 1.7 / max(1 - zeros, 0.05) ** 0.5)
                if zeros:
                    weight[uniform(len(weight)) < 0.1] = 0
                    weight[:, uniform(weight.shape[1]) < 0.1] = 0
            elif isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                part.running_mean.copy_(uniform(part.num_features) - 0.5)
                part.running_var.copy_(uniform(part.num_features) + 0.5)
                if part.affine:
                    part.weight.copy_(3 * uniform(part.num_features) - 1)
                    part.bias.copy_(uniform(part.num_features) - 0.5)
    return module.eval()


def _draw_layer(rng, shape):
    """Something that may follow an output of this shape."""
    channels, dimensions = shape[1], len(shape) - 2

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(dimensions))

    norm = nn.BatchNorm2d if dimensions == 2 else nn.BatchNorm1d
    kind = rng.choice(["weights"] * 4 + ["activation"] * 3 + ["norm", "residual"] + ["pool"] * 2)
    width, bias = rng.choice([1, 3, 8, 18, 70]), rng.random() < 0.7
    if kind == "activation":
        return copy.copy(rng.choice(ACTIVATIONS + [nn.ReLU()] * 6))
    if kind == "norm":
        return norm(channels, affine=bias)
    if not dimensions:
        if kind == "residual":
            block = Residual(nn.Linear(width, width), rng.choice([nn.Identity(), nn.Tanh()]))
            return nn.Sequential(nn.Linear(channels, width), block)
        return nn.Linear(channels, width, bias)
    convolution = (nn.Conv1d, nn.Conv2d)[dimensions - 1]
    if kind == "residual":
        stride = rng.choice([1, 1, 2])
        first = convolution(channels, 6, 3, stride, 1)
        size = rng.choice([1, 3, 5])
        body = nn.Sequential(first, nn.ReLU(), convolution(6, channels, size, padding="same"))
        side = convolution(channels, channels, 1, stride) if stride > 1 or bias else nn.Identity()
        return Residual(body, side)
    if kind == "pool":
        largest, mean, whole = (
            (nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d),
            (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
        )[dimensions - 1]
        window = each(2, 3, 4), each(1, 2, 3), each(0, 1)
        pools = [largest(2), largest(2), largest(*window), mean(*window), whole(1), nn.Flatten()]
        return rng.choice(pools)
    groups = rng.choice([g for g in (1, 1, 1, 2, channels) if channels % g == 0])
    stride = each(1, 1, 1, 2, 3)
    padding = "same" if max(stride) == 1 and rng.random() < 0.3 else each(0, 1, 1, 2, 4)
    size, dilation = each(1, 2, 3, 3, 5), each(1, 1, 2, 3)
    width = groups * max(1, min(width, 24) // groups)
    return convolution(channels, width, size, stride, padding, dilation, groups, bias)


def random_network(seed):
    """A network that the kernels take whole, and the shape of one example."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sides = [rng.choice([1, 2, 5, 7, 14, 17, 33]) for _ in range(rng.choice([0, 1, 2, 2, 2]))]
    shape = (rng.choice([1, 3, 16, 40] if sides else [1, 5, 16, 37, 900]), *sides)
    x, layers = torch.zeros(2, *shape), []
    first = (nn.Linear, nn.Conv1d, nn.Conv2d)[len(sides)]
    length = rng.randint(1, 8)
    while len(layers) < length or not any(isinstance(layer, first) for layer in layers):
        layer = _draw_layer(rng, x.shape).eval()
        if isinstance(layer, nn.Flatten) and not any(isinstance(m, first) for m in layers):
            continue
        if getattr(layer, "inplace", False) and not layers:
            continue
        try:
            x = layer(x)
        except RuntimeError:  # the window is larger than the image
            continue
        layers.append(layer)
    network = nn.Sequential(*layers, nn.Identity())
    return thin_out(network, rng.choice([0, 0.5, 0.8, 0.9, 0.98]), seed), shape


def runner_of(network, x):
    """The whole network as one run, whether or not that is the faster way."""
    sparse = sparse_copy(network, Example.of(x), lambda name, weight: True)
    (run,) = sparse.forward.runs
    return run.runner


def run_natively(runner, x, group=0):
    schedule, shape = runner.plan(x.shape, group)
    out = torch.full(shape, torch.nan)
    assert schedule.run(x, out, torch.get_num_threads())
    return out


def assert_equal_to_rounding(output, network, x):
    with torch.no_grad():
        exact = copy.deepcopy(network).double()(x.double())
    assert output.shape[-exact.ndim :] == exact.shape
    tolerance = 1e-5 * max(1, exact.abs().max().item())
    torch.testing.assert_close(output.double(), exact.expand_as(output), rtol=0, atol=tolerance)
