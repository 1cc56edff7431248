"""The minibatch sampler: Hamiltonian dynamics with friction, and no Metropolis step."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from softleap.kernels import rules
from softleap.kernels.force import Force
from softleap.kernels.stochastic import LATENT_TOLERANCE, NO_CUTOFF
from softleap.optim import group_priors, pruning
from softleap.optim.base import Group, KernelOptimizer, Params, kernel_step
from softleap.optim.group_priors import Member, fixed_of
from softleap.optim.options import check_betas, check_rates
from softleap.optim.ranks import Ranks, own_seed, share_seed
from softleap.priors import Laplace, Prior

# The only steps that wait for the device.
PRUNE_EVERY = 16
REDRAW_EVERY = 32
REGROWTH, PRUNE_DECAY = 0.5, 0.1
_SLACK = 0.02  # of the count of kept weights, between calls of prune()
_STATE = ("step", "momentum", "grad_rms")
_LATENT_STATE = (*_STATE, "latent")
_LAPLACE = Laplace()


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


class StochasticNSHMC(KernelOptimizer):
    """An approximate posterior sampler that is used like Adam, on a **mean** loss.

    Args:
        lr, betas: as in Adam. A smaller ``lr`` has less bias and mixes more slowly.
        num_data: the number of training examples, over all ranks.
        prior: on each weight. The loss must not include it.
        temperature: 1 is the Bayesian posterior, and 0 an optimizer.
        warmup: the steps after which the preconditioner is frozen.
        sparsity: the share of the weight matrices' elements to make exactly zero. Groups with
            the same value share one budget.
        seed: None takes one from torch's global generator.
        ramp: the steps at which pruning starts and reaches ``sparsity``. None is
            ``(warmup // 12, warmup)``.
        prune_vectors: whether ``sparsity`` also covers tensors of under two dimensions.
        regrowth: under ``sparsity``, the share of its gradient that a pruned weight's latent gets.
        prune_decay: under ``sparsity``, a weight decay on the latents, decoupled as in AdamW.
        weight_decay: the same for the tensors that are not pruned. It is no part of ``prior``, so
            a chain with it samples no stated posterior.
        cost: what each weight of a group takes of the budget that ``sparsity`` leaves.
        max_heat: the most that gradient noise may add to any weight's temperature; a weight
            that it would heat more takes shorter steps. None is no limit.
        hyper_scale: the typical size of an inferred scale. None is ``1 / sqrt(fan-in)``.
        process_group: the ranks that share a seed. None is all; False is this one alone.
        backend: ``"auto"``, ``"native"`` or ``"reference"`` (plain PyTorch).
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        num_data: float | None = None,
        prior: Prior = _LAPLACE,
        temperature: float = 1.0,
        warmup: int = 1000,
        sparsity: float | None = None,
        seed: int | None = None,
        *,
        ramp: tuple[int, int] | None = None,
        prune_vectors: bool = False,
        regrowth: float = REGROWTH,
        prune_decay: float = PRUNE_DECAY,
        weight_decay: float = 0.0,
        cost: float = 1.0,
        max_heat: float | None = None,
        hyper_scale: float | None = None,
        process_group: Ranks = None,
        backend: str = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "num_data": num_data,
            "prior": prior,
            "temperature": temperature,
            "warmup": warmup,
            "sparsity": sparsity,
            "ramp": ramp,
            "prune_vectors": prune_vectors,
            "regrowth": regrowth,
            "prune_decay": prune_decay,
            "weight_decay": weight_decay,
            "cost": cost,
            "max_heat": max_heat,
            "hyper_scale": hyper_scale,
            "backend": backend,
        }
        super().__init__(params, defaults, process_group)
        seed = own_seed(seed)
        for group in self.param_groups:
            group["seed"] = seed

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        first = self.param_groups[0]
        param_group.update(seed=first.get("seed"), steps=first.get("steps", 0))

    def _check_group(self, group: Group) -> None:
        if group["num_data"] is None:
            raise TypeError("StochasticNSHMC needs num_data, the number of training examples")
        check_rates(group, "lr", "temperature", "regrowth", "prune_decay", "weight_decay")
        check_betas(group)
        for name in ("num_data", "cost", "max_heat", "hyper_scale"):
            if group[name] is not None and not 0 < group[name] < math.inf:
                raise ValueError(f"{name} must be positive, not {group[name]}")
        if group["sparsity"] is not None and not 0 <= group["sparsity"] < 1:
            raise ValueError(f"sparsity must be in [0, 1), not {group['sparsity']}")
        if not _is_count(group["warmup"]):
            raise ValueError(f"warmup must be a whole number, at least 0: {group['warmup']!r}")
        if (ramp := group["ramp"]) is not None:
            if len(ramp) != 2 or not all(map(_is_count, ramp)) or ramp[0] > ramp[1]:
                raise ValueError(f"ramp must be a first and a last step, not {ramp!r}")
            group["ramp"] = tuple(map(int, ramp))
        # NumPy's numbers would not load with weights_only=True.
        group["warmup"] = int(group["warmup"])
        for name in ("num_data", "temperature", "sparsity", "cost", "max_heat", "hyper_scale"):
            group[name] = None if group[name] is None else float(group[name])
        fixed_of(group)
        if "params" not in group:
            return
        group.setdefault("inferred", group_priors.first_inferred(group))
        group.setdefault("cutoffs", (0.0,) * len(group["params"]))

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        has_zeros = group["sparsity"] is not None or fixed_of(group).force == Force.SPIKE_SLAB
        return _LATENT_STATE if has_zeros else _STATE

    @kernel_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update. Returns what ``closure`` returns."""
        returned = None
        if closure is not None:
            with torch.enable_grad():
                returned = closure()
        if not self.state and self._only_makes_state():
            return returned
        active = self._active()
        states = active.states
        settings, latents = self._settings(states)
        columns = ([s["momentum"] for s in states], [s["grad_rms"] for s in states], latents)
        first = self.param_groups[0]
        if not first["steps"]:
            share_seed(self.param_groups, self.process_group)
        self._apply(rules.STOCHASTIC_STEP, active, columns, settings, first["seed"])

        step = first["steps"] + 1
        for group in self.param_groups:
            group["steps"] = step
        if step % PRUNE_EVERY == 0:
            self._prune(self._members(_is_moving_to_target), _SLACK)
        if step % REDRAW_EVERY == 1 and (members := list(self._members(_is_inferring))):
            group_priors.redraw(members, first["seed"], step, self.backend)
        return returned

    def prune(self) -> None:
        """Makes the share of zeros exact. Between calls, steps let it drift a little."""
        self._prune(self._members(lambda group: group["sparsity"] is not None), slack=0.0)

    def _settings(
        self, states: Sequence[dict[str, Tensor]]
    ) -> tuple[array[float], list[Tensor | None]]:
        values: list[float] = []
        latents: list[Tensor | None] = []
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            temperature, num_data = group["temperature"], group["num_data"]
            limits = (group["warmup"], group["max_heat"] or math.inf)
            shared = (float(group["lr"]), beta1, beta2, temperature, num_data, *limits)
            has_target, vectors = group["sparsity"] is not None, group["prune_vectors"]
            terms = group_priors.kernel_terms(group)
            for param, own, cutoff in zip(group["params"], terms, group["cutoffs"], strict=True):
                if param.grad is None:
                    continue
                prunes = has_target and (vectors or param.ndim > 1)
                values += shared
                values += own
                values += (cutoff if prunes else NO_CUTOFF, LATENT_TOLERANCE.get(param.dtype, 0))
                values += (group["regrowth"], group["prune_decay" if prunes else "weight_decay"])
                latents.append(states[len(latents)]["latent"] if prunes or own[3] else None)
        return array("d", values), latents

    def _members(self, wanted: Callable[[Group], bool]) -> Iterator[Member]:
        key = 0
        for group in self.param_groups:
            for place, param in enumerate(group["params"] if wanted(group) else ()):
                if (state := self.state.get(param)) and param.numel():
                    self._complete_state(param, group)
                    yield Member(group, place, key + place, param, state)
            key += len(group["params"])

    def _prune(self, members: Iterator[Member], slack: float) -> None:
        pools: dict[float, list[Member]] = defaultdict(list)
        for member in members:
            group = member.group
            if group["prune_vectors"] or member.param.ndim > 1:
                ramp = group["ramp"] or (group["warmup"] // 12, group["warmup"])
                pools[pruning.ramped(group["sparsity"], group["steps"], ramp)].append(member)
        for sparsity, pool in pools.items():
            layers = [pruning.Layer(m.param, m.state["grad_rms"], m.state["latent"]) for m in pool]
            last = [member.group["cutoffs"][member.place] for member in pool]
            if not slack:  # the user may have changed the weights since the last step
                pruning.move_cutoffs(layers, last, last, self.backend)
            costs = [member.group["cost"] for member in pool]
            cutoffs = pruning.find_cutoffs(layers, sparsity, last, slack, self.backend, costs)
            if cutoffs != last:
                pruning.move_cutoffs(layers, cutoffs, last, self.backend)
                group_priors.record("cutoffs", pool, cutoffs)


def _is_moving_to_target(group: Group) -> bool:
    return group["sparsity"] is not None and bool(group["lr"] > 0)


def _is_inferring(group: Group) -> bool:
    return fixed_of(group).infers and group["temperature"] > 0 and bool(group["lr"] > 0)
