"""Complex and 16-bit parameters, 16-bit state, and denormals."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import softleap as sl
from contract.subjects import (
    IHL_ADAM,
    WITH_LR,
    assert_agree,
    assert_same,
    parameters,
    slope,
    train,
)

KEPT = ("step", "max_exp_avg_sq")
FORMS = {"plain": lambda tensor: tensor, "conjugate": lambda tensor: tensor.conj_physical().conj()}


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_complex_number_is_two_real_ones(subject, device, dtype, form):
    (start,) = parameters((3, 50), device=device, dtype=dtype)
    pairs = nn.Parameter(torch.view_as_real(start.detach()).clone())
    param = nn.Parameter(FORMS[form](start.detach()))
    ours, theirs = subject([param]), subject.oracle([pairs])
    for _ in range(subject.steps):
        param.grad, pairs.grad = FORMS[form](param.detach() * 2), pairs.detach() * 2
        ours.step()
        theirs.step()
    assert_agree(param, torch.view_as_complex(pairs))


@pytest.mark.subjects("exact")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
def test_the_exact_sampler_takes_only_float32_and_float64(subject, dtype):
    with pytest.raises(TypeError, match="needs float32 or float64"):
        subject(parameters((3,), dtype=dtype))


@pytest.mark.subjects("ihl", backend="native")
def test_bfloat16_state_is_refused_for_complex_parameters_not_ignored(subject):
    with pytest.raises(ValueError, match="no complex form"):
        subject(parameters((3,), dtype=torch.complex64), state_dtype=torch.bfloat16)


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-4)], ids=str
)
def test_updates_below_the_last_place_are_not_lost(subject, device, dtype, rate):
    options = {} if subject.name in IHL_ADAM else {"temperature": 0, "warmup": 1000}
    falls = []
    for kind in (dtype, torch.float32):
        param = nn.Parameter(torch.ones(1000, dtype=kind, device=device))
        optimizer, closure = subject([param], lr=rate, **options), slope([param], [param.sign()])
        for _ in range(100):
            optimizer.step(closure)
        falls.append(1 - param.double().mean().item())
    assert falls[1] == pytest.approx(100 * rate, rel=0.15)
    # Each rounding has a deviation under a quarter of eps; five standard errors of their mean.
    assert falls[0] == pytest.approx(falls[1], abs=5 * torch.finfo(dtype).eps / 4 * 0.1**0.5)


@pytest.mark.subjects("adam")
def test_float16_gradients_whose_squares_underflow_still_give_adams_step(subject, device):
    param = nn.Parameter(torch.zeros(4, dtype=torch.float16, device=device))
    param.grad = torch.tensor([0, 1e-5, -1e-5, 6e4], dtype=torch.float16, device=device)
    subject([param], lr=1e-3).step()
    assert param.tolist() == pytest.approx([0, -1e-3, 1e-3, -1e-3], rel=3e-3)


@pytest.mark.subjects(*IHL_ADAM)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("decay", [0, 0.1])
def test_a_weight_masked_with_infinity_stays_so(subject, device, isa, dtype, decay):
    param = nn.Parameter(torch.tensor([-torch.inf, 0], dtype=dtype, device=device))
    param.grad = torch.tensor([0, 1], dtype=dtype, device=device)
    optimizer = subject([param], weight_decay=decay, decoupled_weight_decay=True)
    for _ in range(2):
        optimizer.step()
    assert param[0] == -torch.inf and -0.03 < param[1] < -0.01


@pytest.mark.subjects("adam")
def test_a_tiny_eps_does_not_let_a_denormal_second_moment_blow_the_step_up(subject, device):
    param = nn.Parameter(torch.zeros(4, device=device))
    param.grad = torch.tensor([1e-17, 3e-18, 1e-18, 1e-20], device=device)
    subject([param], lr=1, eps=1e-30).step()
    # Flushing costs at most 1 / sqrt(1 - beta2); with no floor under eps it would cost 1e12.
    assert ((param < 0) & (param > -32)).all()


@pytest.mark.subjects("ihl")
@pytest.mark.parametrize("later", [0.0, 2.0])
def test_a_bfloat16_second_moment_neither_stalls_nor_drifts(subject, device, later):
    """Each step moves it by 0.1%, where rounding to nearest needs 0.2% to 0.4%."""
    param = nn.Parameter(torch.zeros(512, device=device))
    optimizer = subject([param], alpha=1.0, state_dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer.step()
    second = optimizer.state[param]["exp_avg_sq"].fill_(1)
    param.grad.fill_(later)
    for _ in range(1000):
        optimizer.step()
    expected = later**2 + (1 - later**2) * 0.999**1000
    # One element's roundings add up to about 5%.
    assert second.double().mean().item() == pytest.approx(expected, rel=5 * 0.05 / 512**0.5)
    assert second.double().std().item() < 0.1 * expected


@pytest.mark.subjects("ihl", backend="native")
def test_bfloat16_state_reaches_the_same_loss(subject, device):
    def final_loss(seed, state_dtype):
        torch.manual_seed(seed)
        x = torch.randn(2000, 16, device=device)
        y = x[:, :4].sin().sum(1, keepdim=True) + 0.2 * torch.randn_like(x[:, :1])
        model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
        optimizer = subject(model.parameters(), state_dtype=state_dtype)
        for step, batch in enumerate(torch.randint(2000, (2000, 64))):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 2000)
            optimizer.zero_grad()
            loss = functional.mse_loss(model(x[batch]), y[batch])
            loss.backward()
            optimizer.step(loss=loss)
        return functional.mse_loss(model(x), y).item()

    wide, narrow = (
        torch.tensor([final_loss(seed, dtype) for seed in range(5)])
        for dtype in (None, torch.bfloat16)
    )
    assert wide.mean() < 0.05  # the noise alone is 0.04
    # Rounding sends a run down another path, much as another seed does.
    assert (narrow - wide).mean().abs() < 3 * wide.std() * (2 / 5) ** 0.5


@pytest.mark.subjects(*WITH_LR, backend="native")
def test_idle_moments_never_become_denormal(subject):
    """Some processors are a hundred times slower on those."""
    (param,) = parameters((40,), dtype=torch.float32)
    options = {"weight_decay": 0}
    if subject.name not in IHL_ADAM:
        options = {"temperature": 0, "warmup": 10**6, "sparsity": None, "prior": sl.Flat()}
    optimizer = subject([param], betas=(0.9, 0.9), **options)
    train(optimizer, 1)
    param.grad.zero_()
    moments = [t for key, t in optimizer.state[param].items() if key not in KEPT]
    for _ in range(2000):
        optimizer.step()
        for moment in moments:
            assert not moment[moment.abs() < torch.finfo().tiny].any()
    assert not any(moment.any() for moment in moments) and param.isfinite().all()


@pytest.mark.parametrize("flush", [False, True])
def test_the_float_mode_of_every_thread_is_left_as_it_was(subject, threads, flush):
    threads(2)
    denormals = torch.ones(100_000, dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(flush)
    try:
        before = (denormals * 2).view(torch.int32)  # each thread takes a part
        train(subject(parameters((100, 100), dtype=torch.float32)), 1)
        after = (denormals * 2).view(torch.int32)
    finally:
        torch.set_flush_denormal(False)
    assert before[0] == (0 if flush else 2)
    assert_same(after, before)
