"""The optimizers among the rest of PyTorch: schedulers, hooks, GradScaler and torch.compile."""

import inspect
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim import lr_scheduler as lr
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import SWALR

import softleap as sl
from contract.subjects import (
    IHL_ADAM,
    WITH_LR,
    assert_agree,
    assert_same,
    parameters,
    params_of,
    snapshot,
    train,
    values,
)

SCHEDULERS = {
    lr.LambdaLR: lambda _: [lambda step: step / 4],
    lr.MultiplicativeLR: lambda _: [lambda _: 0.5],
    lr.StepLR: lambda _: [2],
    lr.MultiStepLR: lambda _: [[1, 3]],
    lr.ConstantLR: lambda _: [],
    lr.LinearLR: lambda _: [],
    lr.ExponentialLR: lambda _: [0.5],
    lr.PolynomialLR: lambda _: [],
    lr.CosineAnnealingLR: lambda _: [4],
    lr.CosineAnnealingWarmRestarts: lambda _: [3],
    lr.CyclicLR: lambda _: [0.001, 0.1, 2],
    lr.OneCycleLR: lambda _: [0.1, 10],
    lr.ReduceLROnPlateau: lambda _: ["min", 0.5, 0],
    lr.SequentialLR: lambda o: [[lr.LinearLR(o), lr.ExponentialLR(o, 0.5)], [2]],
    lr.ChainedScheduler: lambda o: [lr.LinearLR(o), lr.ExponentialLR(o, 0.5)],
    SWALR: lambda _: [0.05, 3],
}


def test_every_scheduler_is_in_the_table():
    assert set(lr.__all__) - {kind.__name__ for kind in SCHEDULERS} == {"LRScheduler"}


def scheduled(optimizer, kind):
    """Trains under a scheduler, and returns the settings of each step."""
    arguments = SCHEDULERS[kind](optimizer)
    scheduler = kind(arguments) if kind is lr.ChainedScheduler else kind(optimizer, *arguments)
    settings = []
    for _ in range(5):
        settings.append({key: optimizer.param_groups[0][key] for key in ("lr", "betas")})
        train(optimizer, 1)
        scheduler.step(*[1.0] * (kind is lr.ReduceLROnPlateau))
    return settings


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SCHEDULERS, ids=lambda kind: kind.__name__)
def test_a_scheduler_drives_it_as_it_does_adam(subject, device, kind):
    ours, fixed = (subject(parameters((3, 4), device=device), lr=0.01) for _ in range(2))
    settings = scheduled(ours, kind)
    assert settings == scheduled(torch.optim.Adam(parameters((1,)), lr=0.01), kind)
    by_hand = subject.oracle(parameters((3, 4), device=device))
    for setting in settings:
        by_hand.param_groups[0].update(setting)
        train(by_hand, 1)
    assert_agree(params_of(ours), params_of(by_hand))
    assert not torch.allclose(*params_of(ours), *train(fixed, 5))


@pytest.mark.subjects("exact", backend="native")
def test_the_exact_sampler_has_no_lr_for_a_scheduler_to_set(subject):
    with pytest.raises(KeyError, match="lr"):
        lr.StepLR(subject(parameters((1,))), 1)


@pytest.mark.subjects(*WITH_LR)
def test_tensor_options_are_read_afresh_at_each_step(subject, device):
    rate, betas = torch.tensor(0.25, device=device), (torch.tensor(0.5), torch.tensor([0.75]))
    ours = subject(parameters((3, 4), device=device), lr=rate, betas=betas)
    plain = subject(parameters((3, 4), device=device), lr=0.25, betas=(0.5, 0.75))
    assert_same(train(ours, 2), train(plain, 2))
    rate.fill_(0.125)
    plain.param_groups[0]["lr"] = 0.125
    assert_same(train(ours, 2), train(plain, 2))


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("steps_before", [0, 17])
def test_nothing_moves_at_lr_zero(subject, device, dtype, steps_before):
    optimizer = subject(parameters((3, 100), device=device, dtype=dtype))
    before = train(optimizer, steps_before)
    optimizer.param_groups[0]["lr"] = 0.0
    assert_same(train(optimizer, subject.steps), before)


def test_a_group_added_midway_is_trained(subject, device):
    results = []
    for make in (subject, subject.oracle):
        first, second = parameters((3, 4), (5, 2), device=device)
        optimizer = make([("first", first)])
        train(optimizer, 2)
        optimizer.add_param_group({"params": [("second", second)]})
        results.append(train(optimizer, 3))
        assert optimizer.state_dict()["param_groups"][1]["param_names"] == ["second"]
    assert_agree(*results)
    assert not torch.equal(results[0][1], values(5, 2, device=device))


def test_the_arguments_and_their_defaults_are_adams():
    ours, adams = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (sl.IHLAdam, torch.optim.Adam)
    )
    assert ours[: len(adams)] == adams


@pytest.mark.subjects(*IHL_ADAM)
@pytest.mark.parametrize("hint", ["foreach", "fused"])
def test_execution_hints_change_nothing(subject, device, hint):
    hinted = subject(parameters((3, 4), device=device), **{hint: True})
    assert_same(train(hinted, 2), train(subject(parameters((3, 4), device=device)), 2))
    hinted.zero_grad(set_to_none=False)
    assert not params_of(hinted)[0].grad.any()


