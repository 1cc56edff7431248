"""Dense runtimes in float32, each as a call with no arguments."""

import copy
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Call = Callable[[], Any]

# These hold softleap, PyTorch and OpenVINO to AVX2. ONNX Runtime has no such switch.
AVX2 = {
    "SOFTLEAP_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def exported(module: nn.Module, x: Tensor) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def onnx_runtime(model: bytes, x: Tensor) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def openvino(model: bytes, x: Tensor) -> Call:
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its maker
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    array = x.numpy()
    return lambda: request.infer(array, share_inputs=True, share_outputs=True)[0]


def _channels_last(module: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    if x.ndim != 4:
        return module, x
    layout = {"memory_format": torch.channels_last}
    return copy.deepcopy(module).to(**layout), x.contiguous(**layout)


def all_peers(module: nn.Module, x: Tensor, compiled: bool = True) -> dict[str, Call]:
    """Call them under ``torch.no_grad``."""
    model, (last, x_last) = exported(module, x), _channels_last(module, x)
    peers = {"OpenVINO": openvino(model, x), "PyTorch": lambda: module(x)}
    if os.environ.get("SOFTLEAP_ISA") != "avx2":
        peers["ONNX Runtime"] = onnx_runtime(model, x)
    if x.ndim == 4:
        peers["PyTorch, channels last"] = lambda: last(x_last)
    if compiled:
        torch.compiler.config.recompile_limit = 64  # the modules share their classes' code
        frozen = torch.compile(last, dynamic=False, options={"freezing": True})
        peers["torch.compile"] = lambda: frozen(x_last)
    return peers
