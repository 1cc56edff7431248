"""Which parameters are sampled, and under which prior."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.weight_norm import WeightNorm

from softleap._support.torch_private import WeightNormParametrization, forward_pre_hooks
from softleap.mcmc.hyperparameters import fan_in_scale
from softleap.model.models import first_names
from softleap.priors import Laplace, Normal, Prior, SpikeSlab, as_prior

PriorChoice = str | Prior | Mapping[str, Prior]

# Matched against class names, since many libraries write their own such layers.
_NORMALISATION = re.compile(r"Norm(?![a-z])|Normali[sz]ation")


@dataclass(frozen=True)
class Sampled:
    """``hyper_scale`` is the prior mean of the prior's scale, where that is inferred."""

    name: str
    value: nn.Parameter
    prior: Prior
    hyper_scale: float
    cost: int = 1  # of each weight, in the budget that sparsity leaves
    rarity: float = 1.0  # an inferred inclusion has the prior Beta(1, rarity)

    @property
    def has_fixed_scale(self) -> bool:
        return getattr(self.prior, "scale", None) is not None

    @property
    def may_shift(self) -> bool:
        """A spike or a scale that the user chose is centred on the user's zero."""
        return not self.has_fixed_scale and not isinstance(self.prior, SpikeSlab)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    found = {name: p for name, p in model.named_parameters() if p.requires_grad and p.numel()}
    if not found:
        raise ValueError("the model has no parameter that requires a gradient")
    kinds = {(p.dtype, p.device) for p in found.values()}
    dtype, device = next(iter(kinds))
    if len(kinds) > 1 or dtype not in (torch.float32, torch.float64) or device.type == "meta":
        listed = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise ValueError(f"parameters must hold real values of one type on one device: {listed}")
    for name, parameter in found.items():
        if not parameter.isfinite().all():
            raise ValueError(f"parameter {name} holds NaN or infinite values")
    return found


def _weight_names(model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> set[str]:
    """All but biases and normalisation. Vectors count only in a model without matrices."""
    kinds = {
        name: getattr(m, "original_name", type(m).__name__) for name, m in model.named_modules()
    }
    candidates = {
        name: p
        for name, p in parameters.items()
        if "bias" not in name.rpartition(".")[2]
        and not _NORMALISATION.search(kinds[name.rpartition(".")[0]])
    }
    matrices = {name for name, p in candidates.items() if p.ndim > 1}
    return matrices or {name for name, p in candidates.items() if p.numel() > 1} or set(candidates)


def _directions(model: nn.Module) -> set[int]:
    """The ids of the tensors that weight normalisation divides by their norms."""
    found = set()
    for module in model.modules():
        hooks = forward_pre_hooks(module)
        names = [f"{hook.name}_v" for hook in hooks if isinstance(hook, WeightNorm)]
        if isinstance(module, ParametrizationList) and isinstance(
            module[0], WeightNormParametrization
        ):
            names.append("original1")
        found |= {id(getattr(module, name)) for name in names}
    return found


def _assigned(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], choice: Mapping[str, Prior]
) -> dict[str, tuple[Prior, bool]]:
    """The prior that the mapping gives each name, and whether it was by that very name."""
    aliases = {alias: name for alias, name in first_names(model).items() if name in parameters}
    assigned = {}
    for key in sorted(choice, key=lambda key: (key in aliases, len(key))):
        names = [n for a, n in aliases.items() if fnmatchcase(a, key) or a.startswith(key + ".")]
        if not names:
            raise ValueError(f"prior key {key!r} matches no trainable parameter of {list(aliases)}")
        assigned.update(dict.fromkeys(names, (as_prior(choice[key]), key in aliases)))
    return assigned


def choose_priors(model: nn.Module, choice: PriorChoice, sparsity: float | None) -> list[Sampled]:
    parameters = trainable(model)
    weights = _weight_names(model, parameters)
    if isinstance(choice, str):
        if choice != "auto":
            raise ValueError(f'prior must be "auto", a prior or a dict of priors, not {choice!r}')
        choice = {}
    assigned = _assigned(
        model, parameters, choice if isinstance(choice, Mapping) else {"*": choice}
    )
    tables = {
        id(m.weight) for m in model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))
    }

    sampled = []
    for name, value in parameters.items():
        is_weight = name in weights
        automatic = Normal() if not is_weight else Laplace() if sparsity is None else SpikeSlab()
        prior, by_name = assigned.get(name, (automatic, False))
        if isinstance(prior, SpikeSlab) and not (is_weight or by_name):
            prior = Laplace(prior.scale)  # a bias gets the slab without the spike
        scale = fan_in_scale(value.shape) if is_weight and id(value) not in tables else 1.0
        sampled.append(Sampled(name, value, prior, scale))

    if sparsity is not None:
        spiked = [s.prior for s in sampled if isinstance(s.prior, SpikeSlab)]
        if not spiked:
            raise ValueError('sparsity= needs a SpikeSlab prior on some weights: use prior="auto"')
        if any(prior.inclusion is not None for prior in spiked):
            raise ValueError("sparsity= and inclusion= both set the share of zeros: give one")
        directions = _directions(model)
        for s in sampled:
            if isinstance(s.prior, SpikeSlab) and id(s.value) in directions:
                raise ValueError(
                    f"sparsity= cannot prune {s.name}: weight normalisation would divide an empty "
                    "row by zero. Remove it, or give that layer another prior"
                )
    return sampled
