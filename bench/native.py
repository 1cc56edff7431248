"""Builds a benchmark's own C++ for the machine at hand."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path


@functools.cache
def build(source: Path, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "library.so"
        command = [os.environ.get("CXX", "c++"), "-O3", "-march=native", "-shared", "-fPIC", *flags]
        subprocess.run([*command, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))
