import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F

from known_draws import total_nll
from softleap import Normal
from softleap.fitting.preparation import prepare

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
LABELS = (X[:, 0] > 0).long()


def start_nll(model, y, likelihood, x=X, **choices):
    return total_nll(prepare(model, (x, y), likelihood, **choices))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_categorical_is_the_same_whatever_the_model_ends_in(ending):
    linear = nn.Linear(3, 4)
    expected = -distributions.Categorical(logits=linear(X)).log_prob(LABELS).sum()
    got = start_nll(nn.Sequential(linear, ending), LABELS, "categorical")
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None].bool()])
def test_bernoulli_is_the_same_whatever_the_shapes(ending, labels):
    linear = nn.Linear(3, 1)
    expected = -distributions.Bernoulli(logits=linear(X)[:, 0]).log_prob(LABELS.float()).sum()
    torch.testing.assert_close(
        start_nll(nn.Sequential(linear, ending), labels, "bernoulli"), expected
    )


def test_logits_that_happen_to_lie_in_the_unit_interval_are_still_logits():
    linear = nn.Linear(3, 1)
    linear.load_state_dict({"weight": torch.zeros(1, 3), "bias": torch.tensor([0.5])})
    expected = F.binary_cross_entropy_with_logits(linear(X)[:, 0], LABELS.float(), reduction="sum")
    torch.testing.assert_close(start_nll(linear, LABELS, "bernoulli"), expected)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Flatten(0)])
@pytest.mark.parametrize("y", [X[:, 0], X[:, :1]])
def test_gaussian_targets_never_broadcast(ending, y):
    model = nn.Sequential(nn.Linear(3, 1), nn.Tanh(), ending)
    expected = (model(X).flatten() - X[:, 0]).square().sum() / (2 * 0.5**2)
    torch.testing.assert_close(start_nll(model, y, "gaussian", noise=0.5), expected)


@pytest.mark.parametrize("layer", [nn.Linear(3, 4), nn.Conv1d(5, 4, 1)])
def test_a_label_per_position(layer):
    x = torch.randn(20, 5, 3)
    logits = layer(x) if isinstance(layer, nn.Linear) else layer(x).transpose(1, 2)
    labels = torch.randint(4, logits.shape[:2])
    expected = -distributions.Categorical(logits=logits).log_prob(labels).sum()
    torch.testing.assert_close(start_nll(layer, labels, "categorical", x), expected)


@pytest.mark.parametrize(
    ("layers", "y", "likelihood", "cause"),
    [
        ([nn.Linear(3, 1)], LABELS, "categorical", 'one output.*"bernoulli"'),
        ([nn.Linear(3, 2), nn.Sigmoid()], LABELS, "categorical", "ends in a sigmoid"),
        ([nn.Linear(3, 2), nn.Softmax(0)], LABELS, "categorical", "wrong dimension"),
        ([nn.Linear(3, 2)], torch.full((40, 2), 0.7), "categorical", "one-hot"),
        ([nn.Linear(3, 2)], LABELS, "bernoulli", '"categorical"'),
        ([nn.Linear(3, 1)], torch.arange(40) % 3, "bernoulli", "has 3 labels"),
        ([nn.Linear(3, 1), nn.LogSigmoid()], LABELS, "bernoulli", "log-sigmoid"),
        ([nn.Linear(3, 1), nn.Softmax(1)], LABELS, "bernoulli", "always 1"),
        ([nn.Linear(3, 2)], X[:, 0], "gaussian", r"shape \(\).*\(2,\)"),
        ([nn.Linear(3, 1)], torch.ones(40), "gaussian", "constant.*noise="),
        ([nn.GRU(3, 2)], X[:, 0], "gaussian", "one tensor.*output="),
        ([nn.Linear(3, 2)], LABELS, F.cross_entropy, "takes a mean"),
        ([nn.Linear(3, 1)], X[:, 0], lambda o, t: (o - t).square().sum(), "broadcast"),
        ([nn.Linear(3, 1)], X[:, :1], lambda o, t: (o - t).square(), "one differentiable number"),
        ([nn.Linear(3, 1)], X[:, :1], lambda o, t: (o - 99).log().sum(), "is nan at the"),
    ],
)
def test_a_mismatch_is_refused_with_the_cause(layers, y, likelihood, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        prepare(nn.Sequential(*layers), (X, y), likelihood)


def test_a_dominant_column_does_not_make_logits_something_else():
    """With a column like "year" all rows share a sign, and a short probe would often see one."""
    for seed in range(60):
        torch.manual_seed(seed)
        problem = prepare(nn.Linear(3, 1), (X + 2000, LABELS), "bernoulli", prior=Normal(1))
        assert not problem.likelihood.probabilities
