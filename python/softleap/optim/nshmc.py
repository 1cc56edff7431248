"""Non-smooth Hamiltonian Monte Carlo, with the interface of an optimizer."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softleap.kernels import rules
from softleap.kernels.rows import admit, require_readable
from softleap.mcmc.correlations import Correlations
from softleap.mcmc.geometry import STATE_KEYS, Block
from softleap.mcmc.hyperparameters import fan_in_scale
from softleap.mcmc.transition import Chains, Outcome, Settings
from softleap.mcmc.warmup import Tuning
from softleap.optim.base import Group, KernelOptimizer, Params, kernel_step
from softleap.optim.closure import ClosureTarget
from softleap.optim.ranks import Ranks, own_seed, share_seed
from softleap.priors import Flat, Laplace, Prior, as_prior

# A trajectory moves all groups at once, so they must agree on these.
_SHARED = ("step_size", "leapfrog_steps", "max_leapfrog_steps", "warmup", "target_accept", "force")
_FEWEST = {"leapfrog_steps": 1, "max_leapfrog_steps": 1, "warmup": 0}
_STUCK_AFTER = 50
_LAPLACE = Laplace()

Plain = tuple[tuple[float, ...], ...]


class Info(NamedTuple):
    """The last transition. ``energy`` is the Hamiltonian of the state that was kept."""

    accepted: bool
    accept_prob: float
    energy: float
    divergent: bool
    step_size: float
    warming_up: bool
    leapfrog_steps: int


class NSHMC(KernelOptimizer):
    """An exact sampler: after ``step(closure)`` the parameters hold a draw of the posterior.

    Args:
        prior: also per group. A hyperparameter left as None is inferred for each tensor.
        step_size: None adapts it and the mass. A number is kept, with unit mass.
        leapfrog_steps: per transition. None adapts their number, up to ``max_leapfrog_steps``.
        warmup: the first transitions, which adapt and are not draws of the posterior.
        force: ``"proximal"``, or ``"frozen"`` for the paper's literal algorithm.
        seed: None takes one from torch's generator.
        target_accept: the acceptance rate at which the step size aims.
        hyper_scale: also per group: the typical size of an inferred scale. None is
            ``1 / sqrt(fan-in)``.
        process_group: the ranks whose losses add up. None is all; False is this one alone.
        backend: ``"auto"``, ``"native"`` or ``"reference"`` (plain PyTorch).
    """

    info: Info | None = None
    _root: tuple[Plain, Tensor | None] = ((), None)  # the dense mass as recorded, and as used
    _built: tuple[list[Any], Chains, list[tuple[Group, int]]] | None = None

    def __init__(
        self,
        params: Params,
        prior: Prior = _LAPLACE,
        step_size: float | None = None,
        leapfrog_steps: int | None = None,
        warmup: int = 500,
        force: str = "proximal",
        seed: int | None = None,
        *,
        max_leapfrog_steps: int = 1024,
        target_accept: float = 0.8,
        hyper_scale: float | None = None,
        process_group: Ranks = None,
        backend: str = "auto",
    ) -> None:
        defaults = {
            "prior": prior,
            "hyper_scale": hyper_scale,
            "step_size": step_size,
            "leapfrog_steps": leapfrog_steps,
            "max_leapfrog_steps": max_leapfrog_steps,
            "warmup": warmup,
            "target_accept": target_accept,
            "force": force,
            "backend": backend,
        }
        super().__init__(params, defaults, process_group)
        self._record(seed=own_seed(seed), attempts=0)

    def _check_group(self, group: Group) -> None:
        prior = as_prior(group["prior"])
        group["prior"] = prior.to_plain()
        for name, fewest in _FEWEST.items():
            if (value := group[name]) is None and name == "leapfrog_steps":
                continue
            if not isinstance(value, Integral) or int(value) < fewest:
                raise ValueError(f"{name} must be a whole number, at least {fewest}: {value!r}")
            group[name] = int(value)
        for name in ("step_size", "hyper_scale", "target_accept"):
            group[name] = None if group[name] is None else float(group[name])
        if not 0 <= (group["step_size"] or 0) < math.inf:
            raise ValueError(f"step_size must be finite and at least 0, not {group['step_size']}")
        if group["hyper_scale"] is not None and not 0 < group["hyper_scale"] < math.inf:
            raise ValueError(f"hyper_scale must be positive, not {group['hyper_scale']}")
        if not 0 < (group["target_accept"] or 0) < 1:
            raise ValueError(f"target_accept must be in (0, 1), not {group['target_accept']}")
        if group["force"] not in ("proximal", "frozen"):
            raise ValueError(f'force must be "proximal" or "frozen", not {group["force"]!r}')
        if group["force"] == "frozen" and not isinstance(prior, Laplace | Flat):
            raise ValueError(f'force="frozen" takes a Laplace or Flat prior, not {prior}')
        if "lr" in group:
            raise ValueError("NSHMC has no lr: leave the step size to warm-up, or give step_size")

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return (*STATE_KEYS, "anchor") if group["force"] == "frozen" else STATE_KEYS

    def _new_state(self, key: str, param: Tensor, group: Group) -> Tensor:
        return super()._new_state(key, param, group).fill_(key == "inv_mass")

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, and starts the warm-up again: the posterior is another one."""
        first = self.param_groups[0] if self.param_groups else {}
        if first and isinstance(param_group, dict):
            param_group = {**{name: first[name] for name in _SHARED}, **param_group}
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._settings()
            before = sum(len(g["params"]) for g in self.param_groups[:-1])
            for key, param in enumerate(group["params"], before):
                if param.requires_grad:
                    _require_supported(param, self.describe(key))
        except BaseException:
            self.param_groups.pop()
            raise
        # Made now, or torch.distributed.checkpoint would try a step without a closure.
        for param in group["params"]:
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                self._complete_state(param, group)
        group["scale"], group["inclusion"] = ((None,) * len(group["params"]) for _ in range(2))
        self._record(seed=first.get("seed", 0), attempts=first.get("attempts", 0), transitions=0)
        self._record(tuning=(), mean_steps=0.0, loss=None, verify=True, rejections=0)

    @kernel_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One transition. Returns the loss of the draw, as the closure gave it.

        The closure computes the negative log likelihood summed over all the data, calls
        ``backward()`` and returns it. It never includes the prior. If it raises, the parameters
        are restored and the chain can go on.
        """
        if closure is None:
            raise TypeError("NSHMC.step needs a closure: a transition takes many gradients")
        first = self.param_groups[0]
        if not first["attempts"]:
            share_seed(self.param_groups, self.process_group)
        chains, places = self._resume()
        target = ClosureTarget(closure, [b.weight for b in chains.blocks], self.process_group)
        if chains.transitions < max(first["warmup"], 1):  # it reads tensors before any kernel does
            target.names = [block.name for block in chains.blocks]
            for block in chains.blocks:
                _require_state(block.state, block.weight, block.name)
        # Counted first, so that a trajectory on which the closure raises is not tried again.
        self._record(attempts=chains.attempts + 1)
        with torch.enable_grad():
            if first["verify"]:
                target.require_shared_gradients()
            outcome = chains.transition(target, verify=first["verify"])
        self._suspend(chains, places, outcome)
        return target.losses[-1 if outcome.accepted[0] else -2]

    def _record(self, **values: Any) -> None:
        for group in self.param_groups:
            group.update(values)

    def _settings(self) -> Settings:
        first = self.param_groups[0]
        for name in _SHARED:
            if any(group[name] != first[name] for group in self.param_groups):
                raise ValueError(f"{name} is one choice for the whole sampler, not per group")
        return Settings(**{name: first[name] for name in _SHARED}, backend=self.backend)

    def _signature(self) -> list[Any]:
        """Whatever the chain and its scratch space were built from."""
        parts: list[Any] = []
        for group in self.param_groups:
            prior = group["prior"]
            parts += id(group), (prior.copy() if isinstance(prior, dict) else prior)
            parts += [group[name] for name in (*_SHARED, "hyper_scale", "seed", "backend")]
            for p in group["params"]:
                parts += id(p), p.requires_grad, p.dtype, p.device, p.shape, p.stride()
                parts += map(id, self.state.get(p, {}).values())
        return parts

    def _build(self) -> tuple[Chains, list[tuple[Group, int]]]:
        for group in self.param_groups:
            self._check_group(group)
        settings = self._settings()
        everything = [(g, i, p) for g in self.param_groups for i, p in enumerate(g["params"])]
        blocks, places = [], []
        owners: dict[int, Tensor] = {}
        for key, (group, place, param) in enumerate(everything):
            if not param.requires_grad or not param.numel():
                continue
            name = self.describe(key)
            self._refuse_shards([param])
            _require_supported(param, name)
            admit(rules.SOFT_THRESHOLD, [param], 1, name)
            if (owner := owners.get(param.data_ptr())) is param:
                continue
            if owner is not None:
                raise ValueError(f"{name} shares its memory with another: tie them as one")
            owners[param.data_ptr()] = param
            state = self.state[param]
            _require_state(state, param, name)
            for kept in self._state_keys(group):  # follow the parameter's device, type and layout
                fresh = self._new_state(kept, param, group)
                state[kept] = fresh.copy_(state[kept]) if kept in state else fresh
            hyper_scale = group["hyper_scale"] or fan_in_scale(param.shape)
            blocks.append(Block(name, param, as_prior(group["prior"]), hyper_scale, state))
            places.append((group, place))
        if not blocks:
            raise ValueError("NSHMC has nothing to sample: no parameter requires a gradient")
        if len({block.weight.device for block in blocks}) > 1:
            raise ValueError("NSHMC needs all its parameters on one device")
        return Chains(blocks, settings, self.param_groups[0]["seed"]), places

    def _resume(self) -> tuple[Chains, list[tuple[Group, int]]]:
        """The chain as ``param_groups`` describe it: they are its only lasting record."""
        if self._built is None or self._built[0] != self._signature():
            with torch.inference_mode(False):  # the scratch space outlives this step
                built = self._build()
            self._built = self._signature(), *built
        _, chains, places = self._built
        first, hyper = self.param_groups[0], chains.hyper
        chains.attempts, chains.transitions = first["attempts"], first["transitions"]
        if first["tuning"]:
            numbers = [value for value in first["tuning"] if not isinstance(value, tuple | list)]
            chains.tunings, chains.mean_steps = [Tuning(*numbers)], first["mean_steps"]
            self._resume_correlations(chains.correlations, *first["tuning"][len(numbers) :])
            if self._root[0] and (chains.correlations.root is None or not chains.takes_root):
                # The step was tuned for a dense mass, which these parameters or priors rule out.
                chains.correlations.set_root(None)
                chains.transitions, self._root = 0, ((), None)
        for row, (group, place) in enumerate(places):
            if hyper.infers_scale[row, 0] and group["scale"][place]:
                hyper.scale[row, 0] = group["scale"][place]
            if hyper.infers_inclusion[row, 0] and group["inclusion"][place]:
                hyper.inclusion[row, 0] = group["inclusion"][place]
        return chains, places

    def _resume_correlations(
        self, dense: Correlations, root: Plain = (), draws: Plain = ()
    ) -> None:
        """They follow the numbers of ``"tuning"``, since a distributed checkpoint could not be
        loaded if it lacked a key. Those of another set of parameters are dropped."""
        if root is not self._root[0] or dense.root is not self._root[1]:
            dense.set_root(
                torch.tensor(root, dtype=torch.float64) if len(root) == dense.size else None
            )
            self._root = root, dense.root
        dense.draws = tuple(draws) if draws and len(draws[0]) == 2 * dense.size else ()

    def _plain_correlations(self, dense: Correlations) -> tuple[Plain, ...]:
        if dense.root is not self._root[1]:
            rows = [] if dense.root is None else dense.root[0].tolist()
            self._root = tuple(map(tuple, rows)), dense.root
        return (self._root[0], dense.draws) if self._root[0] or dense.draws else ()

    def _suspend(self, chains: Chains, places: list[tuple[Group, int]], outcome: Outcome) -> None:
        for name, values in (("scale", chains.hyper.scale), ("inclusion", chains.hyper.inclusion)):
            columns = {id(group): list(group[name]) for group in self.param_groups}
            for (group, place), value in zip(places, values[:, 0].tolist(), strict=True):
                columns[id(group)][place] = value
            for group in self.param_groups:
                group[name] = tuple(columns[id(group)])
        self.info = info = Info(
            accepted=outcome.accepted[0],
            accept_prob=outcome.accept_prob[0],
            energy=outcome.energy[0],
            divergent=outcome.divergent[0],
            step_size=outcome.step_size.item(),
            warming_up=outcome.warming_up,
            leapfrog_steps=outcome.leapfrog_steps,
        )
        first = self.param_groups[0]
        self._record(
            transitions=chains.transitions,
            tuning=(
                *vars(chains.tunings[0]).values(),
                *self._plain_correlations(chains.correlations),
            ),
            mean_steps=chains.mean_steps,
            # A loss that changed between steps means new weights, new data or a random closure.
            verify=first["loss"] not in (None, outcome.start_terms.item()),
            loss=outcome.terms.item(),
            rejections=0 if info.accepted else first["rejections"] + 1,
        )
        if first["rejections"] == _STUCK_AFTER:
            warnings.warn(_why_stuck(info, first), RuntimeWarning, stacklevel=5)


def _require_supported(param: Tensor, name: str) -> None:
    if param.layout != torch.strided:
        raise TypeError(f"{name} is sparse; softleap takes only dense tensors")
    if param.dtype not in (torch.float32, torch.float64):
        raise TypeError(
            f"{name} is {param.dtype}; NSHMC needs float32 or float64, since a trajectory must "
            "be reversible and its energy precise"
        )


def _require_state(state: dict[str, Tensor], param: Tensor, name: str) -> None:
    for key in (*STATE_KEYS, "anchor"):
        if key in state:
            require_readable(state[key], param, f"the {key} of {name}")


def _why_stuck(info: Info, group: Group) -> str:
    if not math.isfinite(info.energy):
        cause = "the loss is not finite at the current parameters"
    elif group["step_size"] is not None:
        cause = f"step_size={info.step_size:g} is too large: lower it, or leave it to warm-up"
    elif info.warming_up:
        cause = "no step is small enough, so the loss or its gradient is not finite nearby"
    else:
        cause = "the tuned step size is too large here: use a longer warmup or higher target_accept"
    return f"NSHMC has rejected {_STUCK_AFTER} proposals in a row, because {cause}"
