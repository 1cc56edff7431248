import copy

import pytest
import torch

import softleap as sl

each_backend = pytest.mark.parametrize("backend", ["native", "reference"])


def regression(dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    x = torch.randn(64, 5, dtype=dtype)
    return model.to(dtype), lambda m: (m(x) - x.sum(1, keepdim=True).sin()).square().mean()


def train(model, loss_of, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "maximize": True, "amsgrad": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.5, 0.9), "eps": 1e-3},
    ],
    ids=["plain", "coupled", "decoupled"],
)
def test_order_one_follows_adam_for_a_thousand_steps(dtype, options, backend):
    torch.manual_seed(0)
    ours = torch.randn(301, dtype=dtype, requires_grad=True)
    theirs = copy.deepcopy(ours)
    ihl = sl.IHLAdam([ours], alpha=1.0, backend=backend, **options)
    adam = torch.optim.Adam([theirs], foreach=False, **options)
    for grad in torch.randn(1000, 301, dtype=dtype):
        ours.grad = theirs.grad = grad
        ihl.step()
        adam.step()
    # One rounding per step, of values up to about 4, adding up as a random walk.
    tolerance = 4 * torch.finfo(dtype).eps * 1000**0.5
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    assert list(ihl.state[ours]) == list(adam.state[theirs])
    for key, value in adam.state[theirs].items():
        torch.testing.assert_close(ihl.state[ours][key].to(dtype), value.to(dtype))


def test_back_ends_train_alike_under_the_default_schedule():
    runs = []
    for backend in ("native", "reference"):
        model, loss_of = regression(torch.float64)
        optimizer = sl.IHLAdam(model.parameters(), lr=0.02, backend=backend)
        runs.append(train(model, loss_of, optimizer, 200))
        assert optimizer.param_groups[0]["order"] < 0.75
    assert runs[0][-1] < 0.2 * runs[0][0]
    assert runs[0] == pytest.approx(runs[1], rel=1e-6)


def test_each_group_has_its_own_options():
    options = [{"alpha": 0.5, "lr": 0.1}, {"alpha": 1.0, "amsgrad": True}, {"alpha": 0.8}]
    together, alone = ([torch.linspace(-1, 1, 9) for _ in options] for _ in range(2))
    groups = [{"params": [p], **own} for p, own in zip(together, options, strict=True)]
    optimizers = [sl.IHLAdam([p], **own) for p, own in zip(alone, options, strict=True)]
    optimizers.append(sl.IHLAdam(groups))
    for grad in torch.randn(5, 9):
        for param in together + alone:
            param.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, rtol=0, atol=0)


def test_weights_at_zero_move():
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    sl.IHLAdam([param], alpha=0.6).step()
    assert param.tolist() == pytest.approx([-1e-3] * 3, rel=1e-2)


@each_backend
def test_adams_moments_change_units_whichever_loads_first(backend):
    weights, grad = torch.randn(2, 20, dtype=torch.float64)
    source = [weights.clone(), weights.clone()]
    adam = torch.optim.Adam(source, amsgrad=True, lr=0)
    source[0].grad = source[1].grad = grad
    adam.step()

    params = [torch.zeros_like(weights), torch.zeros_like(weights)]
    ihl = sl.IHLAdam(params, alpha=0.6, backend=backend)
    ihl.load_state_dict(adam.state_dict())
    for param in params:
        param.copy_(weights)
    for param in (params[0], params[1]):  # the second has no gradient at first
        param.grad = grad
        ihl.step()
    for _ in range(2):
        adam.step()
        source[1].grad = None

    factor = (weights.abs() + 1e-8) ** 0.4 / 0.6
    for ours, theirs in zip(params, source, strict=True):
        for key, power in [("exp_avg", 1), ("exp_avg_sq", 2), ("max_exp_avg_sq", 2)]:
            torch.testing.assert_close(
                ihl.state[ours][key], adam.state[theirs][key] * factor**power
            )


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"eps": -1},
        {"betas": (0.9, 1.0)},
        {"weight_decay": -1},
        {"alpha": 0.0},
        {"alpha": 1.5},
        {"alpha": "cost"},
        {"delta": 0},
        {"state_dtype": torch.float16},
        {"backend": "cuda"},
        {"capturable": True},
        {"differentiable": True},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        sl.IHLAdam([torch.zeros(1)], **bad)
    optimizer = sl.IHLAdam([torch.zeros(1)])
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        optimizer.add_param_group({"params": [torch.zeros(1)], **bad})
    assert len(optimizer.param_groups) == 1


def test_a_closure_may_return_anything():
    assert sl.IHLAdam([torch.zeros(1)]).step(lambda: {"loss": 1}) == {"loss": 1}
