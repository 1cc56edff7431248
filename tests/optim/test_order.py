import warnings

import numpy as np
import pytest
import torch

import softleap as sl

FALLING = np.exp(-np.arange(400) / 50)
STAGES = [(0.5, 0.95), (0.1, 0.8), (0.0, 0.5)]


def orders(alpha, costs, **options):
    optimizer = sl.IHLAdam([torch.zeros(1)], alpha=alpha, **options)
    seen = []
    for cost in costs:
        optimizer.step(loss=cost)
        seen.append(optimizer.param_groups[0]["order"])
    return np.array(seen)


def test_cost_order_falls_from_high_to_low():
    seen = orders(sl.CostOrder(0.95, 0.5), FALLING)
    assert seen[0] == 0.95
    assert 0.55 < seen[60] < 0.9
    assert seen[-1] == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_cost_order_ignores_the_costs_scale(scale):
    np.testing.assert_allclose(
        orders(sl.CostOrder(), scale * FALLING), orders(sl.CostOrder(), FALLING)
    )


@pytest.mark.parametrize("shift", [-1.0, -0.5, -1.2])
def test_cost_order_follows_a_cost_through_zero_and_below(shift):
    assert orders(sl.CostOrder(), FALLING + shift)[-1] < 0.7


def test_a_maximised_objective_counts_as_a_negative_cost():
    rising = orders(sl.CostOrder(), -FALLING, maximize=True)
    np.testing.assert_array_equal(rising, orders(sl.CostOrder(), FALLING))


@pytest.mark.parametrize("alpha", [sl.CostOrder(), sl.StagedOrder(STAGES)], ids=["cost", "staged"])
def test_noise_cannot_make_the_order_chatter(alpha):
    noisy = FALLING * np.random.default_rng(0).lognormal(0, 0.5, len(FALLING))
    seen = orders(alpha, noisy)
    assert (np.diff(seen) <= 0).all() and seen[-1] < 0.65


@pytest.mark.parametrize("level", [0.0, 5.0, -5.0])
def test_noise_alone_leaves_the_order_high(level):
    assert orders(sl.CostOrder(), np.random.default_rng(0).normal(level, 0.3, 2000))[-1] > 0.8


def test_stages_come_in_turn_however_they_are_listed():
    seen = orders(sl.StagedOrder(reversed(STAGES)), FALLING)
    assert list(dict.fromkeys(seen)) == [0.95, 0.8, 0.5]


def test_costs_that_are_not_finite_are_skipped():
    spoiled = [*FALLING[:30], float("nan"), float("inf"), *FALLING[30:]]
    assert orders(None, spoiled)[-1] == orders(None, FALLING)[-1]


def test_observe_and_tensors_and_closures_all_give_the_cost():
    by_observe, by_closure = (sl.IHLAdam([torch.zeros(1)]) for _ in range(2))
    for cost in torch.tensor(FALLING[:50]):
        by_observe.observe(cost.reshape(1))
        by_observe.step()
        by_closure.step(cost.clone)
    wanted = orders(None, FALLING[:50])[-1]
    assert by_observe.param_groups[0]["order"] == by_closure.param_groups[0]["order"] == wanted


def test_a_group_added_later_joins_the_schedule():
    optimizer = sl.IHLAdam([torch.zeros(1)])
    for cost in FALLING:
        optimizer.step(loss=cost)
    optimizer.add_param_group({"params": [torch.zeros(1)]})
    assert optimizer.param_groups[1]["order"] == optimizer.param_groups[0]["order"] < 0.61


@pytest.mark.parametrize(("alpha", "count"), [(None, 0), (0.8, 0), (sl.CostOrder(), 1)])
def test_only_a_chosen_schedule_warns_of_bare_steps_and_only_once(alpha, count):
    optimizer = sl.IHLAdam([torch.zeros(1)], alpha=alpha)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
        optimizer.step()
    assert [warning.filename for warning in caught] == [__file__] * count


@pytest.mark.parametrize(
    "make",
    [
        lambda: sl.CostOrder(0.5, 0.9),
        lambda: sl.CostOrder(1.1),
        lambda: sl.StagedOrder([]),
        lambda: sl.StagedOrder([(1.0, 0.0)]),
        lambda: sl.StagedOrder([(1.0, 0.9), (1.0, 0.8)]),
    ],
)
def test_bad_schedules_are_refused(make):
    with pytest.raises(ValueError, match=r"must|needs|same threshold"):
        make()


def test_a_step_takes_the_mean_of_the_observed_costs_once_and_prefers_loss():
    optimizer = sl.IHLAdam([torch.zeros(1)])
    (group,) = optimizer.param_groups
    for cost in (1.0, torch.tensor(3.0, requires_grad=True), np.float32(8.0)):
        optimizer.observe(cost)
    optimizer.step(lambda: 100.0)
    optimizer.step()
    assert group["cost"][:2] == (1, 4.0)
    optimizer.observe(100.0)
    optimizer.step(loss=6.0)
    optimizer.step()
    assert group["cost"][:2] == (2, 5.0)


def test_an_observed_cost_waits_in_a_checkpoint():
    source, twin = (sl.IHLAdam([torch.zeros(1)]) for _ in range(2))
    source.observe(3.0)
    twin.load_state_dict(source.state_dict())
    twin.step()
    assert twin.param_groups[0]["cost"][:2] == (1, 3.0)


@pytest.mark.parametrize("give", [sl.IHLAdam.observe, lambda self, loss: self.step(loss=loss)])
def test_a_loss_per_example_is_refused(give):
    with pytest.raises(ValueError, match=r"one number, not of shape \(2,\)"):
        give(sl.IHLAdam([torch.zeros(1)]), torch.ones(2))
