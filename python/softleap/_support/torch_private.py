"""The one module that touches torch's private names."""

from __future__ import annotations

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook runs before or after the module's own ``forward``."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
