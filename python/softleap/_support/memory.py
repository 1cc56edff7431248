"""How much memory inference may take."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

# Activations of one pass. Larger chunks leave the cache and run no faster on a CPU.
CHUNK_BYTES = 32 << 20
# Data up to this size are converted once and kept; larger data are read as they are needed.
HELD_DATA_BYTES = 512 << 20
# The default number of draws is cut to fit in this.
DEFAULT_DRAWS_BYTES = 1 << 30


# A control group's limit, its use, and the part of that which is cache to be dropped on demand.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@cache
def _limiting_groups(root: Path) -> list[tuple[Path, str]]:
    """This process's control groups and their ancestors, where they limit its memory."""
    found = []
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kind, own = line.split(":", 2)
            for name in (Path(own), *Path(own).parents) if kind in _GROUP_FILES else ():
                folder = root / "sys/fs/cgroup" / kind / name.relative_to("/")
                with suppress(OSError, ValueError):  # no such group here, or "max"
                    if int((folder / _GROUP_FILES[kind][0]).read_text()) < 2**60:
                        found.append((folder, kind))
    return found


def available_bytes(root: Path = Path("/")) -> int:
    """The least that the machine, or a container's limit, leaves. psutil sees only the first."""
    import psutil

    left = [int(psutil.virtual_memory().available)]
    for folder, kind in _limiting_groups(root):
        *files, spare = _GROUP_FILES[kind]
        with suppress(OSError, ValueError):
            limit, used = (int((folder / name).read_text()) for name in files)
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            left.append(max(limit - used + int(stats.get(spare, 0)), 0))
    return min(left)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def require(count: float, what: str, advice: str) -> None:
    """Refuse an allocation before it is made, rather than be killed halfway through it."""
    if count > CHUNK_BYTES and count > (available := available_bytes()):
        raise MemoryError(
            f"{what} would take {format_bytes(count)} of memory, and {format_bytes(available)} "
            f"is available. {advice}"
        )


def chunk_rows(row_bytes: float, device: torch.device, batch_statistics: bool = False) -> int:
    budget = CHUNK_BYTES * (1 if device.type == "cpu" else 16)
    return max(int(budget / max(row_bytes, 1)), 32 if batch_statistics else 4)
