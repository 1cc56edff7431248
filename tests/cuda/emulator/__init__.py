"""Runs csrc/cuda on the host: CPU tensors pass for CUDA ones under ``backend="native"``.

Routing, packing, NVIDIA's bindings and the kernels' source are the real ones. The driver library
is replaced, and the host's compiler takes NVRTC's place. A misaligned wide access stops the
process, as it would stop a GPU.
"""

import ctypes
import os
import subprocess
import uuid
from pathlib import Path

import torch

from softleap.kernels import cuda

_HERE = Path(__file__).parent
_KERNEL_FLAGS = (
    *("-include", _HERE / "builtins.hpp", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
)
_EXPORTS = "EXPORT_KERNEL(softleap_run_tiles)\nEXPORT_KERNEL(softleap_add_tiles)\n"


class Emulator:
    def __init__(self, folder):
        self._folder = folder
        self._driver = self._build((_HERE / "libcuda.cpp").read_text(), "-Wl,-soname,libcuda.so.1")
        self._library = ctypes.CDLL(str(self._driver))
        self.stream = 0

    def variable(self, name):
        """One of the stand-in driver's globals; read or set its ``value``."""
        return ctypes.c_int64.in_dll(self._library, name)

    def install(self, monkeypatch):
        from softleap.kernels.cuda import compiler

        def image_of(variant, _target):
            source = compiler.source_of(variant) + _EXPORTS
            module = self._build(source, *_KERNEL_FLAGS, f"-I{compiler.INCLUDE}", self._driver)
            return bytes(module) + b"\0"

        monkeypatch.setattr(compiler, "image_of", image_of)
        monkeypatch.setattr(cuda, "serves", lambda device: device.type == "cpu")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False
        )

    def _build(self, source, *flags):
        library = self._folder / f"{uuid.uuid4().hex}.so"
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
        command += ["-xc++", "-", "-xnone", *flags, "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        return library
