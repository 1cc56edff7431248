"""Checkpoints and copies resume bit for bit, and a wrong one changes nothing."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from contract.subjects import (
    IHL_ADAM,
    MAKERS,
    WITH_LR,
    Subject,
    assert_agree,
    assert_same,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)

SHAPES = (3, 100), (5,), ()


def in_two_groups(subject, device="cpu", dtype=torch.float32, **options):
    first, *others = parameters(*SHAPES, device=device, dtype=dtype)
    groups = [{"params": [("a", first)]}, {"params": list(zip("bc", others, strict=True))}]
    return subject(groups, **options)


def resume(optimizer, source, checkpoint):
    # The optimizer first: it must not depend on the weights being there yet.
    optimizer.load_state_dict(checkpoint)
    for param, weights in zip(params_of(optimizer), params_of(source), strict=True):
        param.detach().copy_(weights)
    return optimizer


COPIES = {
    "file": lambda source, fresh: resume(fresh, source, through_a_file(source.state_dict())),
    "live state_dict": lambda source, fresh: resume(fresh, source, source.state_dict()),
    "deepcopy": lambda source, _: copy.deepcopy(source),
    "pickle": lambda source, _: pickle.loads(pickle.dumps(source)),
}


@pytest.mark.subjects(*MAKERS)
@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("pause", [0, 3, 17])
def test_a_copy_goes_on_bit_for_bit_and_shares_nothing(subject, device, way, pause):
    source = in_two_groups(subject, device)
    train(source, min(pause, subject.steps))
    twin = COPIES[way](source, in_two_groups(subject, device))
    assert_same(train(source, subject.steps), train(twin, subject.steps))
    assert_same(twin.state_dict(), source.state_dict())


@pytest.mark.subjects(*WITH_LR)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
def test_the_state_keeps_its_types(subject, device, dtype):
    source, fresh = (in_two_groups(subject, device, dtype) for _ in range(2))
    train(source, 3)
    twin = COPIES["file"](source, fresh)
    assert_same(twin.state_dict(), source.state_dict())
    assert_same(train(source, 3), train(twin, 3))


@pytest.mark.subjects(*IHL_ADAM)
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float64], ids=str)
def test_state_dtype_comes_with_the_checkpoint(subject, device, state_dtype):
    source = in_two_groups(subject, device, state_dtype=state_dtype)
    train(source, 3)
    twin = COPIES["file"](source, in_two_groups(subject, device))
    assert twin.state[params_of(twin)[0]]["exp_avg_sq"].dtype == state_dtype
    assert_same(train(source, 3), train(twin, 3))


def test_a_checkpoint_moves_between_back_ends_and_devices(subject, device):
    other = Subject(subject.name, "native" if subject.backend == "reference" else "reference")
    source = in_two_groups(other, dtype=torch.float64)
    train(source, 3)
    twin = COPIES["file"](source, in_two_groups(subject, device, torch.float64))
    assert twin.backend == twin.defaults["backend"] != source.backend
    assert_agree([weights.cpu() for weights in train(twin, 2)], train(source, 2))


def test_the_seed_comes_with_the_checkpoint_and_an_old_one_rewinds(subject, device):
    source = in_two_groups(subject, device)
    train(source, 3)
    start, checkpoint = copy.deepcopy(source), snapshot(source)
    expected = train(source, 3)
    options = {} if subject.name in IHL_ADAM else {"seed": 1}
    for optimizer in (source, in_two_groups(subject, device, **options)):
        assert_same(train(resume(optimizer, start, checkpoint), 3), expected)


def test_string_keys_and_a_wrappers_own_state_survive(subject):
    source = in_two_groups(subject)
    train(source, 2)
    source.state["wrapper"] = {"count": torch.tensor(3), "mode": "slow"}
    source.state[params_of(source)[0]]["note"] = "kept"
    checkpoint = source.state_dict()
    checkpoint["state"] = {str(key): state for key, state in checkpoint["state"].items()}
    twin = resume(in_two_groups(subject), source, checkpoint)
    assert_same(twin.state_dict(), source.state_dict())


@pytest.mark.subjects(*WITH_LR, backend="native")
def test_numpy_options_load_with_weights_only(subject):
    optimizer = in_two_groups(subject, lr=np.float64(0.5), betas=np.array([0.5, 0.75]))
    train(optimizer, 1)
    group = through_a_file(optimizer.state_dict())["param_groups"][0]
    assert (group["lr"], group["betas"]) == (0.5, (0.5, 0.75))


@pytest.mark.subjects(*WITH_LR)
def test_counting_goes_on_past_float32s_last_whole_number(subject, device):
    optimizer = in_two_groups(subject, device)
    train(optimizer, 1)
    checkpoint = snapshot(optimizer)
    checkpoint["state"][0]["step"] = 2**24  # as an old torch wrote it
    optimizer.load_state_dict(checkpoint)
    optimizer.state[params_of(optimizer)[1]]["step"] = torch.tensor(2.0**24 - 1)
    train(optimizer, 3)
    steps = [state["step"].item() for state in optimizer.state.values()]
    assert steps == [2**24 + 3, 2**24 + 2, 4]


def each_tensor(change):
    def spoil(checkpoint):
        state = checkpoint["state"][1]
        state.update({key: change(value) for key, value in state.items() if value.ndim})

    return spoil


FAULTS = {
    r"'b' has shape \(1,\), not \(5,\)": each_tensor(lambda value: value[:1]),
    "'b' is a list, not a tensor": each_tensor(torch.Tensor.tolist),
    "'b' is torch.complex64": each_tensor(lambda value: value * 1j),
    "another kind of optimizer": lambda c: c["state"].update({2: {"sum": torch.ones(())}}),
    r"sizes \[1\], not \[1, 2\]": lambda c: c["param_groups"].pop(),
    "format 2.*upgrade": lambda c: c["param_groups"][1].update(format=2),
    "lr": lambda c: c["param_groups"][1].update(lr=-1.0),
    "not an optimizer's state_dict": lambda c: c.pop("state"),
}


@pytest.mark.subjects(backend="native")
@pytest.mark.parametrize("cause", FAULTS)
def test_a_wrong_checkpoint_is_refused_whole(subject, cause):
    optimizer = in_two_groups(subject)
    train(optimizer, 1)
    checkpoint = snapshot(optimizer)
    FAULTS[cause](checkpoint)
    train(optimizer, 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(checkpoint)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.subjects("adam")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_checkpoints_pass_to_and_from_adam(subject, device, dtype):
    for first, second in [(subject.oracle, subject), (subject, subject.oracle)]:
        source = in_two_groups(first, device, dtype, betas=(0.8, 0.9))
        train(source, 5)
        twin = COPIES["file"](source, in_two_groups(second, device, dtype))
        torch.testing.assert_close(train(twin, 5), train(source, 5))


@pytest.mark.subjects("ihl")
def test_what_adams_checkpoint_lacks_comes_from_this_optimizer(subject):
    adam = torch.optim.AdamW(parameters((4,)), lr=0.5, fused=True)
    train(adam, 2)
    ours = subject(parameters((4,)), alpha=0.7, delta=1e-3)
    ours.load_state_dict(adam.state_dict())
    (group,) = ours.param_groups
    assert (group["lr"], group["decoupled_weight_decay"]) == (0.5, True)
    assert (group["order"], group["delta"], group["fused"]) == (0.7, 1e-3, None)


@pytest.mark.subjects("exact", "minibatch", backend="native")
def test_a_sampler_refuses_adams_moments(subject):
    adam = torch.optim.Adam(parameters((4,)))
    train(adam, 1)
    with pytest.raises(ValueError, match=r"another kind of optimizer|NSHMC has no lr"):
        subject(parameters((4,))).load_state_dict(adam.state_dict())


@pytest.mark.subjects(backend="native")
def test_load_hooks_see_what_they_would_with_adam(subject):
    source, twin = in_two_groups(subject), in_two_groups(subject)
    train(source, 1)
    seen = []
    twin.register_load_state_dict_pre_hook(lambda _, given: given["nested"])
    twin.register_load_state_dict_post_hook(lambda optimizer: seen.append(snapshot(optimizer)))
    twin.load_state_dict({"nested": source.state_dict()})
    assert_same(seen, [source.state_dict()])


@pytest.mark.subjects(backend="native")
@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_keeps_to_its_own_process(subject, way):
    assert COPIES[way](in_two_groups(subject, process_group=False), None).process_group is False


def test_a_model_and_its_optimizer_are_copied_as_a_pair(subject):
    model = nn.Linear(3, 2)
    pair = model, subject(model.parameters())
    train(pair[1], 2)
    twin_model, twin = copy.deepcopy(pair)
    assert_same(train(pair[1], 2), train(twin, 2))
    assert_same(twin_model.state_dict(), model.state_dict())


@pytest.mark.subjects(*WITH_LR)
def test_asking_torch_for_a_fresh_optimizers_state_changes_no_later_step(subject, device):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    asked, untouched = (parameters((3, 4), (3,), device=device) for _ in range(2))
    optimizer = subject(asked)
    assert get_optimizer_state_dict(torch.nn.ParameterList(asked), optimizer)["state"]
    assert_same(train(optimizer, 3), train(subject(untouched), 3))
