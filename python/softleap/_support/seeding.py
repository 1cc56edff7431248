"""Use the global random generators without disturbing the caller's streams, or other threads'."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from softleap._support.torch_private import TorchDispatchMode, schema_of

_BORROWING = threading.RLock()  # generators that the whole process shares


def _generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    defaults = getattr(module, "default_generators", None)
    generator: torch.Generator = defaults[index] if defaults else torch.default_generator
    return generator


@contextmanager
def _borrowed(generator: torch.Generator, own: torch.Generator) -> Iterator[None]:
    saved = generator.get_state()
    generator.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(generator.get_state())
        generator.set_state(saved)


class _OwnGenerators(TorchDispatchMode):
    """Hands this thread's random operations generators of their own."""

    def __init__(self, generators: dict[torch.Generator, torch.Generator]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generators = generators

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator"):
            return func(*args, **kwargs)
        family = func.overloadpacket
        schemas = (schema_of(getattr(family, name)) for name in family.overloads())
        takes_one = any(
            a.name == "generator" and a.kwarg_only for s in schemas for a in s.arguments
        )
        device = kwargs.get("device") or getattr(args[0], "device", torch.device("cpu"))
        if takes_one and (own := self._generators.get(_generator_of(device))):
            return family(*args, **{**kwargs, "generator": own})
        with _BORROWING, ExitStack() as stack:
            for pair in self._generators.items():
                stack.enter_context(_borrowed(*pair))
            return func(*args, **kwargs)


@contextmanager
def _python_and_numpy(seed: int) -> Iterator[None]:
    with _BORROWING:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def is_alone() -> bool:
    """Whether no other thread could be using the generators. Daemons only keep house."""
    this = threading.current_thread()
    return all(thread is this or thread.daemon for thread in threading.enumerate())


@contextmanager
def seeded(seed: int, device: torch.device, *, reads_data: bool = False) -> Iterator[None]:
    """Seeds torch, NumPy and Python for the body, and restores them after.

    Beside other threads, torch's operations get private generators. NumPy and Python have no
    such thing, so they are then seeded only if the body ``reads_data`` that may be augmented.
    """
    shared = {_generator_of(each) for each in (torch.device("cpu"), device)}
    generators = {g: torch.Generator(g.device).manual_seed(seed) for g in shared}
    alone = is_alone()
    with ExitStack() as stack:
        if alone or reads_data:
            stack.enter_context(_python_and_numpy(seed))
        if alone:
            for pair in generators.items():
                stack.enter_context(_borrowed(*pair))
        else:
            stack.enter_context(_OwnGenerators(generators))
        yield
