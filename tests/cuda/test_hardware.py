"""What only a GPU can show: waits, streams, threads and a second card."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import softleap as sl
from softleap.optim.stochastic_nshmc import PRUNE_EVERY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_backend = pytest.mark.parametrize("backend", ["native", "reference"])
_BUSY_CYCLES = 10**9


def parameters(device="cuda", dtype=torch.float32):
    shapes = [(3,), (40, 40), (2**20 + 1,)]
    params = [torch.ones(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


@contextmanager
def counting_waits():
    """Yields a list that ends up with torch's report of each synchronisation."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [w for w in caught if "called a synchronizing" in str(w.message)]


def test_a_wait_is_noticed():
    with counting_waits() as waits:
        torch.ones((), device="cuda").item()
    assert len(waits) == 1


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ihl_adam_never_waits(backend, dtype):
    optimizer, loss = sl.IHLAdam(parameters(dtype=dtype), backend=backend), torch.ones(()).cuda()
    with counting_waits() as waits:
        for _ in range(10):
            optimizer.step(loss=loss)
            optimizer.observe(loss)
            optimizer.step()
    assert not waits


@each_backend
def test_a_step_returns_while_the_gpu_is_still_busy(backend):
    """This also sees waits inside the driver, which torch cannot report."""
    optimizer, loss = sl.IHLAdam(parameters(), backend=backend), torch.ones(()).cuda()
    for _ in range(10):  # loads the kernels and fills the allocators' caches
        optimizer.step(loss=loss)
    torch.cuda.synchronize()
    torch.cuda._sleep(_BUSY_CYCLES)
    awake = torch.cuda.current_stream().record_event()
    optimizer.step(loss=loss)
    assert not awake.query()


@each_backend
def test_ordinary_minibatch_steps_never_wait(backend):
    sampler = sl.StochasticNSHMC(parameters(), num_data=100, sparsity=0.5, backend=backend)
    sampler.step()  # draws the prior's scales
    with counting_waits() as waits:
        for _ in range(PRUNE_EVERY - 2):
            sampler.step()
    assert not waits


@each_backend
def test_a_transition_waits_once_warm_up_included(backend):
    params = parameters()[:2]
    sampler = sl.NSHMC(params, sl.SpikeSlab(), leapfrog_steps=3, warmup=30, backend=backend)

    def closure():
        loss = sum(param.square().sum() for param in params)
        loss.backward()
        return loss

    sampler.step(closure)  # builds its scratch space
    with counting_waits() as waits:
        for _ in range(40):
            sampler.step(closure)
    assert len(waits) == 40


@each_backend
def test_a_step_queues_behind_the_current_stream(backend):
    params, side = parameters(), torch.cuda.Stream()
    optimizer = sl.IHLAdam(params, lr=0.25, betas=(0, 0), alpha=1.0, backend=backend)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(_BUSY_CYCLES // 10)
        torch._foreach_neg_([param.grad for param in params])
        optimizer.step()  # on any other stream, it would see the old gradients
    torch.cuda.synchronize()
    torch.testing.assert_close(params, parameters())


def test_a_thread_that_has_never_used_cuda_can_step():
    params = parameters()
    optimizer = sl.IHLAdam(params, lr=0.25, alpha=1.0, backend="native")
    optimizer.step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(optimizer.step).result()
    torch.testing.assert_close(params, [param / 2 for param in parameters()])


@each_backend
def test_one_optimizer_over_the_cpu_and_every_card(backend):
    devices = [*(f"cuda:{index}" for index in reversed(range(torch.cuda.device_count()))), "cpu"]
    params = [param for device in devices for param in parameters(device)]
    current = torch.cuda.current_device()
    sl.IHLAdam(params, lr=0.25, alpha=1.0, backend=backend).step()
    assert torch.cuda.current_device() == current
    torch.testing.assert_close(params, [torch.full_like(param, 0.75) for param in params])
