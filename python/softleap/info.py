"""What this installation runs on."""

from __future__ import annotations

from pathlib import Path

import torch
from threadpoolctl import threadpool_info

import softleap
from softleap import _native
from softleap.kernels import backend_for, cuda


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if accelerator is None else torch.accelerator.device_count()
    kind = "" if accelerator is None else accelerator.type
    return [torch.device("cpu"), *(torch.device(kind, index) for index in range(count))]


def _openmp() -> str:
    if not _native.openmp_version():
        return "none: this build's kernels run on one thread"
    loaded = [Path(pool["filepath"]) for pool in threadpool_info() if pool["user_api"] == "openmp"]
    return ", ".join(map(str, loaded))


def _backend(device: torch.device) -> str:
    if not cuda.serves(device):
        return backend_for(device)
    return f"{backend_for(device)} ({torch.cuda.get_device_name(device)})"


def describe() -> dict[str, str]:
    return {
        "softleap": softleap.__version__,
        "torch": torch.__version__,
        "instruction set": f"{_native.selected_isa()} (of {', '.join(_native.available_isas())})",
        "threads": str(torch.get_num_threads()),
        "OpenMP runtime": _openmp(),
        **{f"back end on {device}": _backend(device) for device in _devices()},
    }


def main() -> None:
    for name, value in describe().items():
        print(f"{name + ':':<19} {value}")
