"""Whatever the module is, its compressed copy computes the same."""

import copy
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import softleap as sl
from sparse_cases import assert_equal_to_rounding, random_network, thin_out

pytestmark = [
    pytest.mark.filterwarnings("error:the module computes something else"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


def kernels(fast):
    """The last column of the printed table, by layer."""
    rows = [line.split(None, 4) for line in repr(fast).splitlines()[2:-1]]
    return {row[0]: row[4] for row in rows}


def all_fused(fast):
    return all(kernel.endswith("fused") for kernel in kernels(fast).values())


class Written(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.other, self.head = nn.Conv2d(3, 3, 1), nn.Linear(48, 5)
        self.relu, self.body, self.calls = nn.ReLU(inplace=True), body, 0
        thin_out(self, 0.5)

    def forward(self, x, *args, **kwargs):
        return self.body(self, x, *args, **kwargs)


@given(st.integers(0, 2**31), st.integers(0, 40))
def test_any_network_at_any_batch_size(seed, examples):
    network, shape = random_network(seed)
    fast = sl.compress(network, torch.randn(2, *shape))
    x = torch.randn(examples, *shape)
    if examples:
        assert_equal_to_rounding(fast(x), network, x)
    else:
        assert fast(x).shape == network(x).shape


def test_images_of_other_sizes_and_layouts():
    network = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
    fast = sl.compress(thin_out(network, 0.8), torch.randn(1, 3, 8, 8))
    for side in [*range(1, 14), 8]:
        x = torch.randn(2, 3, side, 21 - side)
        for form in (x, x.mT, x[0], x[:1].expand(3, -1, -1, -1), x[..., ::2]):
            assert_equal_to_rounding(fast(form), network, form)
    x = x.contiguous(memory_format=torch.channels_last)
    assert_equal_to_rounding(fast(x), network, x)
    assert fast(x).stride() == network(x).stride() and all_fused(fast)


@pytest.mark.parametrize("shape", [(6,), (3, 6), (2, 6, 6), (2, 6, 3, 6)], ids=str)
def test_linear_layers_take_any_rank(shape):
    plain = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6))
    x = torch.randn(shape)
    # With three dimensions BatchNorm scales the second, so it cannot be folded into the last.
    with_norm = [nn.Sequential(*plain, nn.BatchNorm1d(6))] if len(shape) in (2, 3) else []
    for network in (plain, *with_norm):
        fast = sl.compress(thin_out(network, 0.5), torch.randn(2, 6))
        assert_equal_to_rounding(fast(x), network, x)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    layer = nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2), padding_mode=mode)
    network, x = thin_out(nn.Sequential(layer, nn.ReLU()), 0.6), torch.randn(3, 2, 6, 7)
    fast = sl.compress(network, x)
    assert_equal_to_rounding(fast(x), network, x)
    assert kernels(fast)["0"].startswith("sparse, ")


def functional_style(m, x):
    y = functional.max_pool2d(functional.relu(m.norm(m.conv(x))), 3, 1, 1)
    y = m.relu(m.other(y))
    y = m.conv(y)
    y += x
    y = functional.dropout(torch.tanh(y), 0.5, m.training)
    return functional.log_softmax(m.head(y.view(y.size(0), -1)), dim=1)


def overwrites_an_alias(m, x):
    y = m.conv(x)
    alias = y
    y += m.other(x)
    return m.other(alias) + y


def overwrites_through_a_view(m, x):
    y = m.conv(x)
    m.relu(y.flatten(1))
    return m.other(y)


def reads_before_the_activation(m, x):
    y = m.conv(x)
    return m.other(y.relu()) + m.norm(y)


def looks_at_types(m, x):
    for layer in (m.conv, m.norm, m.other):
        x = layer(x).tanh() if isinstance(layer, nn.Conv2d) else layer(x)
    return x.relu() if isinstance(x, torch.Tensor) else x


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (functional_style, True),
        (lambda m, x: m.head(m.other(m.conv(x)).view(-1, 48)), True),
        (lambda m, x: m.conv(x).view(-1, 24).relu(), False),
        (lambda m, x: m.conv(x) + functional.adaptive_avg_pool2d(m.other(x), 1), False),
        (lambda m, x: m.other(m.relu(x)) + x, False),
        (lambda m, x: m.other(m.conv(x)) if x.sum() > 0 else m.conv(x), False),
        (lambda m, x: functional.conv2d(x, m.conv.weight.flip(2)) * m.head.weight.sum(), False),
        (overwrites_an_alias, False),
        (overwrites_through_a_view, False),
        (reads_before_the_activation, False),
        (looks_at_types, False),
    ],
)
def test_written_forwards(body, fused):
    network = Written(body)
    fast = sl.compress(network, torch.randn(2, 3, 4, 4))
    for x in (torch.randn(5, 3, 4, 4) + 1, torch.randn(5, 3, 4, 4) - 1):
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close(fast(ours), network(theirs))
        assert torch.equal(ours, theirs)
    assert all_fused(fast) or not fused


def test_arguments_unlike_the_example():
    def body(m, x, scale=None, *, both=False):
        y = m.other(m.conv(x).relu())
        y = y if scale is None else y * scale
        return {"y": y, "x": x} if both else y

    network, x = Written(body), torch.randn(2, 3, 4, 4)
    for example in (x, (x, x), {"x": x, "both": True}):
        fast = sl.compress(network, example)
        for args, kwargs in [((x,), {}), ((x, x), {}), ((x, None), {}), ((x, 3), {"both": True})]:
            torch.testing.assert_close(fast(*args, **kwargs), network(*args, **kwargs))


