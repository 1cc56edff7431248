"""NSHMC as a user meets it: its interface, its state, and the ways a closure goes wrong."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import softleap as sl


class Case:
    def __init__(self, *middle, **options):
        torch.manual_seed(0)
        self.x, self.y = torch.randn(20, 3), torch.randn(20, 1)
        self.model = nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 1))
        defaults = {"warmup": 20, "max_leapfrog_steps": 8, "seed": 0}
        self.sampler = sl.NSHMC(self.model.named_parameters(), **{**defaults, **options})
        self.calls = 0

    def closure(self):
        self.calls += 1
        self.model.zero_grad()
        loss = functional.mse_loss(self.model(self.x), self.y, reduction="sum")
        loss.backward()
        return loss

    @property
    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.model.parameters()])

    def run(self, count, closure=None):
        for _ in range(count):
            self.sampler.step(closure or self.closure)
        return self.weights


def test_a_transition_takes_one_gradient_per_leapfrog_step_and_one_at_its_start():
    case = Case(leapfrog_steps=7)
    case.run(1)
    case.calls = 0
    case.run(30)
    assert case.calls == 30 * (7 + 1)


def test_step_returns_the_loss_of_the_draw():
    case, decisions = Case(), set()
    for _ in range(30):
        assert case.sampler.step(case.closure) == case.closure()
        decisions.add(case.sampler.info.accepted)
    assert decisions == {True, False}


def test_tuning_is_frozen_after_warm_up_and_the_length_is_jittered():
    case, infos = Case(), []
    case.run(20)
    assert case.sampler.info.warming_up
    before = copy.deepcopy(case.sampler.state_dict())
    for _ in range(20):
        case.run(1)
        infos.append(case.sampler.info)
    after = case.sampler.state_dict()
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)
    for key in ("tuning", "mean_steps"):
        assert after["param_groups"][0][key] == before["param_groups"][0][key]
    assert {(info.warming_up, info.step_size) for info in infos} == {(False, infos[0].step_size)}
    assert {info.leapfrog_steps for info in infos} <= set(range(1, 9))
    assert len({info.leapfrog_steps for info in infos}) > 2


@pytest.mark.parametrize("pause", [0, 9, 25])
@pytest.mark.parametrize(
    "options",
    [{}, {"prior": sl.SpikeSlab()}, {"force": "frozen"}],
    ids=["laplace", "spike", "frozen"],
)
def test_checkpoints_and_copies_resume_bit_identically(options, pause):
    original = Case(**options)
    original.run(pause)
    file = io.BytesIO()
    torch.save((original.model.state_dict(), original.sampler.state_dict()), file)
    copied, loaded = copy.deepcopy(original), Case(seed=5, warmup=3)
    loaded.run(2)
    file.seek(0)
    model_state, sampler_state = torch.load(file, weights_only=True)
    loaded.model.load_state_dict(model_state)
    loaded.sampler.load_state_dict(sampler_state)
    expected = original.run(15)
    assert torch.equal(loaded.run(15), expected)
    assert torch.equal(copied.run(15), expected)


def test_seeds():
    assert torch.equal(Case(seed=1).run(5), Case(seed=1).run(5))
    assert not torch.equal(Case(seed=1).run(5), Case(seed=2).run(5))
    assert torch.equal(Case(seed=None).run(5), Case(seed=None).run(5))  # after torch.manual_seed
    params = [torch.zeros(1, requires_grad=True)]
    assert len({sl.NSHMC(params).param_groups[0]["seed"] for _ in range(3)}) == 3


@pytest.mark.parametrize("prior", [sl.Laplace(), sl.SpikeSlab(), sl.DoublePareto(1, 2)], ids=str)
def test_the_reference_back_end_takes_the_same_steps(prior):
    cases = [Case(prior=prior, step_size=0.02, backend=name) for name in ("native", "reference")]
    start = cases[0].weights
    torch.testing.assert_close(cases[0].run(4), cases[1].run(4), atol=1e-4, rtol=0)
    assert (cases[0].weights - start).abs().max() > 0.05


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("prior", [sl.Laplace(), sl.SpikeSlab()], ids=str)
def test_a_non_finite_energy_is_rejected_exactly_and_warm_up_recovers(prior, bad):
    case = Case(prior=prior, warmup=150)
    start = case.run(3)

    def broken():
        loss = case.closure()
        for param in case.model.parameters():
            param.grad.fill_(bad)
        return loss.detach() + bad

    with pytest.warns(RuntimeWarning, match="rejected 50 .* not finite"):
        assert torch.equal(case.run(60, broken), start)
    info = case.sampler.info
    assert (info.accepted, info.divergent, info.accept_prob) == (False, True, 0)
    assert info.step_size > 1e-13
    assert (case.run(100) - start).abs().max() > 0.1


def test_a_step_size_that_is_never_accepted_is_reported():
    with pytest.warns(RuntimeWarning, match="step_size=50 is too large"):
        Case(step_size=50).run(50)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at_call", [1, 3, 5])
def test_an_exception_restores_the_parameters_and_the_chain_goes_on(error, at_call):
    case = Case(prior=sl.SpikeSlab(), leapfrog_steps=4)
    start, case.calls = case.run(5), 0

    def failing():
        if case.calls + 1 == at_call:
            raise error
        return case.closure()

    with pytest.raises(error):
        case.run(1, failing)
    assert torch.equal(case.weights, start)
    assert not torch.equal(case.run(10), start)


def test_a_closure_that_objects_to_an_overflow_only_rejects_the_proposal():
    case = Case(step_size=1e6, leapfrog_steps=30)

    def validating():
        loss = -torch.distributions.Normal(case.model(case.x), 1.0).log_prob(case.y).sum()
        loss.backward()
        return loss

    start = case.weights
    assert torch.equal(case.run(2, validating), start)
    assert case.sampler.info.divergent


def test_dropout_is_refused_at_once_and_when_switched_on_later():
    case = Case(nn.Dropout())
    start = case.weights
    with pytest.raises(ValueError, match="not deterministic"):
        case.run(1)
    assert torch.equal(case.weights, start)
    case.model.eval()
    case.run(5)
    case.model.train()
    with pytest.raises(ValueError, match="not deterministic"):
        case.run(2)


def test_shuffling_is_refused_only_if_it_changes_the_loss():
    case = Case(nn.BatchNorm1d(4))

    def shuffled(rows):
        batches = torch.randperm(20).split(rows)
        loss = sum((case.model(case.x[i]) - case.y[i]).square().sum() for i in batches)
        loss.backward()
        return loss

    case.run(10, lambda: shuffled(20))
    with pytest.raises(ValueError, match="not deterministic"):
        case.run(2, lambda: shuffled(5))


@pytest.mark.parametrize(
    "loss_of",
    [
        functional.mse_loss,
        lambda output, y: (output - y).square().mean(),
        lambda output, y: (output - y).square().mean(0),
        lambda output, y: functional.binary_cross_entropy_with_logits(output, y.sigmoid()),
        lambda output, y: functional.cross_entropy(output.expand(-1, 2), (y[:, 0] > 0).long()),
    ],
)
def test_a_mean_loss_is_refused_unless_it_is_scaled_back(loss_of):
    case = Case()

    def closure(scale=None):
        loss = loss_of(case.model(case.x), case.y)
        loss = loss if scale is None else loss * scale
        loss.backward()
        return loss

    with pytest.raises(ValueError, match='reduction="sum"'):
        case.run(1, closure)
    case.run(1, lambda: closure(20))


def test_other_faulty_closures_are_refused():
    case = Case()
    start = case.weights
    for closure, message in [
        (None, "needs a closure"),
        (lambda: None, "must return the loss"),
        (lambda: case.model(case.x).sum(), "must call backward"),
        (lambda: case.model(case.x), "one number"),
        (lambda: case.closure().bfloat16(), "too coarse"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            case.sampler.step(closure)
    assert torch.equal(case.weights, start)


def test_a_closure_may_forget_zero_grad_return_a_float_or_run_under_no_grad():
    case = Case()

    def careless():
        loss = functional.mse_loss(case.model(case.x), case.y, reduction="sum")
        loss.backward()
        return loss.item()

    with torch.no_grad():
        weights = case.run(10, careless)
    assert torch.equal(weights, Case().run(10))


def test_the_chain_goes_on_from_weights_that_the_user_sets():
    case = Case(prior=sl.SpikeSlab(1.0, 0.5), step_size=1e-4)
    case.run(3)
    for param in case.model.parameters():
        param.data = torch.full_like(param, 0.5)
    torch.testing.assert_close(case.run(1), torch.full((21,), 0.5), atol=0.01, rtol=0)
    assert case.sampler.info.accept_prob > 0.99


def test_a_model_may_change_type_and_frozen_parameters_stay_frozen():
    case = Case()
    case.run(3)
    case.model.double()[0].requires_grad_(False)
    case.x, case.y, before = case.x.double(), case.y.double(), case.weights
    moved = case.run(10) != before
    assert moved.tolist() == [False] * 16 + [True] * 5


def test_a_step_size_of_zero_moves_nothing():
    case = Case(step_size=0)
    start = case.weights
    assert torch.equal(case.run(25), start)


def test_a_new_group_or_prior_takes_effect():
    case, extra = Case(), torch.zeros(3, requires_grad=True)
    case.run(25)
    case.sampler.add_param_group({"params": [("extra", extra)], "prior": sl.Normal(1.0)})
    case.run(10)
    assert case.sampler.info.warming_up
    assert extra.all()
    case.sampler.param_groups[1]["prior"] = sl.Normal(2.0)
    case.run(1)
    assert case.sampler.param_groups[1]["scale"] == (2.0,)


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": -1},
        {"step_size": math.nan},
        {"leapfrog_steps": 0},
        {"leapfrog_steps": 2.5},
        {"warmup": -1},
        {"target_accept": 1},
        {"hyper_scale": 0},
        {"force": "fresh"},
        {"force": "frozen", "prior": sl.SpikeSlab()},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Case(**options)


def test_groups_cannot_differ_in_what_a_trajectory_shares():
    first, second = (torch.zeros(1, requires_grad=True) for _ in range(2))
    with pytest.raises(ValueError, match="step_size is one choice"):
        sl.NSHMC([{"params": [first]}, {"params": [second], "step_size": 0.1}])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_are_refused(dtype):
    with pytest.raises(TypeError, match="float32 or float64"):
        sl.NSHMC(nn.Linear(2, 2, dtype=dtype).parameters())
    case = Case()
    case.model.to(dtype)
    with pytest.raises(TypeError, match=r"'0\.weight' is"):
        case.run(1)
