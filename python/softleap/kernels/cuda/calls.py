"""NVIDIA's bindings return ``(status, *values)``; this turns a failure into an exception."""

from __future__ import annotations

from typing import Any


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The call's value, or its values if it has several."""
    status, *values = result
    if status != 0:
        raise RuntimeError(f"softleap could not {doing}: {status.name}")
    return values[0] if len(values) == 1 else values
