"""The sparse kernels on another machine, under qemu-user. Run by ``make cross``."""

import os
import struct
import subprocess

import pytest
import torch

from softleap.compression.lowering import Lowered
from sparse_cases import assert_equal_to_rounding, random_network, runner_of

pytestmark = [pytest.mark.cross, pytest.mark.filterwarnings("ignore:Using padding='same'")]


@pytest.fixture(scope="module")
def process():
    command = f"{os.environ['SOFTLEAP_RUNNER']}_sparse".split()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().decode().strip() == os.environ["SOFTLEAP_RUNNER_ISA"]
        yield process


@pytest.mark.parametrize("group", [1, 64])
@pytest.mark.parametrize("seed", range(80))
def test_parity(process, seed, group):
    network, shape = random_network(seed)
    x = torch.randn(5 if len(shape) > 1 else 37, *shape)
    lowered = Lowered(runner_of(network, x).stages, x.ndim)
    send = process.stdin.write
    send(struct.pack("6i", len(lowered.layers), group, *lowered.native_shape(x.shape)))
    for layer in lowered.layers:
        numbers = layer.kind, layer.input, layer.residual, layer.groups, layer.columns
        sizes = len(layer.weights), len(layer.bias)
        send(struct.pack("18i2f", *numbers, *sizes, *layer.y, *layer.x, *layer.activation))
        send(layer.positions.tobytes() + layer.weights.tobytes() + layer.bias.tobytes())
    send(x.numpy().tobytes())
    process.stdin.flush()
    output = torch.empty(network(x).shape)
    assert process.stdout.readinto(output.numpy()) == output.nbytes
    assert_equal_to_rounding(output, network, x)
