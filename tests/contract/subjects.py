"""The table of optimizers that the contract suite runs, and one way to drive them all."""

import copy
import io
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

import softleap as sl

_ADAM = {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True}
_SAMPLER = {"hyper_scale": 1.0, "seed": 0}
_EXACT = {"warmup": 4, "leapfrog_steps": 2, **_SAMPLER}
_MINIBATCH = {"num_data": 50, "warmup": 4, **_SAMPLER}

MAKERS = {
    "adam": partial(sl.IHLAdam, alpha=1.0, **_ADAM),
    "ihl": partial(sl.IHLAdam, lr=0.01),
    "exact": partial(sl.NSHMC, prior=sl.SpikeSlab(), step_size=0.01, **_EXACT),
    "tuning": partial(sl.NSHMC, **_EXACT),
    "minibatch": partial(sl.StochasticNSHMC, prior=sl.SpikeSlab(), **_MINIBATCH),
    "pruning": partial(sl.StochasticNSHMC, temperature=0, sparsity=0.5, **_MINIBATCH),
}
IHL_ADAM = ("adam", "ihl")
WITH_LR = (*IHL_ADAM, "minibatch", "pruning")
# Early in its tuning NSHMC rejects most proposals, which would hide a wrong one.
MOVING = (*WITH_LR, "exact")
NOISELESS = (*IHL_ADAM, "pruning")


@dataclass(frozen=True)
class Subject:
    """Called like an optimizer's class."""

    name: str
    backend: str

    def __call__(self, params, **options):
        if self.backend == "torch":
            return torch.optim.Adam(params, **{**_ADAM, **options}, foreach=False, fused=False)
        # With no GPU "auto" means native, and is what users run.
        is_default = self.backend == "native" and not torch.cuda.is_available()
        return MAKERS[self.name](params, backend="auto" if is_default else self.backend, **options)

    @property
    def oracle(self):
        return replace(self, backend="torch" if self.name == "adam" else "reference")

    @property
    def steps(self):
        """Enough to end the warm-up, move the order and prune."""
        return {"ihl": 12, "pruning": 17}.get(self.name, 5)


def values(*shape, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(device)


def parameters(*shapes, device="cpu", dtype=torch.float64):
    return [nn.Parameter(values(*shape, device=device, dtype=dtype)) for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, form=lambda grad: grad):
    """Steps on a bowl that treats all elements alike. ``form`` repackages each gradient."""

    @torch.no_grad()
    def closure():
        loss = 0.0
        for param in dict.fromkeys(params_of(optimizer)):
            error = (param - 0.5).contiguous()
            param.grad = form(error)
            loss += error.abs().square().sum(dtype=torch.float64).item() / 2
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [param.detach().clone() for param in params_of(optimizer)]


def slope(params, grads):
    """A closure that reads no parameter and allocates nothing."""

    def closure():
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return 1.0

    return closure


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def snapshot(optimizer):
    return copy.deepcopy(optimizer.state_dict())


def assert_same(actual, expected):
    """Equal in every bit and type, through any nesting."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def assert_agree(actual, expected):
    """As near as two back ends come, whose noise is float32."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
