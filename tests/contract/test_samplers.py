"""What both samplers promise of seeds and failing closures."""

import pytest
import torch

from contract.subjects import WITH_LR, assert_same, parameters, snapshot, train


@pytest.mark.subjects("exact", "minibatch")
def test_a_seed_reproduces_and_torchs_generator_governs_without_one(subject, device):
    def draw(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return train(subject(parameters((3, 4), (3, 4), device=device), seed=seed), 2)

    assert_same(draw(5, 0), draw(5, 1))
    assert_same(draw(None, 0), draw(None, 0))
    assert not torch.equal(draw(5, 0)[0], draw(6, 0)[0])
    assert not torch.equal(draw(None, 0)[0], draw(None, 1)[0])
    assert not torch.equal(*draw(5, 0))  # equal tensors get noise of their own


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_closure_that_raises_changes_nothing(subject, device, error):
    def closure():
        raise error

    optimizer = subject(parameters((3, 4), device=device))
    before = train(optimizer, 2), snapshot(optimizer)
    with pytest.raises(error):
        optimizer.step(closure)
    assert_same((train(optimizer, 0), optimizer.state_dict()), before)
