"""The compiled rules on CUDA. Importing this loads no CUDA library; opening a device does."""

from __future__ import annotations

import functools
import importlib.util
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from softleap.kernels.cuda.device import Device


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm also calls itself cuda


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "softleap cannot be captured in a CUDA graph: every replay would repeat this step's "
            "count, settings and noise. Step outside the graph"
        )


@functools.cache
def open_device(device: torch.device) -> Device:
    """Raises if the kernels cannot run there."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        major = (torch.version.cuda or "13").split(".")[0]
        raise RuntimeError(
            f"the kernels for {device} need NVIDIA's Python bindings: "
            f"pip install 'cuda-bindings=={major}.*'"
        )
    from softleap.kernels.cuda.device import Device

    return Device(device.index or 0)
