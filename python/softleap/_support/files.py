"""Versioned safetensors files that are never seen half written."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor


def write(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    header: Mapping[str, Any],
) -> None:
    """``header`` is stored as JSON. An existing file is replaced only by a complete one."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    metadata = {"format": f"softleap.{kind}", "version": str(version), "header": json.dumps(header)}
    partial = target.with_name(f".softleap-{secrets.token_hex(8)}")
    partial.touch(exist_ok=False)
    try:
        mode = (target if target.exists() else partial).stat().st_mode
        save_file({n: t.cpu().contiguous() for n, t in tensors.items()}, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors makes files that only their owner can read
        partial.replace(target)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def read(
    path: str | os.PathLike[str], kind: str, version: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and header of a file of this kind, at most this new."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # for Python's own errors: missing, a folder, no permission
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"softleap.{kind}":
                raise ValueError(f"{path} is a safetensors file, but not a softleap {kind}")
            if metadata.get("version") not in [str(known) for known in range(1, version + 1)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, newer than the "
                    f"{version} that this softleap reads: upgrade softleap"
                )
            return {name: file.get_tensor(name) for name in file.keys()}, json.loads(  # noqa: SIM118
                metadata["header"]
            )
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a softleap {kind}: {error}"
        ) from error


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors named ``prefix/NAME``, by ``NAME``."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
