"""IHL-Adam, and the control that tells its effect apart from a learning-rate decay."""

import torch
from torch import nn

import softleap as sl
from bench.paper.job import Job, Trained
from bench.paper.methods.gradient import LEARNING_RATE, cosine_decay, descend, l1_norm

STAGES = [(0.5, 0.9), (0.3, 0.75), (0.0, 0.6)]  # (cross-entropy above which it holds, order)

Order = float | str | None  # a fixed order, "cost", "staged", or None for the library's default


def ihl_adam(
    job: Job, order: Order = None, lr: float = LEARNING_RATE, cosine: bool = False
) -> Trained:
    optimizer = sl.IHLAdam(job.model.parameters(), lr=lr, alpha=_alpha(order))
    decay = cosine_decay(job) if cosine else None
    descend(job, optimizer, lambda loss: optimizer.step(loss=loss), decay)
    return Trained(job.model, {"final_order": float(optimizer.param_groups[0]["order"])})


def adam_with_implied_decay(job: Job, order: Order = "cost") -> Trained:
    """Adam, with its learning rate cut as this schedule would cut a typical weight's step.

    IHL-Adam multiplies a gradient by f = |w|^(1 - order) / order. When f falls, the second moment
    lags behind, and the step shrinks by f / (the running root mean square of f). The control
    applies that one ratio, at the mean |w|, to every weight.
    """
    optimizer = torch.optim.Adam(job.model.parameters(), lr=LEARNING_RATE)
    beta2 = optimizer.defaults["betas"][1]
    size = sum(parameter.numel() for parameter in job.model.parameters())
    stand_in = nn.Parameter(torch.zeros(1))
    stand_in.grad = torch.zeros(1)
    schedule = sl.IHLAdam([stand_in], alpha=_alpha(order))  # only turns costs into orders
    shares: list[float] = []
    mean_square = 0.0

    @torch.no_grad()
    def step(loss: torch.Tensor) -> None:
        nonlocal mean_square
        schedule.step(loss=loss)
        alpha = float(schedule.param_groups[0]["order"])
        factor = (float(l1_norm(job.model)) / size) ** (1 - alpha) / alpha
        mean_square = beta2 * mean_square + (1 - beta2) * factor**2
        shares.append(factor / (mean_square / (1 - beta2 ** (len(shares) + 1))) ** 0.5)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * shares[-1]
        optimizer.step()

    descend(job, optimizer, step)
    return Trained(job.model, {"least_lr_share": min(shares), "final_lr_share": shares[-1]})


def _alpha(order: Order) -> float | sl.CostOrder | sl.StagedOrder | None:
    if order == "cost":
        return sl.CostOrder()
    if order == "staged":
        return sl.StagedOrder(STAGES)
    assert not isinstance(order, str), order
    return order
