"""torch's private names stay in one module, and still mean what we take them to."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import softleap
from softleap._support import torch_private as private

PACKAGE = Path(softleap.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_module_uses_a_private_name_that_is_not_ours():
    paths = set(PACKAGE.rglob("*.py")) - {Path(private.__file__)}
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    ours, used = {"_asdict", "_replace", "_fields", "_make"}, set()
    for file, node in nodes:
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.Attribute):
            ours.add(node.attr) if isinstance(node.ctx, ast.Store) else used.add((file, node.attr))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            used |= {(file, n) for n in (*node.module.split("."), *(a.name for a in node.names))}
    assert len(used) > 1000
    assert sorted(use for use in used if is_private(use[1]) and use[1] not in ours) == []


def test_a_hook_or_the_profiler_watches_a_step():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert not private.is_step_watched(optimizer)
    with optimizer.register_step_post_hook(print):
        assert private.is_step_watched(optimizer)
    with torch.autograd.profiler.profile():
        assert private.is_step_watched(optimizer)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_mean_is_told_from_a_sum(reduction):
    x = torch.ones(3, requires_grad=True)
    for loss in (getattr(x, reduction)(), nn.MSELoss(reduction=reduction)(x, 0 * x.detach())):
        assert private.is_mean(loss) == (reduction == "mean")


def test_views_writes_and_storage():
    x = torch.ones(3)
    assert private.is_view(x[1:]) and not private.is_view(x) and not private.has_no_memory(x)
    assert private.storage_id(x[1:]) == private.storage_id(x) != private.storage_id(x.clone())
    assert not private.was_written(x) and private.was_written(x.add_(1))


def test_hooks_and_layer_families():
    layer = nn.BatchNorm3d(1)
    layer.register_forward_pre_hook(print)
    assert list(private.forward_pre_hooks(layer)) == [print]
    assert isinstance(layer, private.BatchNorm) and isinstance(nn.Dropout2d(), private.Dropout)
