"""Measures what only a fresh process can show, and prints it as JSON for test_process.py."""

import gc
import importlib
import json
import multiprocessing
import random
import resource
import sys
from functools import partial

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_info

STEPS = 100_000


def surroundings():
    return [
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
    ]


def openmp_runtimes():
    return sorted(pool["filepath"] for pool in threadpool_info() if pool["user_api"] == "openmp")


def in_a_child(function, *args):
    """The result from a forked process, or None if it hangs."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(function(*args)))
    child.start()
    result = receiver.recv() if receiver.poll(60) else None
    child.kill()
    return result


def importing():
    before, runtimes, modules = surroundings(), openmp_runtimes(), set(sys.modules)
    importlib.import_module("softleap")
    packages = {name.split(".")[0] for name in set(sys.modules) - modules}
    return {
        "packages": sorted(packages - sys.stdlib_module_names),
        "undisturbed": surroundings() == before,
        "openmp": [runtimes, openmp_runtimes()],
    }


def stepper(make, param):
    from contract.subjects import slope

    optimizer, closure = make([param.requires_grad_()]), slope([param], [torch.ones_like(param)])
    return optimizer, lambda: optimizer.step(closure)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def peak_over_state(make):
    """The rise of peak memory beyond the state, in units of the parameter's size."""
    _, step = stepper(make, torch.ones(4, 4))
    for _ in range(17):  # loads the code
        step()
    param = torch.empty(64, 64, 32, 32, memory_format=torch.channels_last).uniform_()
    optimizer, step = stepper(make, param)
    before = peak_bytes()
    for _ in range(17):
        step()
    state = sum(tensor.nbytes for tensor in optimizer.state[param].values())
    return (peak_bytes() - before - state) / param.nbytes


def growth(make, calls):
    """Python's blocks and resident bytes gained over so many calls of step()."""
    _, step = stepper(make, torch.linspace(-1, 1, 12).view(3, 4).clone())
    readings = []
    for count in (calls // 20, calls):
        for _ in range(count):
            step()
        gc.collect()
        readings.append(np.array([sys.getallocatedblocks(), psutil.Process().memory_info().rss]))
    return (readings[1] - readings[0]).tolist()


def after_a_fork(make):
    """Whether a child takes the parent's step, on a tensor that the kernels share out."""
    param = torch.linspace(-1, 1, 10_000).view(100, 100).clone()
    _, step = stepper(make, param)
    for _ in range(15):
        step()

    def two_steps():
        step()
        step()
        return param.tolist()

    return in_a_child(two_steps) == two_steps()


def main():
    report = importing()
    from contract.subjects import MAKERS, MOVING, WITH_LR

    torch.set_num_threads(1)
    exact = partial(MAKERS["exact"], leapfrog_steps=50)
    report["growth"] = {name: growth(MAKERS[name], STEPS) for name in ("ihl", "minibatch")}
    report["growth"]["exact"] = growth(exact, STEPS // 50)
    # A forked process starts its record of the peak afresh.
    report["peak"] = {name: in_a_child(peak_over_state, MAKERS[name]) for name in WITH_LR}
    torch.set_num_threads(2)
    report["fork"] = {name: after_a_fork(MAKERS[name]) for name in MOVING}
    report["openmp"].append(openmp_runtimes())
    print(json.dumps(report))


if __name__ == "__main__":
    main()
