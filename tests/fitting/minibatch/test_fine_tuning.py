"""Fits that start from trained weights. A tolerance on an accuracy is three standard errors."""

import copy

import pytest
import torch
from torch import nn

from small_networks import accuracy, adamw, digits, fit, mlp, trained

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"temperature": 1}, {"sparsity": 0.5}], ids=str
)
def test_one_epoch_keeps_what_was_learned(options):
    train, test = digits()
    posterior = fit(trained(), train, epochs=1, **options)
    assert posterior.evaluate(test)["accuracy"] > accuracy(trained(), test) - 0.025


@pytest.mark.parametrize(
    ("initialise", "fresh_head", "unit", "options"),
    [
        (None, False, 1, {}),
        (None, True, 1, {}),
        (None, True, 1e3, {}),
        (None, True, 1, {"temperature": 1}),
        (None, True, 1, {"pretrained": "0"}),
        (nn.init.kaiming_normal_, True, 1, {}),
    ],
)
def test_a_long_run_on_few_examples_keeps_what_was_learned(initialise, fresh_head, unit, options):
    model = trained(initialise)
    model[0].weight.data /= unit
    if fresh_head:
        model[2].reset_parameters()
    (x, y), (test_x, test_y) = digits()
    posterior = fit(model, (unit * x[:100], y[:100]), epochs=1500, draws=20, **options)
    before, after = model[0].weight.detach(), posterior.mean()["0.weight"]
    if unit == 1:  # or it moves in standardised units, where a rare pixel weighs far less
        assert (after - before).norm() < (0.3 if "temperature" in options else 0.6) * before.norm()
    # From fresh weights, these examples give under 0.9.
    assert posterior.evaluate((unit * test_x, test_y))["accuracy"] > 0.9


def test_steps_are_shorter_where_the_loss_is_sharper():
    x = 1e3 * torch.randn(2000, 5)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
    with torch.no_grad():
        model[0].weight /= 1e3
        y = model(x) + 0.01 * torch.randn(2000, 1)
    assert fit(model, (x, y), "gaussian", epochs=3).evaluate((x, y))["rmse"] < 0.012


class Adapted(nn.Module):
    """LoRA on a frozen layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down, self.up = nn.Linear(64, 8, bias=False), nn.Linear(8, 64, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + 2 * self.up(self.down(x))


def test_four_epochs_of_lora_match_adamw():
    """The new task has the images transposed, which the frozen layer has never seen."""
    train, test = ((x.view(-1, 8, 8).mT.flatten(1), y) for x, y in digits())
    train = train[0][:384], train[1][:384]
    model = nn.Sequential(Adapted(trained()[0]), nn.ReLU(), nn.Linear(64, 10))
    rival = max(
        accuracy(adamw(copy.deepcopy(model), train, 96, lr, 16), test) for lr in (0.003, 0.01)
    )
    assert fit(model, train, epochs=4).evaluate(test)["accuracy"] > rival - 0.035 > 0.8


@pytest.fixture(scope="module")
def pruned():
    return fit(mlp(64, 10), digits().train, sparsity=0.8, epochs=10).sparse_model()


@pytest.mark.parametrize(
    "options", [{}, {"sparsity": 0.8, "chains": 2}, {"sparsity": 0.9}, {"temperature": 1}], ids=str
)
def test_old_zeros_are_kept(pruned, options):
    train, test = digits()
    posterior = fit(pruned, train, epochs=5, keep_zeros=True, **options)
    for name in ("0.weight", "2.weight"):
        old = pruned.get_parameter(name)
        assert not posterior.draws[name][..., old == 0].any()
        assert not torch.equal(posterior.mean()[name], old)
    assert posterior.evaluate(test)["accuracy"] > accuracy(pruned, test) - 0.03
    if options.get("sparsity") == 0.9:
        new = posterior.sparse_model()
        assert new[0].weight.count_nonzero() + new[2].weight.count_nonzero() == 473
        assert not new[0].weight[pruned[0].weight == 0].any()
