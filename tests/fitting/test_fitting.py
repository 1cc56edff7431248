"""``fit`` from end to end. The loops' own tests show that they sample the right distribution."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import softleap as sl

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
QUICK = {"exact": {"draws": 10, "chains": 1}, "minibatch": {"epochs": 30, "draws": 3}}

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")


def fit(model=None, data=(X, Y), likelihood="categorical", **choices):
    model = nn.Linear(3, 2) if model is None else model
    return sl.fit(model, data, likelihood, **{"progress": False, **choices})


def first_look(*given, **choices):
    """The summary of a fit that is stopped as soon as it calls back."""
    return fit(*given, callback=sl.Progress.stop, **choices).summary()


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


def test_without_a_seed_torchs_generator_governs():
    model, quick = nn.Linear(3, 2), QUICK["minibatch"]
    torch.manual_seed(5)
    first, second = (fit(model, **quick).draws["weight"] for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(fit(model, **quick).draws["weight"], first) and not torch.equal(
        first, second
    )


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


def test_auto_chooses_by_cost_and_keeps_the_posterior():
    model = nn.Sequential(nn.Linear(3, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 2))
    cheap, dear = first_look(draws=10), first_look(model, (X.repeat(100, 1), Y.repeat(100)))
    assert (cheap.method, dear.method) == ("exact", "minibatch")
    assert cheap.priors["weight"] == dear.priors["0.weight"]


@pytest.mark.parametrize("choice", [{"sparsity": 0.5}, {"epochs": 2}, {"temperature": 0}])
def test_some_arguments_imply_minibatches(choice):
    assert first_look(**choice).method == "minibatch"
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
        ({"validation": 1.5}, "validation must be"),
        ({"validation": True}, "validation must be"),
        ({"validation": (X[:, :2], Y)}, "cannot take"),
        ({"validation": (X, Y + 7)}, "validation: label 8 is out of range"),
        ({"patience": 3, "validation": False}, "needs validation="),
        ({"callback": 3}, "callback must be a function"),
        ({"warmup": 10, "epochs": 2}, "warmup= is for the exact sampler"),
        ({"target_accept": 1}, "target_accept must be"),
        ({"class_weight": {5: 2.0}}, r"names \[5\], but the classes are \[0, 1\]"),
        ({"class_weight": [1, 2, 3]}, "there are 2 classes"),
        ({"sample_weight": [1, 2]}, "there are 64 examples"),
        ({"sample_weight": -torch.ones(64)}, "at least 0"),
        ({"seed": -1}, "seed must be"),
        ({"checkpoint": "no/such/folder/file"}, "does not exist"),
        ({"model": nn.Linear}, "must be a torch.nn.Module"),
        ({"model": nn.Linear(3, 2).requires_grad_(False)}, "no parameter that requires"),
        ({"model": nn.Linear(3, 2, device="meta")}, "on meta"),
    ],
)
def test_bad_arguments_are_refused_before_sampling(choices, cause):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=cause):
        fit(**{"callback": pytest.fail, **choices})


def test_draws_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match="fewer draws"):
        fit(draws=10**13)


def test_inference_mode_changes_nothing(tmp_path):
    post = fit(nn.Linear(3, 2), sparsity=0.5, epochs=10)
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
def test_unusual_modules(make, tmp_path):
    post = fit(make(), **QUICK["minibatch"])
    post.save(tmp_path / "p")
    assert_close(sl.load(tmp_path / "p", make()).predict(X).mean, post.predict(X).mean)
    make().load_state_dict(post.mean())
