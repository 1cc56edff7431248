"""How much memory inference may take."""

from __future__ import annotations

import torch

# Activations of one pass. Larger chunks leave the cache and run no faster on a CPU.
CHUNK_BYTES = 32 << 20
# Data up to this size are converted once and kept; larger data are read as they are needed.
HELD_DATA_BYTES = 512 << 20
# The default number of draws is cut to fit in this.
DEFAULT_DRAWS_BYTES = 1 << 30


def available_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def require(count: float, what: str, advice: str) -> None:
    """Refuse an allocation before it is made, rather than be killed halfway through it."""
    available = available_bytes()
    if count > available:
        raise MemoryError(
            f"{what} would take {format_bytes(count)} of memory, and {format_bytes(available)} "
            f"is available. {advice}"
        )


def chunk_rows(row_bytes: float, device: torch.device, batch_statistics: bool = False) -> int:
    budget = CHUNK_BYTES * (1 if device.type == "cpu" else 16)
    return max(int(budget / max(row_bytes, 1)), 32 if batch_statistics else 4)
