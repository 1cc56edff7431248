"""Tensors in any layout give the result of plain ones, wherever their memory moves."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from contract.subjects import (
    NOISELESS,
    assert_agree,
    assert_same,
    parameters,
    params_of,
    train,
    values,
)
from softleap.kernels import rows

LAYOUTS = {
    "transposed": lambda base: base.transpose(0, 2),
    "channels_last": lambda base: base.permute(0, 3, 1, 2),
    "rows": lambda base: base[1:3],
    "columns": lambda base: base[..., 1:4],
    "every other": lambda base: base[..., ::2].transpose(0, 1),
    "negative view": lambda base: torch._neg_view(base[1:]),
}

GRADIENTS = {
    "transposed": lambda grad: grad.mT.contiguous().mT,
    "channels_last": lambda grad: grad.contiguous(memory_format=torch.channels_last),
    "sliced": lambda grad: torch.stack([grad, grad + 1], -1)[..., 0],
    "stride 0": lambda grad: grad[:1].expand_as(grad),
    "negative view": lambda grad: torch._neg_view(-grad),
    "requires grad": lambda grad: grad.requires_grad_(),
    "float32": lambda grad: grad.float(),
}


@pytest.fixture
def forbid_the_slow_path(monkeypatch):
    def fail(*_):
        pytest.fail("a row went through admit()")

    return lambda: monkeypatch.setattr(rows, "sharing_memory", fail)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_is_updated_and_its_neighbours_are_not(subject, device, layout):
    base = values(4, 3, 5, 6, device=device)
    expected_base = base.clone()
    param = nn.Parameter(LAYOUTS[layout](base))
    order = torch.empty_like(param).dim_order()  # noise is dealt out in memory order
    plain = nn.Parameter(param.detach().permute(order).resolve_neg().contiguous().clone())

    (result,) = train(subject([param]), subject.steps)
    (expected,) = train(subject.oracle([plain]), subject.steps)

    assert_agree(result.permute(order), expected)
    assert not torch.equal(base, expected_base)
    LAYOUTS[layout](expected_base).copy_(result)
    assert_same(base, expected_base)


@pytest.mark.parametrize("form", GRADIENTS)
def test_a_gradient_may_be_unlike_its_parameter(subject, device, form):
    def plain(grad):
        return torch.empty_like(grad).copy_(GRADIENTS[form](grad))

    ours, theirs = parameters((2, 3, 4, 5), (2, 3, 4, 5), device=device)
    ours.grad_dtype = None
    result = train(subject([ours]), subject.steps, GRADIENTS[form])
    assert_agree(result, train(subject.oracle([theirs]), subject.steps, plain))


@pytest.mark.subjects(*NOISELESS)
def test_a_gradient_may_be_the_parameter_itself(subject, device):
    ours, theirs = parameters((9, 40), (9, 40), device=device)
    optimizers = subject([ours]), subject.oracle([theirs])
    for _ in range(3):
        ours.grad, theirs.grad = ours.detach(), theirs.detach().clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_agree(ours, theirs)


MOVES = {
    "new data": lambda model: setattr(model.weight, "data", model.weight.detach().clone()),
    "gaps": lambda model: setattr(model.weight, "data", GRADIENTS["sliced"](model.weight.detach())),
    "share_memory": nn.Module.share_memory,
    "to float64": nn.Module.double,
    "to channels_last": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_live_weights_are_updated_after_a_move(subject, device, move, steps_before):
    results = []
    for make in (subject, subject.oracle):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2, device=device)
        optimizer = make(model.parameters())
        train(optimizer, steps_before)
        old = model.weight.detach()
        before = old.clone()
        # The oracle stays put, unless a new memory order deals out the noise differently.
        if make is subject or (move == "to channels_last" and make.name not in NOISELESS):
            MOVES[move](model)
        train(optimizer, 3)
        results.append([param.detach().double() for param in model.parameters()])
        assert not torch.equal(model.weight.float(), before)
        assert old.data_ptr() == model.weight.data_ptr() or torch.equal(old, before)
    assert_agree(*results)


@pytest.mark.subjects(backend="native")
def test_only_one_step_pays_for_a_change_of_layout(subject, device, forbid_the_slow_path):
    model = nn.Conv2d(3, 4, 2, bias=False, device=device)
    optimizer = subject(model.parameters())
    train(optimizer, 2)
    model.to(memory_format=torch.channels_last)
    train(optimizer, 1, GRADIENTS["channels_last"])
    forbid_the_slow_path()
    train(optimizer, subject.steps, GRADIENTS["channels_last"])


@pytest.mark.subjects(backend="native")
def test_strides_of_size_one_dimensions_do_not_matter(subject, device, forbid_the_slow_path):
    def odd_strides(grad):
        return grad.as_strided(grad.shape, (3, 1, 7, 99))

    ours, theirs = parameters((4, 3, 1, 1), (4, 3, 1, 1), device=device)
    expected = train(subject([theirs]), 3)
    ours.data = ours.detach().as_strided(ours.shape, (3, 1, 3, 3))
    optimizer = subject([ours])
    train(optimizer, 1)
    forbid_the_slow_path()
    assert_same(train(optimizer, 2, odd_strides), expected)


def test_empty_and_scalar_tensors_among_sizes_at_every_edge(subject, device, threads):
    threads(2)
    edges = [(edge + by, 1) for edge in (16, 256, 2048, 8192) for by in (-1, 0, 1)]
    shapes = [(0,), (), *edges[:6], (3, 0, 2), *edges[6:], (1,), (), (0, 4)]
    ours, theirs = (parameters(*shapes, device=device) for _ in range(2))
    assert_agree(train(subject(ours), 2), train(subject.oracle(theirs), 2))
    assert not any(map(torch.equal, ours[-3:-1], parameters(*shapes[-3:-1], device=device)))


def test_empty_groups_and_parameters_without_a_gradient(subject, device):
    live, frozen = parameters((3, 4), (5,), device=device)
    frozen.requires_grad_(False)
    optimizer = subject([{"params": []}, {"params": [frozen, live]}, {"params": []}])

    def closure():
        live.grad = live.detach().clone()
        return live.detach().square().sum() / 2

    for _ in range(subject.steps):
        optimizer.step(closure)
    assert not torch.equal(live, values(3, 4, device=device))
    assert torch.equal(frozen, values(5, device=device)) and frozen not in optimizer.state


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_not_raced_over(subject, device, threads):
    threads(2)
    ours, theirs = parameters((100, 100), (100, 100), device=device)
    result = train(subject([ours, ours]), 3)
    threads(1)
    assert_agree(result, train(subject.oracle([theirs, theirs]), 3))


def test_a_graph_from_before_a_step_refuses_to_go_backward(subject, device):
    optimizer = subject(parameters((3, 4), (5,), device=device))
    train(optimizer, 1)
    losses = [param.square().sum() for param in params_of(optimizer)]
    train(optimizer, 1)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_model_or_one_layer_still_saves_by_itself(subject, device, tmp_path):
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(2, 2)).to(device)
    train(subject(model.parameters()), 1)
    save_file(model.state_dict(), tmp_path / "model")
    assert_same(load_file(tmp_path / "model", device.type), model.state_dict())
    torch.save(model[1].state_dict(), tmp_path / "layer")
    assert (tmp_path / "layer").stat().st_size < model[0].weight.nbytes / 10