@pytest.mark.subjects("adam")
def test_a_parameter_and_its_state_may_be_cut_down_between_steps(subject, device):
    results = []
    for make in (subject, subject.oracle):
        optimizer = make(parameters((6, 4), device=device))
        train(optimizer, 2)
        (old,) = params = optimizer.param_groups[0]["params"]
        params[0] = nn.Parameter(old.detach()[::2].clone())
        state = optimizer.state.pop(old)
        optimizer.state[params[0]] = {k: t[::2] if t.ndim else t for k, t in state.items()}
        results.append(train(optimizer, 2))
    torch.testing.assert_close(*results)


@pytest.mark.subjects(backend="native")
@pytest.mark.parametrize("variant", ["plain", "subclass", "override", "scheduler"])
def test_step_hooks_fire_once(subject, variant):
    optimizer = subject(parameters((3,)))
    base = type(optimizer)
    if variant in ("subclass", "override"):
        own = {"step": lambda self, closure: base.step(self, closure)}
        optimizer.__class__ = type("Child", (base,), own if variant == "override" else {})
        optimizer.__setstate__({})  # where torch, as in __init__, wraps step()
    if variant == "scheduler" and subject.name in WITH_LR:
        lr.StepLR(optimizer, 1)
    calls = []
    with (
        optimizer.register_step_pre_hook(lambda *_: calls.append("pre")),
        optimizer.register_step_post_hook(lambda *_: calls.append("post")),
    ):
        train(optimizer, 1)
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        train(optimizer, 1)
    train(optimizer, 1)
    assert calls == ["pre", "post", "global"]


@pytest.mark.subjects(backend="native")
def test_the_profiler_sees_a_step(subject):
    optimizer = subject(parameters((3,)))
    with torch.autograd.profiler.profile() as profile:
        train(optimizer, 1)
    names = [event.name for event in profile.function_events]
    assert names.count(f"Optimizer.step#{type(optimizer).__name__}.step") == 1


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize("unscale", [False, True])
def test_under_grad_scaler_an_overflow_changes_nothing(subject, device, unscale):
    ours, plain = (subject(parameters((3, 4), device=device, dtype=torch.float32)) for _ in "ab")
    scaler = torch.amp.GradScaler(device.type)
    for overflows in (True, False, False, True, False):
        for optimizer in (ours, plain):
            optimizer.zero_grad()
        (param,), (twin,) = params_of(ours), params_of(plain)
        loss = param.square().sum()
        cost = {"loss": loss} if subject.name in IHL_ADAM else {}
        scaler.scale(loss * (1e38 if overflows else 1)).backward()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours, **cost)
        scaler.update()
        if not overflows:
            twin.square().sum().backward()
            plain.step(**cost)
        assert_same((param, ours.state_dict()), (twin, plain.state_dict()))
    assert scaler.get_scale() == 2**14


def test_a_step_inside_torch_compile(subject, device):
    def iterate(optimizer, param):
        def closure():
            param.grad = None
            loss = (param - 0.5).square().sum()
            loss.backward()
            return loss

        if subject.name == "ihl":
            optimizer.observe(param.abs().sum())
        return optimizer.step(closure) + param.sum()

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(iterate, backend=counter)
    ours, plain = (subject(parameters((3, 4), device=device)) for _ in range(2))
    for step in range(subject.steps):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            result = compiled(ours, *params_of(ours))
        assert_same(result, iterate(plain, *params_of(plain)))
    assert counter.frame_count > 0
    assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.subjects("ihl", "exact", "minibatch", backend="native")
def test_a_compiled_model_stays_compiled_inside_a_closure(subject):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    (param,) = parameters((3,))
    loss_of = torch.compile(lambda weights: weights.square().sum(), backend=counter)

    def closure():
        loss = loss_of(param)
        loss.backward()
        return loss

    subject([param]).step(closure)
    assert counter.frame_count == 1


MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "inference_mode": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "another default device": lambda device: torch.device("meta"),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_around_a_step_or_a_load_leaves_no_trace(subject, device, mode):
    ours, plain = (subject(parameters((3, 4), device=device, dtype=torch.float32)) for _ in "ab")
    with MODES[mode](device):
        train(ours, 2)
    train(ours, 1)
    with MODES[mode](device):
        ours.load_state_dict(ours.state_dict())
        train(ours, subject.steps)
    assert_same(train(ours, 1), train(plain, subject.steps + 4))


class Tagged(nn.Parameter):
    pass


class Watched(torch.Tensor):
    """Has Tensor's default __torch_function__, which Parameter switches off."""


@pytest.mark.parametrize(
    "wrap", [Tagged, lambda data: data.as_subclass(Watched).requires_grad_()], ids=["Tag", "Watch"]
)
def test_subclasses_with_memory_of_their_own_work(subject, device, wrap):
    (result,) = train(subject([wrap(values(3, 4, device=device))]), subject.steps)
    (expected,) = train(subject(parameters((3, 4), device=device)), subject.steps)
    assert_same(result.as_subclass(torch.Tensor), expected)


def test_a_lazy_module_may_be_given_before_its_first_batch(subject, device):
    model = nn.LazyLinear(2, device=device)
    optimizer = subject(model.parameters())
    model(torch.ones(1, 3, device=device))
    before = model.weight.detach().clone()
    assert not torch.equal(train(optimizer, subject.steps)[0], before)


def test_ordinary_use_is_silent_and_leaves_torchs_generator_alone(subject, device):
    optimizer = subject(parameters((3, 4), device=device))
    before = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        train(optimizer, subject.steps)
    assert_same(torch.get_rng_state(), before)
