"""Lets a trajectory that has overflowed end in a rejection on a GPU too."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class NanForAssertions(TorchFunctionMode):
    """``binary_cross_entropy`` asserts that its input is in [0, 1], and on a GPU a failed
    assertion ends the process's use of the card. Here it returns NaN, with no wait."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not functional.binary_cross_entropy:
            return func(*args, **(kwargs or {}))
        valid = (args[0] >= 0) & (args[0] <= 1)
        loss = func(args[0].where(valid, 0.5), *args[1:], **(kwargs or {}))
        return loss.where(valid.all(), torch.nan)


def surviving_overflow(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else NanForAssertions()
