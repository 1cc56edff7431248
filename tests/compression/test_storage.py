import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import softleap as sl
from softleap._support import files
from softleap.compression import gaps
from sparse_cases import random_network, thin_out


def build(activation=nn.ReLU, width=200):
    return nn.Sequential(nn.Linear(300, width), activation(), nn.Linear(width, 10))


@pytest.fixture
def path(tmp_path):
    sl.compress(thin_out(build(), 0.9), torch.randn(2, 300)).save(tmp_path / "fast")
    return tmp_path / "fast"


@given(st.sets(st.integers(0, 1500) | st.sampled_from([254, 255, 256, 510, 511]), max_size=12))
def test_gaps_give_the_positions_back(positions):
    coded = gaps.encode(np.array(sorted(positions), np.int32))
    assert gaps.decode(coded, len(positions), 1501).tolist() == sorted(positions)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(12))
def test_a_loaded_module_gives_the_same_bits(tmp_path, seed):
    network, shape = random_network(seed)
    x = torch.randn(3, *shape)
    fast = sl.compress(network, x)
    fast.save(tmp_path / "fast")
    for tensor in network.state_dict().values():
        tensor.fill_(7)
    loaded = sl.load(tmp_path / "fast", network)
    assert torch.equal(loaded(x), fast(x)) and repr(loaded) == repr(fast)
    assert all(tensor.eq(7).all() for tensor in network.state_dict().values())


def test_a_tenth_of_the_weights_take_under_a_seventh_of_the_bytes(tmp_path):
    network = build()
    save_file(network.state_dict(), tmp_path / "dense")
    for layer in network[::2]:
        prune.l1_unstructured(layer, "weight", 0.9)
    x = torch.randn(2, 300)
    sl.compress(network, x).save(tmp_path / "fast")
    assert (tmp_path / "fast").stat().st_size < (tmp_path / "dense").stat().st_size / 7
    assert x[0, :4].numpy().tobytes() not in (tmp_path / "fast").read_bytes()
    for architecture in (network, build()):
        torch.testing.assert_close(sl.load(tmp_path / "fast", architecture)(x), network(x))


def test_tokens_and_tied_weights(tmp_path):
    def tied():
        network = nn.Sequential(nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 50))
        network[2].weight = network[0].weight
        return network

    network, tokens = thin_out(tied(), 0.7), torch.randint(50, (2, 6))
    sl.compress(network, tokens).save(tmp_path / "fast")
    torch.testing.assert_close(sl.load(tmp_path / "fast", tied())(tokens), network(tokens))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build(nn.Tanh), "computes something else"),
        (build(width=201), r"0.weight is \(201, 300\) here"),
        (build()[:2], "2 is no linear"),
        (build().append(nn.LayerNorm(10)), "absent there"),
    ],
)
def test_another_architecture_is_refused(path, model, message):
    with pytest.raises(ValueError, match=f"another architecture: .*{message}"):
        sl.load(path, model)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gaps/0.weight", lambda t: torch.full_like(t, 254)),
        ("gaps/0.weight", lambda t: t[:-1]),
        ("gaps/0.weight", lambda t: -t.int()),
        ("values/0.weight", lambda t: t[:-1]),
        ("values/0.weight", lambda t: t.double()),
        ("dense/0.bias", lambda t: t[:-1]),
    ],
)
def test_wrong_contents_under_a_right_checksum_are_refused(path, name, change):
    tensors, header = files.read(path, "compressed", 1)
    files.write(path, "compressed", 1, tensors | {name: change(tensors[name])}, header)
    with pytest.raises(ValueError, match="damaged"):
        sl.load(path, build())


def test_a_damaged_file_is_refused(path):
    content = path.read_bytes()
    for damaged in (content[:-9], content[:-900] + bytes(900)):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            sl.load(path, build())
