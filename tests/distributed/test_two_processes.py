"""DDP, FSDP2 and distributed checkpoints. One torchrun of this file runs every check on two gloo
ranks over loopback, and each test then reads its check's outcome."""

import copy
import json
import os
import pickle
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import softleap as sl
from contract.subjects import assert_same
from softleap.kernels import rows

if __name__ == "__main__":  # slow imports, which only the ranks need
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as sd
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

_MINIBATCH = partial(sl.StochasticNSHMC, num_data=16, warmup=12, temperature=0.1)
OPTIMIZERS = {
    "ihl": partial(sl.IHLAdam, lr=0.05, weight_decay=0.01, amsgrad=True),
    "reference": partial(sl.IHLAdam, lr=0.05, backend="reference"),
    "narrow": partial(sl.IHLAdam, lr=0.05, state_dtype=torch.bfloat16),
    "spike": partial(_MINIBATCH, prior=sl.SpikeSlab()),
    "sparse": partial(_MINIBATCH, sparsity=0.5),
    "exact": partial(sl.NSHMC, warmup=10, leapfrog_steps=2, step_size=0.01),
}
WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp with bucket views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
    "alone": lambda model: model,
}
CHECKS = {}


def check(*cases):
    def register(function):
        for case in cases or [()]:
            CHECKS["-".join([function.__name__, *case])] = partial(function, *case)

    return register


class Job:
    """A regression of which each rank sees half, with a seed of its own. The shards of its layers
    are uneven, and those of the last are empty on one rank."""

    def __init__(self, wrapper, name, dtype=torch.float64, optimizer=None, **options):
        torch.manual_seed(0)
        x = torch.randn(16, 4, dtype=dtype)
        layers = nn.Sequential(nn.Linear(4, 75), nn.Tanh(), nn.Linear(75, 1, bias=False))
        self.model = WRAPPERS[wrapper](layers.to(dtype))
        if wrapper == "alone":
            self.x, options = x, {"process_group": False, **options}
        else:
            self.x = x.chunk(2)[dist.get_rank()]
        torch.manual_seed(0 if wrapper == "alone" else dist.get_rank())
        self.optimizer = (optimizer or OPTIMIZERS[name])(self.model.parameters(), **options)
        self.reduce = torch.sum if name == "exact" else torch.mean

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.reduce((self.model(self.x)[:, 0] - 3 * self.x.sin().sum(1)).square())
        loss.backward()
        return loss

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.step(self.closure)
        params = (param.detach() for param in self.model.parameters())
        return [p.full_tensor() if isinstance(p, DTensor) else p.clone() for p in params]

    @property
    def groups(self):
        return [{**group, "params": None} for group in self.optimizer.param_groups]


