"""IHL-Adam, as a swap-in for ``torch.optim.Adam``."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softleap._support.torch_private import disable_dynamo
from softleap.kernels import rules
from softleap.optim import late_costs
from softleap.optim.base import Group, KernelOptimizer, Params, kernel_step
from softleap.optim.late_costs import KNOWN
from softleap.optim.options import check_betas, check_rates, is_one_number
from softleap.optim.order import (
    UNSEEN,
    CostOrder,
    CostTrack,
    StagedOrder,
    order_at,
    to_plain,
    track_after,
)
from softleap.optim.ranks import Ranks, device_of, is_distributed, mean_over

_STATE = ("step", "exp_avg", "exp_avg_sq")
_AMSGRAD_STATE = (*_STATE, "max_exp_avg_sq")
_STATE_DTYPES = (None, torch.bfloat16, torch.float32, torch.float64)


def _check_loss(loss: object) -> None:
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(f"the loss must be one number, not of shape {tuple(loss.shape)}")


def _order_of(group: Group, track: CostTrack) -> float:
    alpha = group["alpha"]
    if type(alpha) is float and 0 < alpha <= 1:
        return alpha
    if type(alpha) is not tuple:  # set since the group was added
        alpha = group["alpha"] = to_plain(alpha)
    return order_at(alpha, track[:KNOWN])


def _settings_of(group: Group, order: float, count: int) -> array[float]:
    """The kernel's settings for each of the ``count`` parameters that have a gradient."""
    beta1, beta2 = group["betas"]
    row = [
        group["lr"],
        beta1,
        beta2,
        group["eps"],
        group["weight_decay"],
        group["decoupled_weight_decay"],
        group["maximize"],
        order,
        group["delta"],
        0.0,
    ]
    settings = array("d", row) * count
    if group["adam_moments"]:
        foreign = set(group["adam_moments"])
        flags = [i in foreign for i, p in enumerate(group["params"]) if p.grad is not None]
        settings[len(row) - 1 :: len(row)] = array("d", flags)
    return settings


