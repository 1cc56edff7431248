"""The same tests run on a GPU where there is one, and elsewhere under the emulator."""

import sys

import pytest
import torch

from softleap.kernels.reference import joined
from tests.cuda.emulator import Emulator


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTLEAP_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="session")
def compiler():
    pytest.importorskip("cuda.bindings", reason="needs the cuda-check extra")
    from softleap.kernels.cuda import compiler

    return compiler


@pytest.fixture(scope="session")
def built_emulator(compiler, tmp_path_factory):
    if sys.platform != "linux" or torch.version.cuda:
        pytest.skip("the emulator needs Linux, and a torch that loads no real CUDA driver")
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulator(built_emulator, monkeypatch):
    built_emulator.install(monkeypatch)
    return built_emulator


@pytest.fixture
def gpu(request):
    """A device whose tensors the CUDA kernels take under ``backend="native"``."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    request.getfixturevalue("emulator")
    return torch.device("cpu")


@pytest.fixture
def accelerator(monkeypatch):
    """A device on which the reference back end joins small tensors."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(joined, "pays_on", lambda device: True)
    return torch.device("cpu")
