"""What an optimizer keeps: its groups and state, and their copies and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from softleap.kernels.launcher import check_backend
from softleap.kernels.rows import is_sharded
from softleap.optim.ranks import Ranks

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

FORMAT_VERSION = 1  # of state_dict(); kept in each group under "format"
_MOST_STEPS = 2**53


class StatefulOptimizer(Optimizer):
    """An optimizer whose groups hold only plain values, and whose state mirrors its parameters.

    A subclass gives ``defaults["backend"]``, and defines ``_check_group`` and ``_state_keys``.
    """

    # How to run, not what to compute: a checkpoint does not overwrite these.
    _execution_hints: ClassVar[tuple[str, ...]] = ("backend",)
    _takes_shards: ClassVar[bool] = False
    # No default here: Lightning's proxy inherits from this class, and would show that instead.
    process_group: Ranks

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
        with torch.inference_mode(False):  # or only steps in that mode could update it
            if key == "step":  # float32 would stick at 2**24
                return torch.zeros((), dtype=torch.float64, device="cpu")
            return torch.zeros_like(param, dtype=self._state_dtype(key, param, group))

    def _complete_state(self, param: Tensor, group: Group) -> list[tuple[Tensor, str]]:
        """Makes the state that is missing, and lists it."""
        state = self.state[param]
        missing = [key for key in self._state_keys(group) if key not in state]
        if missing:
            self._refuse_shards([param])  # a wrapper may have swapped it in since it was added
            state.update({key: self._new_state(key, param, group) for key in missing})
        return [(param, key) for key in missing]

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
            self._refuse_shards(param_group["params"])
            self._check_group(param_group)
        except BaseException:
            self.param_groups.pop()
            raise

    def _refuse_shards(self, params: list[Tensor]) -> None:
        # The first FSDP's shards are plain tensors, with a mark.
        if not self._takes_shards and any(
            is_sharded(param) or hasattr(param, "_fsdp_flattened") for param in params
        ):
            raise TypeError(
                f"{type(self).__name__} cannot take shards (DTensor or FSDP parameters): its noise "
                "and priors belong to whole tensors. Use DistributedDataParallel"
            )

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        # A ProcessGroup refuses to be pickled. Dropping it would quietly bring in other ranks.
        return {**super().__getstate__(), "process_group": self.process_group}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.process_group)] = self.process_group
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    # Checkpoints

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks a checkpoint whole, then copies it in. It keeps the state's types, which torch
        would cast to the parameters'."""
        loaded: dict[Any, Any] = {}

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

    def _read_checkpoint(self, checkpoint: dict[str, Any], loaded: dict[Any, Any]) -> list[Group]:
        if not {"state", "param_groups"} <= checkpoint.keys():
            raise ValueError("not an optimizer's state_dict: it lacks 'state' or 'param_groups'")
        groups: list[Group] = copy.deepcopy(checkpoint["param_groups"])
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the checkpoint's parameter groups have sizes {sizes[0]}, not {sizes[1]}"
            )
        # Some converters turn the state's keys into strings, and leave the groups' as numbers.
        states = {str(key): state for key, state in checkpoint["state"].items()}
        owned = {str(key) for group in groups for key in group["params"]}
        for key, extra in checkpoint["state"].items():
            if str(key) not in owned:  # a wrapper's own, which Adam keeps too
                loaded[key] = copy.deepcopy(extra)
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
                if state := states.get(str(saved_id)):
                    loaded[param] = self._read_state(state, param, saved, place)
                place += 1
        return groups

    @torch.no_grad()
    def _read_state(
        self, saved: dict[str, Any], param: Tensor, group: Group, place: int
    ) -> dict[str, Any]:
        wanted = self._state_keys(group)
        state = {}
        for key in wanted:
            if key not in saved:
                raise ValueError(
                    f"the checkpoint has no {key!r} for {self.describe(place)}: "
                    "is it from another kind of optimizer?"
                )
            fresh = self._new_state(key, param, group)
            if fault := _misfit(key, saved[key], fresh):
                raise ValueError(f"the checkpoint's {key!r} for {self.describe(place)} {fault}")
            state[key] = (
                fresh.fill_(float(saved[key])) if key == "step" else fresh.copy_(saved[key])
            )
        return state | {key: copy.deepcopy(saved[key]) for key in saved if key not in wanted}


def _misfit(key: str, value: Any, fresh: Tensor) -> str | None:
    if key == "step":
        return None if 0 <= float(value) < _MOST_STEPS else f"is {float(value)}"
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__}, not a tensor"
    if value.shape != fresh.shape:
        return f"has shape {tuple(value.shape)}, not {tuple(fresh.shape)}"
    if value.is_complex() != fresh.is_complex():
        return f"is {value.dtype}, which does not fit {fresh.dtype}"
    if is_sharded(value) != is_sharded(fresh):
        return "and its parameter must both be DTensors, or neither: use set_optimizer_state_dict"
    return None
