import torch
from torch import nn

from softleap._support.overflow import NanForAssertions


def test_a_bad_probability_gives_nan_where_torch_would_assert():
    loss, y = nn.BCELoss(reduction="sum"), torch.tensor([0.0, 1.0])
    good = torch.tensor([0.2, 0.7])
    with NanForAssertions():
        found = loss(good, y), loss(torch.tensor([0.2, torch.nan]), y)
    assert found[0] == loss(good, y) and found[1].isnan()
