"""A pytest plugin that swaps in the extension that ``make sanitize`` builds."""

import importlib.util
import os
import sys
from pathlib import Path

import torch  # noqa: F401  # before the extension, as in softleap itself

(path,) = Path(os.environ["SOFTLEAP_SANITIZED"]).glob("softleap/_native*.so")
assert b"__asan_load" in path.read_bytes() and b"__ubsan_handle" in path.read_bytes()
assert "softleap" not in sys.modules
spec = importlib.util.spec_from_file_location("softleap._native", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