class IHLAdam(KernelOptimizer):
    """Adam on the gradient times ``(|param| + delta) ** (1 - order) / order``.

    Its arguments are those of :class:`torch.optim.Adam`, and:

    Args:
        alpha: the order: a number in (0, 1], where 1.0 is Adam, or a schedule that the cost
            drives. None is ``CostOrder()``.
        delta: keeps a weight at zero from staying there for ever.
        state_dtype: the moments' type. None is the parameter's, but float32 for float16.
        process_group: the ranks that average the cost. None is all; False is this one alone.
        backend: ``"auto"``, ``"native"`` or ``"reference"`` (plain PyTorch).
    """

    _execution_hints = ("backend", "foreach", "fused", "capturable", "differentiable")
    _takes_shards = True
    _expects_cost = False

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        alpha: float | CostOrder | StagedOrder | None = None,
        delta: float = 1e-8,
        state_dtype: torch.dtype | None = None,
        process_group: Ranks = None,
        backend: str = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "alpha": alpha,
            "delta": delta,
            "state_dtype": state_dtype,
            "backend": backend,
            "cost": UNSEEN,
            "observed": (),  # in the first group: the sum and count of costs awaiting a step
            "adam_moments": (),  # places in the group whose moments are still in Adam's units
        }
        super().__init__(params, defaults, process_group)

    def _check_group(self, group: Group) -> None:
        check_rates(group, "lr", "eps", "weight_decay", "delta")
        check_betas(group)
        if not group["delta"]:
            raise ValueError("delta must be positive, or a weight at zero would stay there")
        for name in ("amsgrad", "maximize", "decoupled_weight_decay"):
            group[name] = bool(group[name])
        if group["state_dtype"] not in _STATE_DTYPES:
            raise ValueError(
                f"state_dtype must be bfloat16, float32 or float64, not {group['state_dtype']}: "
                "squared gradients need float32's range"
            )
        if group["state_dtype"] == torch.bfloat16 and any(
            param.is_complex() for param in group.get("params", ())
        ):
            raise ValueError(
                "state_dtype=torch.bfloat16 has no complex form: give complex parameters a group "
                "with state_dtype=None"
            )
        for name in ("capturable", "differentiable"):
            if group[name]:
                raise ValueError(f"IHLAdam cannot honour {name}=True")
        self._expects_cost |= isinstance(group["alpha"], CostOrder | StagedOrder)
        group["alpha"] = to_plain(group["alpha"])
        if "params" in group:
            group["order"] = order_at(group["alpha"], group["cost"][:KNOWN])

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups and isinstance(param_group, dict):
            param_group["cost"] = self.param_groups[0]["cost"]
        super().add_param_group(param_group)

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return _AMSGRAD_STATE if group["amsgrad"] else _STATE

    def _state_dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        chosen: torch.dtype | None = group["state_dtype"]
        if param.is_complex():
            return torch.promote_types(chosen or param.dtype, torch.complex64)
        return chosen or (torch.float32 if param.dtype == torch.float16 else param.dtype)

    def _adopt_group(self, saved: Group, own: Group) -> None:
        if "format" not in saved:  # Adam's
            # Converted at the next step, since the weights may not have been loaded yet.
            saved["adam_moments"] = tuple(range(len(saved["params"])))
        super()._adopt_group(saved, own)

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            group["cost"] = late_costs.as_plain(group["cost"])
        return super().state_dict()

    @disable_dynamo
    def observe(self, loss: Tensor | float) -> None:
        """Gives a cost to the next ``step()``, for loops that cannot pass it there. That step
        takes the mean of those given since the last, such as one for each micro-batch."""
        _check_loss(loss)
        if not isinstance(loss, Tensor):
            loss = float(loss)
        elif loss.is_cpu and type(loss) is Tensor:
            loss = float(loss.item())
        else:  # reading it would wait for the device
            loss = loss.detach().to(torch.promote_types(loss.dtype, torch.float32))
        first = self.param_groups[0]
        total, count = first["observed"] or (0.0, 0)
        first["observed"] = total + loss, count + 1

    @kernel_step
    def step(
        self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None
    ) -> Any:
        """One update. The cost is ``loss``, or else what was observed, or else what ``closure``
        returns; with none, the order stays as it is. Returns what ``closure`` returns."""
        returned = None
        if closure is not None:
            with torch.enable_grad():
                returned = closure()
        if not self.state and loss is None and self._only_makes_state():
            return returned
        groups = self.param_groups
        observed = groups[0]["observed"]
        if loss is None:
            if observed:
                loss = observed[0] / observed[1]
            elif returned is not None and is_one_number(returned):  # it may be anything
                loss = returned
        track = groups[0]["cost"] if loss is None else self._track_after(loss)
        if loss is None and self._expects_cost:
            self._warn_if_blind(track)

        active = self._active()
        states, settings, orders = active.states, array("d"), []
        peaks: list[Tensor | None] = [None] * len(states)
        first = 0
        for number, group in enumerate(groups):
            count = active.counts[number]
            orders.append(_order_of(group, track))
            settings += _settings_of(group, orders[-1], count)
            if group["amsgrad"]:
                rows = slice(first, first + count)
                peaks[rows] = [state["max_exp_avg_sq"] for state in states[rows]]
            first += count
        exp_avgs = [state["exp_avg"] for state in states]
        exp_avg_sqs = [state["exp_avg_sq"] for state in states]
        self._apply(rules.IHL_ADAM, active, (exp_avgs, exp_avg_sqs, peaks), settings)

        # Only now, so that a step that fails changes nothing.
        if observed:
            groups[0]["observed"] = ()
        for number, group in enumerate(groups):
            group["cost"], group["order"] = track, orders[number]
            if foreign := group["adam_moments"]:
                waiting = ((i, group["params"][i]) for i in foreign)
                group["adam_moments"] = tuple(
                    i for i, param in waiting if param.grad is None and self.state.get(param)
                )
        return returned

    def _track_after(self, loss: Tensor | float) -> CostTrack:
        first = self.param_groups[0]
        track: CostTrack = first["cost"]
        if all(type(group["alpha"]) is float for group in self.param_groups):
            return track
        _check_loss(loss)
        if is_distributed(self.process_group):
            loss = mean_over(self.process_group, loss, device_of(self.param_groups))
        if len(track) > KNOWN or (isinstance(loss, Tensor) and late_costs.is_late(loss)):
            return late_costs.track_with(track, loss, -1.0 if first["maximize"] else 1.0)
        cost = loss.item() if isinstance(loss, Tensor) else float(loss)
        return track_after(track, -cost if first["maximize"] else cost)

    def _warn_if_blind(self, track: CostTrack) -> None:
        self._expects_cost = False
        if tuple(track) == UNSEEN:
            warnings.warn(
                "IHLAdam's order schedule has seen no cost, so the order stays where it starts: "
                "call step(loss=loss), step(closure) or observe(loss)",
                stacklevel=6,
            )
