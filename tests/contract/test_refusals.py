"""What no back end can take is refused by name, before anything changes, and never crashes."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from contract.subjects import (
    MAKERS,
    WITH_LR,
    assert_same,
    parameters,
    slope,
    snapshot,
    train,
    values,
)


def resized(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


UNBACKED = {
    "freed": lambda like: resized(like.clone(), 0),
    "freed slice": lambda like: resized(torch.cat([like, like])[len(like) :], 0),
    "shrunken": lambda like: resized(like.clone(), like.nbytes - 8),
    "shrunken slice": lambda like: resized(torch.cat([like, like])[len(like) :], like.nbytes),
}
PARAMETERS = {
    **UNBACKED,
    "meta": lambda like: like.to("meta"),
    "wrapper": lambda like: TwoTensor(like, like.clone()),
    "expanded": lambda like: like[:1].expand_as(like),
    "sparse": torch.Tensor.to_sparse,
    "float8": lambda like: like.to(torch.float8_e4m3fn),
}
GRADIENTS = {
    **UNBACKED,
    "sparse": torch.Tensor.to_sparse,
    "wrapper": PARAMETERS["wrapper"],
}


def assert_refused(optimizer, closure, good):
    weights, before = good.detach().clone(), snapshot_of(optimizer, good)
    with pytest.raises((RuntimeError, TypeError, ValueError), match="'bad'"):
        optimizer.step(closure)
    assert_same(good.detach(), weights)
    assert_same(snapshot_of(optimizer, good), before)


def snapshot_of(optimizer, good):
    # NSHMC counts an attempt that raises, so that it does not repeat it.
    (group,) = optimizer.state_dict()["param_groups"]
    state = {key: value.clone() for key, value in optimizer.state.get(good, {}).items()}
    return {**group, "attempts": None}, state, len(optimizer.state)


@pytest.mark.parametrize("kind", PARAMETERS)
def test_a_parameter_that_cannot_be_written(subject, device, kind):
    (good,) = parameters((6, 50), device=device)
    bad = nn.Parameter(PARAMETERS[kind](values(6, 50, device=device)))
    closure = slope([good, bad], [torch.ones_like(good), torch.zeros_like(bad)])
    try:
        optimizer = subject([("good", good), ("bad", bad)])
    except TypeError as error:
        assert "'bad'" in str(error)
    else:
        assert_refused(optimizer, closure, good)


@pytest.mark.subjects(*MAKERS)
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", GRADIENTS)
def test_a_gradient_that_cannot_be_read(subject, device, kind, steps_before):
    good, bad = params = parameters((6, 50), (6, 50), device=device)
    optimizer = subject([("good", good), ("bad", bad)])
    train(optimizer, steps_before)
    grads = [torch.ones_like(good), GRADIENTS[kind](torch.ones_like(bad))]
    assert_refused(optimizer, slope(params, grads), good)
    assert all(weights.isfinite().all() for weights in train(optimizer, 1))


SPOILS = {
    "parameter freed": lambda param, state: resized(param, 0),
    "parameter reshaped": lambda param, state: setattr(param, "data", param.new_ones(7, 50)),
    "state freed": lambda param, state: [resized(t, 0) for t in state.values() if t.ndim],
    "state shrunken": lambda param, state: [resized(t, 64) for t in state.values() if t.ndim],
    "state reshaped": lambda param, state: state.update(
        {key: value[:3].clone() for key, value in state.items() if value.ndim}
    ),
}


@pytest.mark.parametrize("spoil", SPOILS)
def test_memory_that_goes_away_between_steps(subject, device, spoil):
    good, bad = params = parameters((6, 50), (6, 50), device=device)
    optimizer = subject([("good", good), ("bad", bad)])
    train(optimizer, 2)
    SPOILS[spoil](bad, optimizer.state[bad])
    assert_refused(optimizer, slope(params, [torch.ones_like(p) for p in params]), good)


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize("count", [0, 0.0, torch.tensor(-1.0), torch.tensor(torch.nan)], ids=repr)
def test_a_step_count_that_cannot_count(subject, device, count):
    good, bad = params = parameters((6, 50), (6, 50), device=device)
    optimizer = subject([("good", good), ("bad", bad)])
    train(optimizer, 2)
    optimizer.state[bad]["step"] = count
    assert_refused(optimizer, slope(params, [torch.ones_like(p) for p in params]), good)


@pytest.mark.subjects(*WITH_LR, backend="native")
@pytest.mark.parametrize(
    "bad",
    [{"lr": "1e-3"}, {"lr": None}, {"lr": torch.ones(2)}, {"betas": 0.9}, {"betas": ("0.9", 0.9)}],
    ids=str,
)
def test_an_option_of_the_wrong_kind(subject, bad):
    optimizer = subject(parameters((2,)))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=next(iter(bad))):
        optimizer.add_param_group({"params": parameters((3,)), **bad})
    assert_same(snapshot(optimizer), before)


@pytest.mark.subjects("exact", "minibatch", backend="native")
def test_samplers_refuse_the_first_fsdps_flat_shards(subject):
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    (shard,) = parameters((8,))
    _set_fsdp_flattened(shard)
    with pytest.raises(TypeError, match="cannot take shards"):
        subject([shard])
