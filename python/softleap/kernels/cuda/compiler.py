"""Compiles csrc/cuda/kernels.cu with NVRTC, which needs neither a toolkit nor a GPU."""

from __future__ import annotations

import functools
from pathlib import Path

from cuda.bindings import nvrtc

from softleap import _native
from softleap.kernels.cuda.cache import cached
from softleap.kernels.cuda.calls import checked

# Installed with the extension, so that both come from the same sources.
INCLUDE = Path(_native.__file__).with_name("include")

# As on the CPU: only the fma() calls in the source fuse, and float32 denormals are zero.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=true")
_OLDEST = 70  # the first architecture with __grid_constant__ and 32 KB of arguments


def source_of(variant: str) -> str:
    return f'#define SOFTLEAP_VARIANT {variant}\n#include "cuda/kernels.cu"\n'


@functools.cache
def _headers() -> dict[bytes, bytes]:
    files = sorted(INCLUDE.glob("*/*.*"))
    return {path.relative_to(INCLUDE).as_posix().encode(): path.read_bytes() for path in files}


def target_for(architecture: int) -> str:
    """Machine code if this NVRTC knows the card; else PTX, which the driver translates."""
    known = checked(nvrtc.nvrtcGetSupportedArchs(), "ask NVRTC for its architectures")
    usable = [one for one in known if one >= _OLDEST]
    if architecture in usable:
        return f"sm_{architecture}"
    if architecture < min(usable):
        raise RuntimeError(
            f"backend='native' needs compute capability {min(usable) / 10} or more, and this GPU "
            f"has {architecture / 10}; use backend='auto'"
        )
    return f"compute_{max(one for one in usable if one < architecture)}"


def image_of(variant: str, target: str) -> bytes:
    """A variant that ``_native.GpuPlan`` asks for, as the driver loads it."""
    source, options = source_of(variant), (*_OPTIONS, f"--gpu-architecture={target}")
    version = checked(nvrtc.nvrtcVersion(), "ask NVRTC for its version")
    kind = "CUBIN" if target.startswith("sm_") else "PTX"
    return cached((source, _headers(), options, version), lambda: _compile(source, options, kind))


def _compile(source: str, options: tuple[str, ...], kind: str) -> bytes:
    names, texts = list(_headers()), list(_headers().values())
    program = checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"variant.cu", len(names), texts, names),
        "start NVRTC",
    )
    try:
        flags = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != 0:
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"softleap could not compile a kernel: {status.name}\n{source}{log}")
        return _output(program, kind)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: object, kind: str) -> bytes:
    doing = f"read NVRTC's {kind}"
    content = bytearray(checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program), doing))
    checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, content), doing)
    return bytes(content)
