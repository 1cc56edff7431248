"""What is the minibatch sampler's own. tests/contract has what all optimizers share."""

import numpy as np
import pytest
import torch
from torch import nn

import softleap as sl
from softleap.optim import pruning
from softleap.optim.stochastic_nshmc import PRUNE_EVERY

each_backend = pytest.mark.parametrize("backend", ["native", "reference"])


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pull(sampler, targets, steps):
    """Steps on the bowl whose floor is at the targets, with noisy gradients."""
    params = [param for group in sampler.param_groups for param in group["params"]]
    rng = np.random.default_rng(0)
    for _ in range(steps):
        for param, target in zip(params, targets, strict=True):
            noise = torch.from_numpy(rng.normal(0, 0.1, param.shape))
            param.grad = (param.detach() - target + noise).to(param.dtype)
        sampler.step()


def pruner(params, sparsity=0.9, **options):
    options = {"temperature": 0, "warmup": 64, "num_data": 1000, "seed": 0, **options}
    return sl.StochasticNSHMC(params, sparsity=sparsity, **options)


def kept(*tensors):
    return sum(int(tensor.count_nonzero()) for tensor in tensors)


def test_at_temperature_zero_it_finds_the_mode_whatever_the_seed():
    results = []
    for seed in (0, 1):
        weight = torch.zeros(3)
        sampler = sl.StochasticNSHMC(
            [weight], 0.01, num_data=4, prior=sl.Normal(1), temperature=0, seed=seed
        )
        for _ in range(500):
            weight.grad = weight - torch.tensor([1.0, -0.5, 0.0])
            sampler.step()
        results.append(weight)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], torch.tensor([0.8, -0.4, 0.0]), rtol=0, atol=1e-3)


@each_backend
def test_each_decay_acts_on_its_own_tensors_as_adamw_does(backend):
    ours, theirs = ([nn.Parameter(randn(4, 4)), nn.Parameter(randn(4))] for _ in range(2))
    sampler = pruner(
        ours, 0.0, lr=0.1, prior=sl.Flat(), prune_decay=0.5, weight_decay=2.0, backend=backend
    )
    groups = [{"params": [p], "weight_decay": d} for p, d in zip(theirs, (0.5, 2.0), strict=True)]
    for params, optimizer in ((ours, sampler), (theirs, torch.optim.AdamW(groups, 0.1))):
        for _ in range(5):
            for param in params:
                param.grad = torch.zeros_like(param)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_layer_that_cannot_fill_its_share_leaves_the_rest_whole():
    empty, full = torch.zeros(100, 100), randn(10, 10)
    sampler = pruner([empty, full], 0.5, ramp=(0, 0), prior=sl.Flat())
    empty.grad, full.grad = torch.zeros_like(empty), torch.ones_like(full)
    sampler.step()
    sampler.prune()
    assert (kept(empty), kept(full)) == (0, 100)


def test_the_default_prior_lets_a_layer_of_zeros_grow():
    weight, target = torch.zeros(40, 100), 0.3 * randn(40, 100)
    sampler = sl.StochasticNSHMC([weight], num_data=1000, seed=0)
    pull(sampler, [target], 1100)
    assert (weight - target).std() < 0.1
    (spread, _), = sampler.param_groups[0]["inferred"]  # fmt: skip
    assert spread == pytest.approx(float(target.abs().mean()), rel=0.1)


def test_the_preconditioner_freezes_but_a_waking_unit_takes_bounded_steps():
    weight = torch.zeros(2)
    sampler = sl.StochasticNSHMC([weight], num_data=1e6, prior=sl.Flat(), temperature=0, warmup=5)
    for gradient in [[1.0, 0.0]] * 5 + [[3.0, 1.0]] * 10:
        weight.grad = torch.tensor(gradient)
        sampler.step()
    torch.testing.assert_close(sampler.state[weight]["grad_rms"], torch.tensor([1, 1 / 30]))
    assert -10 * 30 * 3e-3 < weight[1] < 0


def test_max_heat_keeps_noisy_gradients_from_widening_the_posterior():
    def variance(max_heat):
        weight = torch.zeros(2000)
        options = {"num_data": 100, "prior": sl.Flat(), "max_heat": max_heat, "seed": 0}
        sampler = sl.StochasticNSHMC([weight], lr=0.1, **options)
        for step in range(600):
            weight.grad = 10 * weight + randn(2000, seed=step)
            sampler.step()
        return float(weight.var()) * 100 * 10

    assert variance(None) > 5
    assert variance(0.2) == pytest.approx(1.2, abs=4 * 1.2 * (2 / 2000) ** 0.5)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_sparsity_ramps_up_and_is_met_exactly(backend, dtype):
    targets = [randn(50, 40), randn(10, 50, seed=1), randn(50)]
    *matrices, bias = params = [target.to(dtype, copy=True) for target in targets]
    sampler = pruner(params, ramp=(0, 64), backend=backend)
    pull(sampler, targets, 32)
    assert kept(*matrices) == pytest.approx(2500 * 0.1 ** (3 / 4), rel=0.02)
    pull(sampler, targets, 40)
    sampler.prune()
    assert (kept(*matrices), kept(bias)) == (250, 50)


