"""What trains in plain PyTorch fits: any arguments, and any output."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import softleap as sl

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

GENERATOR = torch.Generator().manual_seed(0)
A, B = torch.randn(2, 80, 2, generator=GENERATOR)
Y = A[:, 0] - 2 * B[:, 1] + 0.3 * torch.randn(80, generator=GENERATOR)
X = torch.cat([A, B], 1)
METHODS = {
    "exact": {"warmup": 40, "draws": 20, "chains": 2},
    "minibatch": {"epochs": 200, "lr": 0.05, "draws": 10},
}
either = pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)


def fit(model, data, likelihood="gaussian", **options):
    return sl.fit(model, data, likelihood, seed=0, progress=False, validation=False, **options)


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log_sigma = nn.Linear(4, 1), nn.Parameter(torch.zeros(()))

    def join(self, a, b):
        return self.layer(torch.cat([a, b], 1))[:, 0]


class ByKeyword(Joining):
    def forward(self, *, b, a):
        return self.join(a, b)


class OneList(Joining):
    def forward(self, pair):
        return self.join(*pair)


class OneDict(Joining):
    def forward(self, batch):
        return self.join(batch["a"], batch["b"])


class TwoDicts(Joining):
    def forward(self, left, right):
        return self.join(left["x"], right["x"])


class Mixed(Joining):
    def forward(self, a, b=None):
        return self.join(a, b)


@pytest.mark.parametrize(
    ("kind", "data", "options"),
    [
        (ByKeyword, {"a": A, "y": Y, "note": ["text"] * 80, "b": B}, {}),
        (ByKeyword, {"a": A, "b": B, "price": Y}, {}),
        (ByKeyword, {"a": A, "b": B, "price": Y, "id": Y}, {"target": "price"}),
        (OneList, ([A, B], Y), {}),
        (OneList, (A, B, Y), {}),
        (OneList, DataLoader([([a, b], y) for a, b, y in zip(A, B, Y, strict=True)], 16), {}),
        (OneDict, ({"a": A, "b": B}, Y), {}),
        (OneDict, [{"a": a, "b": b, "labels": y} for a, b, y in zip(A, B, Y, strict=True)], {}),
        (TwoDicts, ({"x": A}, {"x": B}, Y), {}),
        (Mixed, (A, {"b": B}, Y), {}),
    ],
)
def test_the_model_is_called_as_its_own_loop_would(kind, data, options, tmp_path):
    fit(kind(), data, **options, **METHODS["exact"]).save(tmp_path / "p")
    post = sl.load(tmp_path / "p", kind())
    assert post.evaluate(data)["rmse"] < 0.35
    assert (post.predict(data).mean - Y).square().mean().sqrt() < 0.35


@dataclass
class Fields:
    log_sigma: torch.Tensor
    mean: torch.Tensor


class Returning(Joining):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, x):
        return self.form(self.layer(x)[:, 0], self.log_sigma)


OUTPUTS = {
    "dict": (
        lambda mean, log: {"log_sigma": log, "mean": mean},
        lambda o: (o["mean"], o["log_sigma"]),
    ),
    "dataclass": (lambda mean, log: Fields(log, mean), lambda o: (o.mean, o.log_sigma)),
    "nested": (lambda mean, log: [None, ("name", log), mean], lambda o: (o[2], o[1][1])),
}


@either
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_of_any_structure(name, options, tmp_path):
    form, parts = OUTPUTS[name]

    def nll(output, y):
        mean, log_sigma = parts(output)
        return (log_sigma + ((y - mean) / log_sigma.exp()).square() / 2).sum()

    post = fit(Returning(form), (X, Y), nll, **options)
    assert not any("failed" in warning for warning in post.summary().warnings)
    post.save(tmp_path / "p")
    mean, log_sigma = parts(sl.load(tmp_path / "p", Returning(form)).predict(X).mean)
    assert (mean - Y).square().mean().sqrt() < 0.35 and 0.2 < log_sigma.exp() < 0.45
    assert_close(parts(post.as_module()(X)), (mean, log_sigma))


@either
@pytest.mark.parametrize(
    "form",
    [
        lambda mean, log: distributions.Normal(mean, log.exp()),
        lambda mean, log: distributions.Independent(
            distributions.StudentT(9.0, mean, log.exp()), 0
        ),
    ],
)
def test_a_distribution_as_the_output(form, options):
    post = fit(Returning(form), (X, Y), lambda output, y: -output.log_prob(y).sum(), **options)
    p, each = post.predict(X), post.outputs(X)
    assert_close(p.mean, each.mean.mean((0, 1)))
    assert_close(p.std.square(), each.variance.mean((0, 1)) + p.epistemic_std.square())
    pooled = -each.log_prob(Y).exp().mean((0, 1)).log().mean()
    assert post.evaluate((X, Y))["nll"] == pytest.approx(pooled.item(), rel=1e-4)
    low, high = p.interval(0.8)
    assert ((low < Y) & (high > Y)).float().mean() == pytest.approx(0.8, abs=0.14)  # three errors


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.acts = nn.Linear(4, 8), nn.Linear(8, 2), {}

    def forward(self, x):
        hidden = self.body(x).tanh()
        self.acts["h"], self.history = hidden.detach(), [hidden]
        return hidden, self.head(hidden)


@either
def test_a_named_likelihood_reads_the_head_and_kept_activations_do_no_harm(options):
    model = WithFeatures()
    model(X)
    post = fit(model, (X, Y > 0), "categorical", prior=sl.SpikeSlab(), **options)
    mean = post.predict(X).mean
    assert mean.shape == (80, 2) and post.sparse_model()(X)[1].shape == (80, 2)
    model.load_state_dict(post.mean())
    assert_close(pickle.loads(pickle.dumps(post)).predict(X).mean, mean)


def test_output_chooses_between_two_heads():
    class TwoHeads(nn.ModuleDict):
        def forward(self, x):
            return {name: head(x) for name, head in self.items()}

    model = TwoHeads({"first": nn.Linear(4, 1), "second": nn.Linear(4, 1)})
    with pytest.raises(TypeError, match=r"output= as one of \['first', 'second'\]"):
        fit(model, (X, Y))
    assert fit(model, (X, Y), output="second", **METHODS["exact"]).evaluate((X, Y))["rmse"] < 0.35


class Force(nn.Linear):
    """The slope of a learned energy."""

    def forward(self, x):
        x.requires_grad_()
        energy = super().forward(x.square() / 2).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


@either
def test_autograd_inside_forward(options, tmp_path):
    y = X * torch.tensor([1.0, -2, 0, 0.5]) + 0.1 * A.repeat(1, 2).roll(1, 0)
    fit(Force(4, 1), (X, y), **options).save(tmp_path / "p")
    with torch.inference_mode():
        assert sl.load(tmp_path / "p", Force(4, 1)).evaluate((X, y))["rmse"] < 0.15
    assert not X.requires_grad


def cox(risk, y):
    order = y[:, 0].argsort(descending=True)
    risk = risk[order, 0]
    return ((risk.logcumsumexp(0) - risk) * y[order, 1]).sum()


def test_a_likelihood_that_couples_rows_is_sampled_exactly_on_all_of_them():
    times = -torch.rand(80, generator=GENERATOR).log() / X[:, 0].exp()
    x, y = X[:, :1].double(), torch.stack([times, (B[:, 0] < 1).float()], 1).double()
    post = fit(nn.Linear(1, 1, bias=False).double(), (x, y), cox, prior=sl.Flat(), draws=400)
    grid = torch.linspace(-1, 3, 801, dtype=torch.float64)
    mass = torch.stack([-cox(slope * x, y) for slope in grid]).softmax(0)
    draws = post.draws["weight"]
    # Four Monte Carlo errors, if a third of the draws are effective.
    assert abs(draws.mean() - mass @ grid) < 4 * draws.std() / (draws.numel() / 3) ** 0.5
    with pytest.raises(ValueError, match="couples them"):
        fit(nn.Linear(1, 1), (x, y), cox, epochs=3)


@pytest.mark.parametrize("event", [3, 41, 79])
def test_one_rare_event_shows_that_the_rows_are_coupled(event):
    y = torch.stack(
        [torch.arange(80.0).roll(event + 1).neg(), 1.0 * (torch.arange(80) == event)], 1
    )
    for loss in (cox, lambda risk, y: cox(risk, y) / y[:, 1].sum()):
        with pytest.raises(ValueError, match="couples them"):
            fit(nn.Linear(1, 1), (X[:, :1], y), loss, epochs=3)


def test_a_loss_that_refuses_another_rows_target():
    class Counting(nn.Linear):
        def forward(self, trials):
            return trials[:, 0], super().forward(trials)[:, 0]

    def binomial(output, successes):
        return -torch.distributions.Binomial(output[0], logits=output[1]).log_prob(successes).sum()

    trials = 1.0 + torch.arange(80)[:, None] % 20
    post = fit(Counting(1, 1), (trials, trials[:, 0] - 1), binomial, epochs=3)
    assert post.summary().method == "minibatch"
