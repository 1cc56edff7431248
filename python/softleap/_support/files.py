"""Versioned safetensors files that are never seen half written, and know if they are damaged."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

FilePath = str | os.PathLike[str]


def bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    flat = flat.as_strided(flat.shape, (1,))  # a lone value may have any stride
    return flat.view(torch.uint8).numpy().data


def checksum(tensors: Iterable[Tensor], text: str = "") -> str:
    hashed = xxhash.xxh3_128(text.encode())
    for tensor in tensors:
        hashed.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        hashed.update(bytes_of(tensor))
    return hashed.hexdigest()


def _file_checksum(tensors: Mapping[str, Tensor], header: str) -> str:
    names = sorted(tensors)
    return checksum((tensors[name] for name in names), json.dumps([header, names]))


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(
    path: FilePath,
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
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": f"softleap.{kind}", "version": str(version), "header": json.dumps(header)}
    metadata["checksum"] = _file_checksum(tensors, metadata["header"])
    partial = target.with_name(f".softleap-{secrets.token_hex(8)}")
    partial.touch(exist_ok=False)
    try:
        mode = (target if target.exists() else partial).stat().st_mode
        save_file(tensors, partial, metadata)
        _sync(partial, os.O_RDWR)
        with suppress(OSError):  # some mounts have no permissions
            partial.chmod(mode)  # safetensors makes files that only their owner can read
        partial.replace(target)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Windows cannot open a folder
        _sync(target.parent, os.O_RDONLY)  # or a power cut could undo the rename


@contextmanager
def _opened(path: FilePath, kind: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # for Python's own errors: missing, a folder, no permission
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, KeyError, RuntimeError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a softleap {kind}: {error}"
        ) from error


def label(path: FilePath) -> tuple[str, str]:
    """The file's kind and version, as it states them."""
    with _opened(path, "file") as file:
        metadata = file.metadata() or {}
    return metadata.get("format", "").removeprefix("softleap."), metadata.get("version", "")


def read(path: FilePath, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and header of a file of this kind, at most this new."""
    with _opened(path, kind) as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != f"softleap.{kind}":
            raise ValueError(f"{path} is a safetensors file, but not a softleap {kind}")
        if metadata.get("version") not in [str(known) for known in range(1, version + 1)]:
            raise ValueError(
                f"{path} has format version {metadata.get('version')}, newer than the "
                f"{version} that this softleap reads: upgrade softleap"
            )
        # Copies: the file is mapped into memory, and must be free to be replaced.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["version"] != "1" or "checksum" in metadata:  # the first release had none
            found = _file_checksum(tensors, metadata["header"])
            if found != metadata["checksum"]:
                raise ValueError(f"{path} is damaged: its contents do not match its checksum")
        return tensors, json.loads(metadata["header"])


@contextmanager
def parsing(path: FilePath) -> Iterator[None]:
    """Blames the file for whatever goes wrong while its contents are taken apart."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def portable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that a file can hold: it takes neither complex nor sparse tensors, nor two that
    share memory. A suffix, which no module's tensor can have, marks the parts."""
    plain = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            entries = tensor.to_sparse().coalesce()
            plain[f"{name}..indices"] = entries.indices().clone()
            plain[f"{name}..shape"] = torch.tensor(entries.shape)
            tensor = entries.values()
        if tensor.is_complex():
            plain[f"{name}..imag"] = tensor.resolve_conj().imag.detach().clone()
            tensor = tensor.real
        plain[name] = tensor.detach().clone()
    return plain


def restored(plain: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes ``portable``."""
    tensors = {name: tensor for name, tensor in plain.items() if ".." not in name}
    for name in tensors:
        if (imag := plain.get(f"{name}..imag")) is not None:
            tensors[name] = torch.complex(tensors[name], imag)
        if (indices := plain.get(f"{name}..indices")) is not None:
            shape = plain[f"{name}..shape"].tolist()
            entries = torch.sparse_coo_tensor(indices, tensors[name], shape, check_invariants=True)
            tensors[name] = entries.coalesce()
    return tensors


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors named ``prefix/NAME``, by ``NAME``."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
