"""No temporary as large as a parameter, and sizes beyond 32 bits."""

import mmap
from array import array

import psutil
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import softleap as sl
from contract.subjects import WITH_LR, parameters, slope
from softleap.kernels import launch, rules
from softleap.kernels.reference import driver


class Allocations(TorchDispatchMode):
    """Notes the element count of each new storage that an operation returns."""

    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given, made = (
            {
                leaf.untyped_storage().data_ptr(): leaf.numel()
                for leaf in tree_leaves(tree)
                if isinstance(leaf, torch.Tensor) and not leaf.is_meta
            }
            for tree in ((args, kwargs), result)
        )
        self.sizes += [size for address, size in made.items() if address not in given]
        return result


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_allocates_its_state_and_nothing_else_of_full_size(
    subject, device, layout, dtype, monkeypatch
):
    if subject.name not in WITH_LR and dtype == torch.bfloat16:
        pytest.skip("NSHMC takes no 16-bit parameters")
    monkeypatch.setattr(driver, "CHUNK", 1024)  # the reference's bound, made small
    (values,) = parameters((8, 8, 5, 5), device=device, dtype=dtype)
    param = nn.Parameter(values.detach().to(memory_format=layout))
    closure = slope([param], [param.detach().cos()])
    optimizer = subject([param])
    if subject.name not in WITH_LR:  # its warm-up is plain PyTorch
        for _ in range(subject.steps):
            optimizer.step(closure)
    made = len(optimizer.state.get(param, ()))
    for step in range(16):  # the first and the last make the state, infer the prior and prune
        with Allocations() if step in (0, 15) else torch.enable_grad() as seen:
            optimizer.step(closure)
        if seen:
            mirrors = len(optimizer.state[param]) - 1 if step == made == 0 else 0
            assert sum(size >= param.numel() for size in seen.sizes) == mirrors


BEYOND = 2**31 + 2**12 + 5


def untouched(size):
    """Zeros that take memory only where they are written."""
    return torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.bfloat16)


def needs_gigabytes(count):
    if psutil.virtual_memory().available < count * 2**30:
        pytest.skip(f"needs {count} GiB of free memory")


@pytest.mark.large
@pytest.mark.subjects("ihl", "minibatch", backend="native")
def test_more_elements_than_32_bits_count(subject, threads):
    needs_gigabytes(14)
    threads(2)
    places = [0, 2**30, 2**31 - 1, 2**31, BEYOND - 1]
    param, small = untouched(BEYOND), untouched(5)
    param.grad, small.grad = untouched(BEYOND), torch.ones_like(small)
    param.grad[places] = 1
    options = {} if subject.name == "ihl" else {"prior": sl.Flat(), "temperature": 0}
    optimizer, oracle = subject([param], **options), subject.oracle([small], **options)
    oracle.step()
    if subject.name == "minibatch":  # its own float32 state would take 16 GiB
        state = {"momentum": untouched(BEYOND), "grad_rms": untouched(BEYOND)}
        optimizer.state[param] = state
    optimizer.step()
    assert small.all()
    torch.testing.assert_close(param[places], small, rtol=2**-6, atol=0)
    assert param.view(torch.int16).count_nonzero() == len(places)


@pytest.mark.large
def test_the_exact_samplers_noise_and_sums_beyond_32_bits(threads):
    """NSHMC itself would need 80 GiB, so this runs its kernels."""
    needs_gigabytes(6)
    threads(2)
    momentum, kinetic = untouched(BEYOND), torch.zeros(1, dtype=torch.float64)
    launch(rules.DRAW_MOMENTUM, ([momentum], [None]), array("d"), sums=kinetic)
    assert kinetic.item() == pytest.approx(BEYOND / 2, abs=5 * (BEYOND / 2) ** 0.5)
    head, tail = momentum[: 2**12].float(), momentum[2**31 : 2**31 + 2**12].float()
    assert tail.std() == pytest.approx(1, abs=5 / 2**6.5) and (head * tail).mean().abs() < 5 / 2**6
