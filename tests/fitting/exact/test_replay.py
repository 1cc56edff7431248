import pytest
import torch

from softleap.fitting.exact.replay import NotReplayableError, Recording

DATA = torch.arange(6.0).view(2, 3)


def accumulates(x):
    total = torch.zeros(3)
    total += x
    total[1:] *= x[0]
    return total


def overwrites_a_constant_after_using_it(x):
    factor = torch.ones(3)
    product = x * factor
    factor.mul_(2)
    return product + factor


def reshapes_in_place(x):
    table = DATA * x
    sums = table.sum(0)
    return table.t_().sum(0).sum() + sums


FUNCTIONS = [
    accumulates,
    overwrites_a_constant_after_using_it,
    reshapes_in_place,
    lambda x: (DATA @ x).sum() * 0.1 + 2,
    lambda x: x.view(3, 1).expand(3, 2),
    lambda x: x.sort().values - x.double().max(0).values.float(),
    lambda x: DATA[0][x.argsort()] + x[torch.tensor([True, False, False])],
    lambda x: torch.cat([x, torch.ones_like(x)]) * (DATA.sum().item() > 0),
    lambda x: (x > 0) * 3 * x.long(),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_replay_gives_what_a_call_would(function):
    x = torch.tensor([1.0, 2.0, 3.0])
    with Recording([x]) as recording:
        output = function(x)
    program = recording.program([output])
    for values in ([3.0, -1.0, 0.5], [-2.0, 7.0, 1.0]):
        x.copy_(torch.tensor(values))
        for call in program:
            call()
        assert torch.equal(output, function(x))


def test_views_constants_and_unused_results_cost_nothing():
    x = torch.ones(3)
    with Recording([x]) as recording:
        output = (DATA.exp().T.T @ x.view(3, 1)).T
        output.sum()
    assert len(recording.program([output])) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.rand(3),
        lambda x: x.add_(1),
    ],
)
def test_what_would_differ_on_other_inputs_is_refused(function):
    x = torch.ones(3)
    with Recording([x]) as recording:
        output = function(x)
    with pytest.raises(NotReplayableError):
        recording.program([output])
