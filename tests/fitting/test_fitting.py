"""``fit`` from end to end. The loops' own tests show that they sample the right distribution."""

import copy
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import softleap as sl
from known_draws import jittered_run
from softleap.fitting import front as fitting

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
QUICK = {"exact": {"draws": 10, "chains": 1}, "minibatch": {"epochs": 30, "draws": 3}}

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def fit(model=None, data=(X, Y), likelihood="categorical", **choices):
    model = nn.Linear(3, 2) if model is None else model
    return sl.fit(model, data, likelihood, **{"progress": False, **choices})


@pytest.fixture
def loops(monkeypatch):
    """Replaces both loops; the list gets the method, problem and dropout mode of each call."""
    calls = []
    for method in QUICK:

        def sample(problem, options, method=method):
            calls.append((method, problem, problem.model.training))
            return jittered_run(problem, method=method, draws=3)

        monkeypatch.setattr(fitting, f"sample_{method}", sample)
    return calls


@pytest.mark.parametrize("method", QUICK)
def test_a_seed_reproduces_and_the_callers_state_is_untouched(method):
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))
    model[1].bias.requires_grad_(False).zero_()
    before = copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first = fit(model, (X, Y), "bernoulli", method=method, seed=1, **QUICK[method])
    with torch.inference_mode(), torch.autocast("cpu"):
        again = fit(
            model, (X.clone(), Y.clone()), "bernoulli", method=method, seed=1, **QUICK[method]
        )
    assert_close(dict(first.draws), dict(again.draws), rtol=0, atol=0)
    assert not first.draws["1.bias"].any()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(p.grad is None for p in model.parameters())
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    assert (generators[2] == np.random.get_state()[1]).all()


def test_without_a_seed_torchs_generator_governs(loops):
    model = nn.Linear(3, 2)
    torch.manual_seed(5)
    first, second = (fit(model).draws["weight"] for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(fit(model).draws["weight"], first) and not torch.equal(first, second)


def test_a_checkpoint_supplies_the_seed(tmp_path):
    model, choices = nn.Linear(3, 2), {"checkpoint": tmp_path / "c", **QUICK["minibatch"]}
    assert_close(dict(fit(model, **choices).draws), dict(fit(model, **choices).draws))


@pytest.mark.parametrize("method", QUICK)
def test_a_regression_in_any_units(method):
    """Powers of two change no rounding, so even the draws are the same."""
    model, y = nn.Linear(3, 1), (X[:, 0] * 8 + torch.randn(64)).round()
    base, other = (
        fit(model, (X, targets), "gaussian", method=method, seed=0, **QUICK[method])
        for targets in (y, y * 1024 - 65536)
    )
    assert_close(other.draws["weight"] / 1024, base.draws["weight"])
    assert_close((other.draws["bias"] + 65536) / 1024, base.draws["bias"], atol=1e-4, rtol=0)
    assert_close(other.noise / 1024, base.noise)


def test_raw_columns_and_targets_give_the_least_squares_answer():
    x = X.double() * torch.tensor([1e-4, 5.0, 1e3]) + torch.tensor([0.0, 2000.0, 0.0])
    y = 1e6 + 1e3 * X.sum(1) + 100 * torch.randn(64)
    post = fit(nn.Linear(3, 1).double(), (x, y), "gaussian", draws=200, chains=2)
    design = torch.cat([x, torch.ones(64, 1)], 1)
    answer = torch.linalg.lstsq(design, y.double()[:, None], driver="gels").solution[:, 0]
    draws = torch.cat([post.draws["weight"][:, :, 0], post.draws["bias"]], 2).flatten(0, 1)
    # Monte Carlo error is under 0.1 deviations, and the prior's pull about 0.02.
    assert ((draws.mean(0) - answer) / draws.std(0)).abs().max() < 0.4


def test_auto_chooses_by_cost_and_keeps_the_posterior(loops, monkeypatch):
    fit()
    monkeypatch.setattr(fitting, "EXACT_COST_LIMIT", 10)
    fit()
    (cheap, small, cheap_dropout), (dear, large, dear_dropout) = loops
    assert (cheap, dear) == ("exact", "minibatch")
    assert small.user_priors == large.user_priors and not cheap_dropout and not dear_dropout


def test_auto_counts_the_activations_of_a_narrow_network(loops):
    """Under three million multiply-adds, but hours of exact sampling."""
    x = torch.randn(90_000, 1)
    fit(nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)), (x, x), "gaussian")
    assert loops[0][0] == "minibatch"


