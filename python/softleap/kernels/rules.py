"""Each rule's two twins, paired: its compiled kernel and its reference function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from softleap import _native
from softleap.kernels.force import Force as Force
from softleap.kernels.force import force_of as force_of
from softleap.kernels.reference import hamiltonian, ihl_adam, prior, sparsity, stochastic

_SUPPLIED_BY_DRIVER = ("step", "normal", "uniform", "coarse")


@dataclass(frozen=True)
class Rule:
    name: str
    index: int  # its place in csrc/rules/all.hpp
    reference: Callable[..., Any]
    operands: tuple[str, ...]
    written: tuple[int, ...]
    optional: tuple[int, ...]
    settings: tuple[str, ...]  # in the order of the kernel's Settings
    supplied: tuple[str, ...]
    sums: tuple[str, ...]


def _pair(reference: Callable[..., Any], sums: tuple[str, ...] = ()) -> Rule:
    """The reference's positional arguments name the operands, and its keywords the settings.
    The kernel must name the same settings in the same order.
    """
    name = reference.__name__
    spec = inspect.getfullargspec(reference)
    settings = tuple(key for key in spec.kwonlyargs if key not in _SUPPLIED_BY_DRIVER)
    wanted = (name, len(spec.args), ", ".join(settings), len(sums))
    for index, signature in enumerate(_native.signatures()):
        if signature[:4] == wanted:
            written, optional = (
                tuple(k for k in range(len(spec.args)) if mask >> k & 1) for mask in signature[4:]
            )
            supplied = tuple(key for key in spec.kwonlyargs if key in _SUPPLIED_BY_DRIVER)
            operands = tuple(spec.args)
            return Rule(
                name, index, reference, operands, written, optional, settings, supplied, sums
            )
    raise ImportError(f"the compiled {name} does not match its reference: rebuild softleap")


IHL_ADAM = _pair(ihl_adam.ihl_adam)
SOFT_THRESHOLD = _pair(prior.soft_threshold)
LIFT = _pair(prior.lift)
DRAW_MOMENTUM = _pair(hamiltonian.draw_momentum, sums=("kinetic",))
LEAPFROG = _pair(hamiltonian.leapfrog)
ENERGY = _pair(hamiltonian.energy, sums=("kinetic", "statistic", "nonzero"))
KEEP_OR_RESTORE = _pair(hamiltonian.keep_or_restore)
STOCHASTIC_STEP = _pair(stochastic.stochastic_step)
PRUNE = _pair(sparsity.prune)
COUNT_KEPT = _pair(sparsity.count_kept, sums=("kept",))
