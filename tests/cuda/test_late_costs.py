"""The cost-driven order with losses on a GPU, which count a fixed number of steps late."""

import copy
import io
import pickle
from types import SimpleNamespace

import pytest
import torch

import softleap as sl
from softleap.optim import late_costs
from softleap.optim.late_costs import LAG

COSTS = [0.9**step for step in range(30)]


@pytest.fixture
def waits():
    """With no GPU, the numbers of the copies that have been waited for."""
    return []


@pytest.fixture
def loss_of(monkeypatch, waits):
    if torch.cuda.is_available():
        return lambda cost: torch.tensor(cost, dtype=torch.float64, device="cuda")
    copies = iter(range(1000))

    def record_event():
        number = next(copies)
        return SimpleNamespace(synchronize=lambda: waits.append(number))

    monkeypatch.setattr(late_costs, "is_late", lambda loss: True)
    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return lambda cost: torch.tensor(cost, dtype=torch.float64)


def make(**options):
    param = torch.ones(3)
    param.grad = torch.ones(3)
    return sl.IHLAdam([param], **options)


def orders(optimizer, losses):
    found = []
    for loss in losses:
        optimizer.step(loss=loss)
        found.append(optimizer.param_groups[0]["order"])
    return found


@pytest.mark.parametrize("sign", [1, -1], ids=["minimize", "maximize"])
def test_the_order_is_the_cpu_s_a_few_steps_later(loss_of, sign):
    prompt = orders(make(), COSTS)
    late = orders(make(maximize=sign < 0), [loss_of(sign * cost) for cost in COSTS])
    assert prompt[-LAG - 1] < prompt[0]
    assert late == [prompt[0]] * LAG + prompt[:-LAG]


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts the waits of a stand-in")
def test_a_step_waits_for_no_recent_copy(loss_of, waits):
    orders(make(), map(loss_of, COSTS))
    assert waits == list(range(len(COSTS) - LAG))


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = make()
    resumed.load_state_dict(torch.load(file, weights_only=True))
    return resumed


@pytest.mark.parametrize(
    "twin_of", [through_a_file, copy.deepcopy, lambda given: pickle.loads(pickle.dumps(given))]
)
def test_waiting_costs_are_kept_and_copying_changes_nothing(loss_of, twin_of):
    losses = list(map(loss_of, COSTS))
    wanted, optimizer = orders(make(), losses)[15:], make()
    orders(optimizer, losses[:15])
    assert orders(twin_of(optimizer), losses[15:]) == wanted == orders(optimizer, losses[15:])


def test_a_cost_on_the_host_catches_up(loss_of):
    optimizer = make()
    orders(optimizer, map(loss_of, COSTS[:15]))
    assert orders(through_a_file(optimizer), COSTS[15:]) == orders(make(), COSTS)[15:]


def test_a_step_that_fails_keeps_no_cost(loss_of):
    optimizer = make()
    orders(optimizer, map(loss_of, COSTS[:15]))
    before = optimizer.state_dict()["param_groups"]
    param = optimizer.param_groups[0]["params"][0]
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step(loss=loss_of(5.0))
    assert optimizer.state_dict()["param_groups"] == before