@pytest.mark.parametrize("choice", [{"sparsity": 0.5}, {"epochs": 2}, {"temperature": 0}])
def test_some_arguments_imply_minibatches(loops, choice):
    fit(**choice)
    assert loops[0][0] == "minibatch"
    with pytest.raises(ValueError, match=f'{next(iter(choice))}=.* method="exact"'):
        fit(method="exact", **choice)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"likelihood": "poisson"}, "likelihood must be"),
        ({"method": "nuts"}, "method must be"),
        ({"noise": 1.0}, "noise= is the sigma"),
        ({"likelihood": "gaussian", "data": (X, X[:, :2]), "noise": 0}, "noise must be"),
        ({"sparsity": 90}, "sparsity must be at least 0 and below 1"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"lr": "0.1"}, "lr must be a number"),
        ({"draws": 0}, "draws must be at least 1"),
        ({"chains": 2.5}, "chains must be a whole number"),
        ({"seed": -1}, "seed must be"),
        ({"checkpoint": "no/such/folder/file"}, "does not exist"),
        ({"model": nn.Linear}, "must be a torch.nn.Module"),
        ({"model": nn.Linear(3, 2).requires_grad_(False)}, "no parameter that requires"),
        ({"model": nn.Linear(3, 2, device="meta")}, "on meta"),
    ],
)
def test_bad_arguments_are_refused_before_sampling(loops, choices, cause):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=cause):
        fit(**choices)
    assert not loops


def test_draws_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match="fewer draws"):
        fit(draws=10**13)


def test_an_interrupt_keeps_the_draws_so_far(monkeypatch):
    def interrupted(problem, options):
        run = jittered_run(problem, interrupted=True, acceptance=[0.7, 0.8])
        run.draws.counts = counts
        return run

    monkeypatch.setattr(fitting, "sample_exact", interrupted)
    counts = [0, 9]
    with pytest.warns(sl.SamplingWarning, match="interrupted: it kept 1 chain.* of 9 draws"):
        assert fit().summary().acceptance == [0.8]
    counts = [0, 0]
    with pytest.raises(KeyboardInterrupt):
        fit()


def test_an_interrupt_just_after_the_last_draw_loses_nothing(loops, monkeypatch):
    finish, presses = fitting.finish, 1

    def interrupted(*given):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return finish(*given)

    monkeypatch.setattr(fitting, "finish", interrupted)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert fit().summary().draws == 3
        presses = 2
        with pytest.raises(KeyboardInterrupt):
            fit()
    finally:
        assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def test_inference_mode_changes_nothing(loops, tmp_path):
    post = fit(nn.Linear(3, 2), sparsity=0.5)
    with torch.inference_mode():
        post.save(tmp_path / "p")
        loaded = sl.load(tmp_path / "p", nn.Linear(3, 2))
        inside, sparse = loaded.predict(X.double()), loaded.sparse_model()
    assert_close(inside.interval(), loaded.predict(X).interval())
    assert_close(inside.mean, post.predict(X).mean)
    sparse(X).sum().backward()


def with_old_style_pruning():
    from torch.nn.utils import prune

    return prune.identity(nn.Linear(3, 2), "weight")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
        lambda: nn.Linear(3, 2).bfloat16(),
        lambda: torch.jit.script(nn.Linear(3, 2)),
        with_old_style_pruning,
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_unusual_modules(loops, make, tmp_path):
    post = fit(make())
    post.save(tmp_path / "p")
    assert_close(sl.load(tmp_path / "p", make()).predict(X).mean, post.predict(X).mean)
    make().load_state_dict(post.mean())
