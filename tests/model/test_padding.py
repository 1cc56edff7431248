import pytest
import torch
from torch import nn
from torch.testing import assert_close

from known_draws import finished, jittered_run
from softleap.fitting.exact.potential import fastest_potential
from softleap.fitting.preparation import prepare

TOKENS = torch.randint(5, (40, 4), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS[:, 0] % 2


def tagger():
    return nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Flatten(), nn.Linear(12, 2))


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_the_padding_row_is_the_same_in_every_draw(value):
    model = tagger()
    model[0].weight.data[0] = value
    problem = prepare(model, (TOKENS, LABELS), "categorical")
    draws = finished(problem, jittered_run(problem)).draws["0.weight"]
    assert (draws[:, :, 0] == value).all() and draws[:, :, 1:].std((0, 1)).all()


def test_the_energy_does_not_depend_on_a_row_that_gets_no_gradient():
    problem = prepare(tagger(), (TOKENS, LABELS), "categorical")
    weights = [torch.stack([s.value.detach()] * 2) for s in problem.model.sampled]
    weights[0][1, 0] += 1
    potential = fastest_potential(problem, weights)
    terms, _ = potential.evaluate()
    assert potential.name == "batched"
    assert_close(terms[0], terms[1])


def test_a_row_that_another_layer_trains_is_sampled():
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    problem = prepare(model, (TOKENS, TOKENS), "categorical")
    assert finished(problem, jittered_run(problem)).draws["0.weight"][:, :, 0].all()
