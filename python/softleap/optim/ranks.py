"""What the processes of a distributed job must agree on, for replicas to stay bit-identical."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from softleap.kernels.rows import is_sharded

# None is every rank, once torch.distributed is up. False is this process alone.
Ranks: TypeAlias = "dist.ProcessGroup | Literal[False] | None"


def is_distributed(ranks: Ranks) -> bool:
    return ranks is not False and dist.is_available() and dist.is_initialized()


def device_of(groups: list[dict[str, Any]]) -> torch.device:
    """The first parameter's device. A rank of a partitioned optimizer may own none."""
    return next((p.device for group in groups for p in group["params"]), torch.device("cpu"))


def _carrier(ranks: Ranks, device: torch.device) -> torch.device:
    """``device``, unless the ranks cannot send from it, as with NCCL and offloaded parameters."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(ranks or None).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])


def mean_over(ranks: Ranks, value: Tensor | float, device: torch.device) -> Tensor:
    """The mean of a scalar over the ranks, on ``device``. Every rank must call it."""
    value = torch.as_tensor(value, dtype=torch.float64).detach()
    if is_sharded(value):
        value = value.full_tensor()  # type: ignore[attr-defined]
    total = value.to(_carrier(ranks, device), copy=True)
    dist.all_reduce(total, group=ranks or None)
    return total.to(device) / dist.get_world_size(ranks or None)


def own_seed(seed: int | None) -> int:
    """A seed below 2**63. With none given, ``torch.manual_seed`` governs."""
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    return operator.index(seed) % 2**63


def share_seed(groups: list[dict[str, Any]], ranks: Ranks) -> None:
    """Gives every rank the first one's seed. It is for the first step, since an optimizer may be
    made before ``torch.distributed`` is up."""
    if is_distributed(ranks):
        shared = torch.tensor(groups[0]["seed"], device=_carrier(ranks, device_of(groups)))
        dist.broadcast(shared, group=ranks or None, group_src=0)
        for group in groups:
            group["seed"] = int(shared)
