"""The ``torch.optim`` contract, kept once for all three optimizers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from softleap.kernels.launcher import Settings, check_backend, launch
from softleap.kernels.rows import laid_out_alike
from softleap.kernels.rules import Rule
from softleap.optim.ranks import Ranks

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
Method = TypeVar("Method", bound=Callable[..., Any])

FORMAT_VERSION = 1  # of state_dict(); kept in each group under "format"


def kernel_step(step: Method) -> Method:
    """Decorates ``step``: hides it from ``torch.compile``, and runs its hooks once.

    torch's own wrapper costs as much as a small model's whole update, so it runs only when a
    hook or the profiler is there to need it.
    """
    with_hooks = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or torch_optimizer._global_optimizer_pre_hooks
            or torch_optimizer._global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        )
        # If a subclass overrides step(), torch has put the hooks around that.
        if watched and type(self).step is wrapper:
            return with_hooks(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper = torch._disable_dynamo(choose)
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


class KernelOptimizer(Optimizer):
    """An optimizer whose groups hold only plain values, and whose state mirrors its parameters.

    A subclass gives ``defaults["backend"]``, defines ``_check_group`` and ``_state_keys``, and
    decorates ``step`` with ``kernel_step``.
    """

    # How to run, not what to compute: a checkpoint does not overwrite these.
    _execution_hints: ClassVar[tuple[str, ...]] = ("backend",)
    process_group: Ranks = None

    def __init__(self, params: Params, defaults: Group, process_group: Ranks = None) -> None:
        self.process_group = process_group
        defaults["format"] = FORMAT_VERSION
        check_backend(defaults["backend"])
        self._check_group(defaults)
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        """Raises on a bad option, and turns objects into plain values. It also sees the
        defaults, which have no ``"params"``, and a checkpoint's groups."""
        raise NotImplementedError

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        """``"step"`` is a count; every other key is a tensor shaped like its parameter."""
        raise NotImplementedError

    def _state_dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        """At least 32 bits, unless a subclass knows that fewer will do."""
        return torch.promote_types(param.dtype, torch.float32)

    def _new_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        if key == "step":
            return torch.zeros((), dtype=torch.float64, device="cpu")  # float32 sticks at 2**24
        return torch.zeros_like(param, dtype=self._state_dtype(key, param, group))

    def _adopt_group(self, saved: Group, own: Group) -> None:
        """Completes a checkpoint's group with this optimizer's values."""
        for key, value in own.items():
            if key not in saved or key in self._execution_hints:
                saved[key] = value

    @property
    def backend(self) -> str:
        backend: str = self.param_groups[0]["backend"]
        return backend

    def describe(self, key: int) -> str:
        """Names the parameter at place ``key`` among all groups, for an error."""
        for number, group in enumerate(self.param_groups):
            if key < len(group["params"]):
                if "param_names" in group:
                    return f"parameter {group['param_names'][key]!r}"
                return f"parameter {key} of group {number}"
            key -= len(group["params"])
        raise IndexError(key)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            if param_group["backend"] != self.defaults["backend"]:
                raise ValueError("backend is one choice for the whole optimizer, not per group")
            self._check_group(param_group)
        except BaseException:
            self.param_groups.pop()
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.process_group = self.process_group  # shared, since it cannot be copied
        return twin

    # Stepping

    def _active(self) -> Active:
        params, grads, states, keys, counts = [], [], [], [], []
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
                    added += self._complete_state(param, group)
                params.append(param)
                grads.append(grad)
                states.append(state)
                keys.append(key)
            counts.append(len(params) - before)
        return Active(params, grads, states, keys, counts, added)

    def _complete_state(self, param: Tensor, group: Group) -> list[tuple[Tensor, str]]:
        state = self.state[param]
        missing = [key for key in self._state_keys(group) if key not in state]
        with torch.inference_mode(False), torch.no_grad():
            state.update({key: self._new_state(key, param, group) for key in missing})
        return [(param, key) for key in missing]

    def _apply(
        self,
        rule: Rule,
        active: Active,
        state_columns: Sequence[Sequence[Tensor | None]],
        settings: Settings,
        seed: int = 0,
    ) -> None:
        """Runs a rule on (parameter, gradient, *state), counting the step in ``state["step"]``."""
        try:
            direct = launch(
                rule,
                (active.params, active.grads, *state_columns),
                settings,
                user_operands=2,
                seed=seed,
                step=[state["step"] for state in active.states],
                keys=active.keys,
                backend=self.backend,
                describe=lambda row: self.describe(active.keys[row]),
            )
        except Exception:
            for param, key in active.added:
                del self.state[param][key]
                if not self.state[param]:
                    del self.state[param]
            raise
        if not direct:
            self._follow_layouts(active)

    def _follow_layouts(self, active: Active) -> None:
        """After a parameter changes layout, its state does too, so only one step pays for it."""
        for param, state in zip(active.params, active.states, strict=True):
            for key, value in state.items():
                mirrors = isinstance(value, Tensor) and value.shape == param.shape
                if not mirrors or laid_out_alike(value, param):
                    continue
                if not laid_out_alike(value, torch.empty_like(param, device="meta")):
                    state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)

    # Checkpoints

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks a checkpoint whole, then copies it in. It keeps the state's types, which torch
        would cast to the parameters'."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def check(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            return {"state": {}, "param_groups": self._read_checkpoint(given, loaded)}

        def install(_: Optimizer) -> None:
            self.state.update(loaded)

        # As the innermost hooks, these leave the user's own seeing what they would with Adam.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _read_checkpoint(
        self, checkpoint: dict[str, Any], loaded: dict[Tensor, dict[str, Any]]
    ) -> list[Group]:
        if not {"state", "param_groups"} <= checkpoint.keys():
            raise ValueError("not an optimizer's state_dict: it lacks 'state' or 'param_groups'")
        groups: list[Group] = copy.deepcopy(checkpoint["param_groups"])
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the checkpoint's parameter groups have sizes {sizes[0]}, not {sizes[1]}"
            )
        place = 0
        for saved, own in zip(groups, self.param_groups, strict=True):
            if saved.get("format", FORMAT_VERSION) > FORMAT_VERSION:
                raise ValueError(
                    f"the checkpoint has format {saved['format']}, and this softleap reads up to "
                    f"{FORMAT_VERSION}: upgrade it"
                )
            self._adopt_group(saved, own)
            ids, saved["params"] = saved["params"], own["params"]
            self._check_group(saved)
            saved["params"] = ids
            for saved_id, param in zip(ids, own["params"], strict=True):
                if state := checkpoint["state"].get(saved_id):
                    loaded[param] = self._read_state(state, param, saved, place)
                place += 1
        return groups

    @torch.no_grad()
    def _read_state(
        self, saved: dict[str, Any], param: Tensor, group: Group, place: int
    ) -> dict[str, Any]:
        wanted = self._state_keys(group)
        state = {key: copy.deepcopy(value) for key, value in saved.items() if key not in wanted}
        for key in wanted:
            if key not in saved:
                raise ValueError(
                    f"the checkpoint has no {key!r} for {self.describe(place)}: "
                    "is it from another kind of optimizer?"
                )
            value, state[key] = saved[key], self._new_state(key, param, group)
            if key == "step":
                state[key].fill_(float(value))
            elif isinstance(value, Tensor) and value.shape == state[key].shape:
                state[key].copy_(value)
            else:
                raise ValueError(
                    f"the checkpoint's {key!r} for {self.describe(place)} has shape "
                    f"{tuple(getattr(value, 'shape', ()))}, not {tuple(state[key].shape)}"
                )
        return state
