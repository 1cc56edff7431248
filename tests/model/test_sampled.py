import pytest
from torch import nn

from softleap import Flat, Laplace, Normal, SpikeSlab
from softleap.model.sampled import choose_priors


def priors(choice, sparsity=None):
    model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm((2, 3), bias=False), nn.Linear(3, 1))
    return [s.prior for s in choose_priors(model, choice, sparsity)]


def test_automatic_priors():
    assert priors("auto") == [Laplace(), Normal(), Normal(), Laplace(), Normal()]
    assert priors("auto", 0.9) == [SpikeSlab(), Normal(), Normal(), SpikeSlab(), Normal()]


def test_one_prior_covers_everything_but_only_weights_get_the_spike():
    assert priors(Normal(2.0)) == [Normal(2.0)] * 5
    spike, slab = SpikeSlab(2.0), Laplace(2.0)
    assert priors(spike) == [spike, slab, slab, spike, slab]


def test_a_full_name_beats_a_pattern_and_the_rest_is_automatic():
    choice = {"2.bias": SpikeSlab(), "2": Flat(), "0.w*": Normal(3.0)}
    assert priors(choice) == [Normal(3.0), Normal(), Normal(), Flat(), SpikeSlab()]


def test_a_tied_parameter_is_sampled_once_and_a_frozen_one_never():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    sampled = choose_priors(model, {"1.weight": Flat()}, None)
    assert [(s.name, s.prior) for s in sampled] == [("0.weight", Flat()), ("1.bias", Normal())]


@pytest.mark.parametrize(
    ("choice", "sparsity", "cause"),
    [
        ("laplace", None, "prior must be"),
        (Laplace, None, "instance"),
        ({"3.weight": Flat()}, None, "matches no trainable parameter"),
        (Laplace(), 0.9, "needs a SpikeSlab"),
        (SpikeSlab(inclusion=0.1), 0.9, "give one"),
    ],
)
def test_refusals(choice, sparsity, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        priors(choice, sparsity)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("NormalRegression", SpikeSlab()), ("LlamaRMSNorm", Laplace()), ("LayerNorm2d", Laplace())],
)
def test_only_a_normalisation_layers_name_spares_it_the_spike(name, expected):
    layer = type(name, (nn.Linear,), {})(3, 2, bias=False)
    assert [s.prior for s in choose_priors(layer, SpikeSlab(), None)] == [expected]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_normalisation_is_not_pruned(normalise):
    model = nn.Sequential(normalise(nn.Linear(3, 4)), nn.Linear(4, 1))
    with pytest.raises(ValueError, match="weight normalisation"):
        choose_priors(model, "auto", 0.9)
    sampled = choose_priors(model, {"0": Laplace()}, 0.9)
    assert [s.name for s in sampled if s.prior == SpikeSlab()] == ["1.weight"]