def test_groups_with_one_sparsity_share_a_budget_and_others_do_not():
    targets = [3 * randn(30, 30), randn(30, 30, seed=1), randn(900), randn(30, 30, seed=2)]
    large, small, vector, dense = params = [target.clone() for target in targets]
    options = [{}, {}, {"sparsity": 0.5, "prune_vectors": True}, {"sparsity": None}]
    sampler = pruner([{"params": [p], **o} for p, o in zip(params, options, strict=True)])
    pull(sampler, targets, 64)
    sampler.prune()
    assert (kept(large, small), kept(vector), kept(dense)) == (180, 450, 900)
    assert kept(large) > 3 * kept(small)


@pytest.mark.parametrize("sparsity", [0.5, 0.99, 0.9985])
def test_no_layer_is_pruned_to_nothing(sparsity):
    targets = [100 * randn(40, 40), 1e-6 * randn(20, 20), torch.zeros(2, 2)]
    params = [target.clone() for target in targets]
    sampler = pruner(params, sparsity, lr=1e-5)
    pull(sampler, targets, 70)
    sampler.prune()
    assert min(map(kept, params)) > 0
    assert kept(*params) == pruning.weights_kept(2004, sparsity)


def test_a_pruned_weight_grows_back_when_it_is_needed():
    target = torch.zeros(10, 10)
    target[0] = 1
    weight = target.clone()
    sampler = pruner([weight], lr=0.03, warmup=1000, ramp=(0, 16))
    pull(sampler, [target], 48)
    assert kept(weight[1]) == 0
    pull(sampler, [target.roll(1, 0)], 400)
    sampler.prune()
    assert kept(weight[1]) == kept(weight) == 10


@each_backend
@pytest.mark.parametrize("options", [{"sparsity": 0.9}, {"prior": sl.SpikeSlab(1, 0.5)}], ids=str)
def test_weights_that_the_user_changes_are_taken_up(backend, options):
    weight, new = randn(20, 20), randn(20, 20, seed=1)
    new[0] = 0
    sampler = pruner([weight], **{"sparsity": None, **options}, backend=backend)
    pull(sampler, [randn(20, 20)], 65)
    weight.copy_(new)
    sampler.param_groups[0]["lr"] = 1e-16
    weight.grad.zero_()
    sampler.step()
    torch.testing.assert_close(weight, new, rtol=0, atol=1e-3)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 0.0, 1.0])
def test_the_search_ends_on_ties_and_on_values_that_are_not_finite(bad):
    weight = torch.full((20, 20), bad)
    weight.grad = torch.zeros(20, 20)
    sampler = pruner([weight], warmup=0, prior=sl.Flat())
    sampler.step()
    sampler.prune()
    assert np.isfinite(sampler.param_groups[0]["cutoffs"]).all()
    assert bad != 1 or (weight != 0).all()  # a tie keeps the layer rather than emptying it


def test_following_the_cutoff_takes_a_few_counts_and_only_on_some_steps(monkeypatch):
    weight = randn(200, 200)
    sampler = pruner([weight], temperature=0.01, prior=sl.Laplace(1))
    pull(sampler, [randn(200, 200)], 96)
    steps, count = [], pruning.row_sums

    def watched(*arguments):
        steps.append(sampler.param_groups[0]["steps"])
        return count(*arguments)

    monkeypatch.setattr(pruning, "row_sums", watched)
    pull(sampler, [randn(200, 200)], 4 * PRUNE_EVERY)
    assert sorted(set(steps)) == [96 + PRUNE_EVERY * k for k in (1, 2, 3, 4)]
    assert len(steps) <= 4 * 8


def test_the_flat_kernel_is_the_optimizers_step():
    prior, grad = sl.SpikeSlab(0.5, 0.5), randn(100, seed=1)
    weight, state = randn(100).numpy(), np.zeros((3, 100), np.float32)
    param = nn.Parameter(randn(100))
    param.grad = grad
    sampler = sl.StochasticNSHMC([param], num_data=50, prior=prior, seed=3)
    for step in (1, 2, 3):
        sampler.step()
        sl.kernels.stochastic_step_(
            weight, grad.numpy(), *state, step=step, num_data=50, prior=prior, seed=3
        )
    np.testing.assert_array_equal(weight, param.detach())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_data": None}, "needs num_data"),
        ({"num_data": 0}, "num_data"),
        ({"temperature": -1}, "temperature"),
        ({"sparsity": 1.0}, "sparsity"),
        ({"warmup": 0.5}, "warmup"),
        ({"ramp": (5, 2)}, "ramp"),
        ({"sparsity": 0.5, "prior": sl.SpikeSlab(1, 0.5)}, "inclusion"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sl.StochasticNSHMC([torch.zeros(2, 2)], **{"num_data": 10, **options})