def assert_same_on_both_ranks(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    assert_same(*both)


@check(
    *[("ddp", name) for name in ("ihl", "spike", "sparse", "exact")],
    ("ddp with bucket views", "ihl"),
    ("fsdp", "ihl"),
    ("fsdp", "reference"),
)
def ranks_agree_and_match_one_process(wrapper, name):
    job, alone = Job(wrapper, name), Job("alone", name)
    start, weights = job.train(0), job.train(34)
    assert_same_on_both_ranks((weights, job.groups))
    torch.testing.assert_close(weights, alone.train(34), rtol=0, atol=1e-9)
    assert not any(map(torch.equal, weights, start))
    assert job.groups[0].get("order", 0) < 0.85


@check(("ihl",), ("sparse",))
def bfloat16_replicas_round_alike(name):
    assert_same_on_both_ranks(Job("ddp", name, torch.bfloat16).train(17))


@check(("spike",), ("exact",))
def a_sampler_may_be_made_before_the_ranks_meet(name):
    def early(params):
        with mock.patch.object(dist, "is_initialized", lambda: False):
            return OPTIMIZERS[name](params)

    assert_same_on_both_ranks(Job("ddp", name, optimizer=early).train(2))


@check()
def observed_costs_take_one_collective_per_step():
    optimizer = sl.IHLAdam([torch.zeros(1)])
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for cost in (1.0, 2.0, 6.0):
            optimizer.observe(cost + dist.get_rank())
        optimizer.step()
    assert all_reduce.call_count == 1 and optimizer.param_groups[0]["cost"][:2] == (1, 3.5)


@check()
def shards_take_the_fast_path_and_autograd_sees_the_write():
    job = Job("fsdp", "narrow", torch.float32)
    job.train(1)
    first = next(job.model.parameters())
    version = first._version
    with mock.patch.object(rows, "_check", side_effect=AssertionError("the slow path ran")):
        job.closure()
        job.optimizer.step()
    assert first._version > version
    moment = job.optimizer.state[first]["exp_avg"]
    assert (moment.dtype, moment.placements) == (torch.bfloat16, first.placements)


@check()
def a_gradient_or_loss_may_be_placed_unlike_the_parameter():
    mesh, start = init_device_mesh("cpu", (2,)), torch.linspace(-1, 1, 12).view(3, 4)
    plain = start.clone()
    params = [distribute_tensor(start.clone(), mesh, [at]) for at in (Shard(0), Replicate())]
    spread, alone = sl.IHLAdam(params), sl.IHLAdam([plain], process_group=False)
    part = partial(DTensor.from_local, device_mesh=mesh, placements=[Partial()])
    for step in range(3):
        plain.grad = 3 * start + 2 * step
        for param in params:
            param.grad = part((dist.get_rank() + 1) * start + step)
        spread.step(loss=part(torch.tensor(2.0)))
        alone.step(loss=4.0)
    torch.testing.assert_close([param.full_tensor() for param in params], [plain, plain])
    assert spread.param_groups[0]["cost"] == alone.param_groups[0]["cost"]


def resumed(source, fresh, **options):
    """Saves one job with torch.distributed.checkpoint, and loads it into another."""
    folder, options = Path(sys.argv[1], "checkpoint"), sd.StateDictOptions(**options)

    def state_of(job):
        model, optimizer = sd.get_state_dict(job.model, job.optimizer, options=options)
        return {"model": model, "optimizer": optimizer}

    dcp.save(state_of(source), checkpoint_id=folder)
    dcp.load(state := state_of(fresh), checkpoint_id=folder)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    sd.set_state_dict(fresh.model, fresh.optimizer, **parts, options=options)
    return fresh


@check(
    *[("ddp", name) for name in ("ihl", "spike", "sparse", "exact")],
    ("fsdp", "narrow"),
    ("fsdp", "ihl", "flatten_optimizer_state_dict"),
    ("ddp", "spike", "flatten_optimizer_state_dict"),
    ("fsdp", "ihl", "full_state_dict"),
)
def a_distributed_checkpoint_resumes_bit_for_bit(wrapper, name, *options):
    source = Job(wrapper, name)
    source.train(17)
    twin = resumed(source, Job(wrapper, name), **dict.fromkeys(options, True))
    assert_same((twin.train(17), twin.groups), (source.train(17), source.groups))


@check()
def a_sharded_checkpoint_resumes_in_one_process():
    source = Job("fsdp", "ihl")
    source.train(12)
    twin = resumed(source, Job("alone", "ihl"))
    torch.testing.assert_close(twin.train(5), source.train(5), rtol=0, atol=1e-9)


@check()
def a_partitioned_optimizer_matches_one_process():
    partitioned = partial(ZeroRedundancyOptimizer, optimizer_class=sl.IHLAdam, lr=0.05)
    weights = Job("ddp", "ihl", optimizer=partitioned).train(20)
    torch.testing.assert_close(weights, Job("alone", "reference").train(20), rtol=0, atol=1e-9)


@check(("spike",), ("exact",))
def samplers_refuse_shards(name):
    with pytest.raises(TypeError, match="cannot take shards"):
        Job("fsdp", name)
    # accelerate swaps the shards into an optimizer that already exists.
    job, sampler = Job("fsdp", "ihl"), Job("alone", name).optimizer
    sampler.param_groups[0]["params"] = list(job.model.parameters())
    before = job.train(0)
    with pytest.raises(TypeError, match="cannot take shards"):
        sampler.step(job.closure)
    assert_same(job.train(0), before)


@check()
def the_exact_sampler_refuses_ranks_that_do_not_share_gradients():
    job = Job("alone", "exact", process_group=None)
    job.x = job.x.chunk(2)[dist.get_rank()]
    with pytest.raises(RuntimeError, match="different gradients"):
        job.train(1)


@check(("ihl",), ("spike",), ("exact",))
def a_rank_outside_the_group_is_not_waited_for(name):
    group = dist.new_group([1])
    if dist.get_rank() == 1:
        job = Job("alone", name, process_group=group)
        job = copy.deepcopy(job)
        assert job.optimizer.process_group is group
        assert_same(job.train(2), Job("alone", name).train(2))
        with pytest.raises(TypeError, match="ProcessGroup"):
            pickle.dumps(job.optimizer)


def run_checks(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    outcomes = {}
    for name, function in CHECKS.items():
        try:
            function()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    done = subprocess.run(
        [*command, __file__, folder], env=environment, capture_output=True, text=True, timeout=500
    )
    return done, [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(launch, name):
    done, ranks = launch
    assert len(ranks) == 2, done.stderr
    for outcomes in ranks:
        if outcomes.get(name) != "passed":
            pytest.fail(outcomes.get(name, done.stderr), pytrace=False)


if __name__ == "__main__":
    run_checks(sys.argv[1])
