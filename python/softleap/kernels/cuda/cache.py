"""Compiled kernels on disk. Processes may share the folder, and losing it costs only time."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("SOFTLEAP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "softleap"


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What ``build`` gave for a key with the same ``repr``, or else gives now."""
    path = folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.kernel"
    with suppress(OSError):
        stored = path.read_bytes()
        # The driver takes an image with no length, and would read past the end of a short one.
        digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(image).digest() == digest:
            return image
    image = build()
    with suppress(OSError):  # a read-only home must not stop training
        _write(path, hashlib.sha256(image).digest() + image)
    return image


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
