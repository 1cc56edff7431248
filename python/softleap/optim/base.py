"""A step on kernels that keeps the ``torch.optim`` contract, once for all three optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from softleap._support.torch_private import disable_dynamo, is_step_watched
from softleap.kernels.launcher import Columns, Settings, launch
from softleap.kernels.rows import is_sharded, laid_out_alike, local_columns
from softleap.kernels.rules import Rule
from softleap.optim.state import Group as Group
from softleap.optim.state import Params as Params
from softleap.optim.state import StatefulOptimizer

Method = TypeVar("Method", bound=Callable[..., Any])


def kernel_step(step: Method) -> Method:
    """Decorates ``step``: hides it from ``torch.compile``, and runs its hooks once.

    torch's own wrapper costs as much as a small model's whole update, so it runs only when a
    hook or the profiler is there to need it.
    """
    with_hooks = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # If a subclass overrides step(), torch has put the hooks around that.
        if is_step_watched(self) and type(self).step is wrapper:
            return with_hooks(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper = disable_dynamo(choose)
    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(Method, wrapper)


@dataclass(slots=True)
class Active:
    """The parameters that have a gradient, in the order of their groups."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Tensor]]
    keys: list[int]  # places among all the optimizer's parameters
    counts: list[int]  # how many come from each group
    added: list[tuple[Tensor, str]]  # state made for this step, to be dropped if it fails


class KernelOptimizer(StatefulOptimizer):
    """A subclass decorates its ``step`` with ``kernel_step``, and there calls ``_active`` and
    ``_apply``."""

    _has_shards = False

    def _active(self) -> Active:
        params: list[Tensor] = []
        grads, states, keys, counts = [], [], [], []
        added: list[tuple[Tensor, str]] = []
        all_states = self.state
        key = -1
        for group in self.param_groups:
            wanted = self._state_keys(group)
            size, before = len(wanted), len(params)
            for param in group["params"]:
                key += 1
                grad = param.grad
                if grad is None:
                    continue
                state = all_states[param]
                if len(state) != size:
                    try:
                        added += self._complete_state(param, group)
                    except Exception as error:
                        error.add_note(f"while making the state of {self.describe(key)}")
                        self._drop_state([*added, (param, "")])
                        raise
                params.append(param)
                grads.append(grad)
                states.append(state)
                keys.append(key)
            counts.append(len(params) - before)
        return Active(params, grads, states, keys, counts, added)

    def _only_makes_state(self) -> bool:
        """``torch.distributed.checkpoint`` makes a fresh optimizer's state by a step at lr 0 on
        zero gradients. Counting that step would change every later one."""
        if any(group["lr"] for group in self.param_groups):
            return False
        params = (param for group in self.param_groups for param in group["params"])
        grads = local_columns([[param.grad for param in params if param.grad is not None]])[0]
        if any(grad is not None and grad.any() for grad in grads):
            return False
        self._active()
        return True

    def _drop_state(self, added: list[tuple[Tensor, str]]) -> None:
        for param, key in added:
            self.state[param].pop(key, None)
            if not self.state[param]:
                del self.state[param]

    def _apply(
        self,
        rule: Rule,
        active: Active,
        state_columns: Columns,
        settings: Settings,
        seed: int = 0,
    ) -> None:
        """Runs a rule on (parameter, gradient, *state), counting the step in ``state["step"]``."""
        columns = (active.params, active.grads, *state_columns)
        try:
            direct = launch(
                rule,
                local_columns(columns) if self._has_shards else columns,
                settings,
                user_operands=2,
                seed=seed,
                step=[state["step"] for state in active.states],
                keys=active.keys,
                backend=self.backend,
                describe=lambda row: self.describe(active.keys[row]),
            )
        except Exception:
            self._drop_state(active.added)
            raise
        if self._has_shards:
            increment_version(active.params)
        if not direct:
            self._has_shards = any(map(is_sharded, active.params))
            self._refit_state(active)

    def _refit_state(self, active: Active) -> None:
        """After a parameter changes layout, or a count is replaced by another type, puts the state
        back in the form that kernels take, so that only one step pays for it."""
        for param, state in zip(active.params, active.states, strict=True):
            for key, value in state.items():
                if key == "step":
                    if value.dtype != torch.float64 or value.ndim or not value.is_cpu:
                        state[key] = self._new_state(key, param, {}).fill_(float(value))
                elif isinstance(value, Tensor) and _is_astray(value, param):
                    with torch.inference_mode(False):
                        state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)


def _is_astray(value: Tensor, param: Tensor) -> bool:
    if value.shape != param.shape or laid_out_alike(value, param):
        return False
    return not laid_out_alike(value, torch.empty_like(param, device="meta"))  # it may have gaps
