import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import softleap as sl


@pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")
def test_a_budget_in_multiply_adds_is_met_and_spares_the_cheap_weights():
    x, y = load_digits(return_X_y=True)
    data = torch.tensor(x / 16).view(-1, 1, 8, 8), y
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)
    options = {"sparsity": 0.8, "epochs": 10, "seed": 0, "progress": False}
    post = sl.fit(nn.Sequential(*layers), data, "categorical", budget="multiply-adds", **options)
    model, allowed = post.sparse_model(), 0.2 * (36 * 144 + 1440)
    for convolution, linear in [
        (model[0].weight, model[4].weight),
        (post.draws["0.weight"][0, -1], post.draws["4.weight"][0, -1]),
    ]:
        assert 0.95 * allowed < 36 * convolution.count_nonzero() + linear.count_nonzero() <= allowed
    assert model[4].weight.count_nonzero() > 0.2 * 1440
    assert post.evaluate(data)["accuracy"] > 0.85 and "of the multiply-adds" in str(post.summary())