def test_a_forward_with_a_memory_or_dice_keeps_them():
    def counts(m, x):
        m.calls += 1
        return m.conv(x).relu() * m.calls

    network, x = Written(counts), torch.randn(2, 3, 4, 4)
    fast = sl.compress(network, x)
    for _ in range(3):
        torch.testing.assert_close(fast(x), network(x))
    rarely = Written(lambda m, x: m.conv(x).relu() * (random.random() < 0.9))
    random.seed(0)
    fast = sl.compress(rarely, x)
    assert {bool(fast(x).any()) for _ in range(200)} == {True, False}


def test_a_branch_that_the_trace_misses_and_the_example_does_not_show():
    def body(m, x):
        y = m.other(m.conv(x).relu())
        return y.clamp(-50, 50) if torch.is_tensor(y) else y

    network, x = Written(body), torch.randn(2, 3, 4, 4)
    assert sl.compress(network, x)(1e5 * x).abs().max() == network(1e5 * x).abs().max() == 50


def test_a_part_that_cannot_be_traced_does_not_spoil_the_rest():
    branching = Written(lambda m, x: m.conv(x) if x.sum() > 0 else -x)
    network = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), branching, nn.Conv2d(3, 3, 1), nn.Tanh())
    x = torch.rand(2, 3, 6, 6)
    fast = sl.compress(thin_out(network, 0.3), x)
    assert_equal_to_rounding(fast(x), network, x)
    assert kernels(fast)["0"].endswith("fused") and kernels(fast)["3"].endswith("fused")


@pytest.mark.parametrize("hooked", ["", "0", "0.0", "0.1"])
def test_hooks_still_run(hooked):
    network = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 2), nn.Tanh())
    network.get_submodule(hooked).register_forward_hook(lambda module, args, y: y + len(y))
    fast, x = sl.compress(thin_out(network, 0.5), torch.randn(1, 4)), torch.randn(3, 4)
    torch.testing.assert_close(fast(x), network(x))
    fast.register_forward_hook(lambda module, args, y: -y)
    torch.testing.assert_close(fast(x), -network(x))


def test_a_class_with_its_own_call_keeps_it():
    class Scaled(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x) * len(x)

    network, x = Scaled(nn.Linear(4, 4), nn.ReLU()), torch.randn(3, 4)
    torch.testing.assert_close(sl.compress(network, x[:1])(x), network(x))


def test_a_module_that_sparse_layers_would_change_stays_in_pytorch():
    network = Written(lambda m, x: m.conv(x) + (type(m.conv) is nn.Conv2d))
    x = torch.randn(2, 3, 4, 4)
    with pytest.warns(UserWarning, match="all of it stays in PyTorch"):
        fast = sl.compress(network, x)
    assert torch.equal(fast(x), network(x))


def test_masks_parametrizations_and_ties_and_the_module_is_left_alone():
    network = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.Dropout())
    network[2].weight = network[0].weight
    prune.l1_unstructured(network[0], "weight", 0.75)
    prune.l1_unstructured(network[0], "bias", 0.5)
    parametrizations.weight_norm(network[1])
    with torch.no_grad():
        network[0].weight_orig.mul_(2)  # the masked weight is stale until the next pass
    before, x = copy.deepcopy(network.state_dict()), torch.randn(3, 8)
    fast = sl.compress(network, x)
    assert network.training and prune.is_pruned(network)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(fast(x), network.eval()(x))
    assert all_fused(fast) and "75.0%" in repr(fast)


def test_attention_reads_its_layers_weights():
    layer = thin_out(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 0.8)
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(sl.compress(layer, x)(x[:, :3]), layer(x[:, :3]))


def test_a_large_dense_layer_stays_in_pytorch():
    network = nn.Sequential(nn.Linear(300, 300), nn.ReLU(), thin_out(nn.Linear(300, 300), 0.9))
    x = torch.randn(64, 300)
    fast = sl.compress(network, x)
    assert_equal_to_rounding(fast(x), network, x)
    assert kernels(fast)["0"] == "PyTorch" and kernels(fast)["2"].startswith("sparse")


def test_weights_that_are_not_finite_give_what_pytorch_gives():
    network = thin_out(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)), 0.5)
    with torch.no_grad():
        network[0].weight[1, 1] = torch.nan
    x = torch.randn(3, 4)
    assert sl.compress(network, x)(x).isnan().all() and network(x).isnan().all()


@pytest.mark.parametrize(
    ("module", "example", "error", "message"),
    [
        (len, torch.ones(2), TypeError, "must be a torch.nn.Module"),
        (nn.Linear(2, 2), [1.0, 2.0], TypeError, "example must be a tensor"),
        (nn.Linear(2, 2).double(), torch.ones(2), TypeError, "weight is torch.float64"),
        (nn.Linear(2, 2, device="meta"), torch.ones(2), TypeError, "on meta"),
        (nn.LazyLinear(2), torch.ones(2), ValueError, "no values yet"),
        (nn.Linear(2, 2), torch.ones(3), RuntimeError, "failed on the example"),
    ],
)
def test_refusals(module, example, error, message):
    with pytest.raises(error, match=message):
        sl.compress(module, example)
