"""Which back end a device gets, and what the driver is asked to do."""

import importlib.util

import numpy as np
import pytest
import torch

import softleap as sl
from softleap import info
from softleap.kernels import backend_for, cuda, launch, launcher, rules

CUDA = torch.device("cuda", 0)


def adam_on(tensors, backend="native"):
    for tensor in tensors:
        tensor.grad = torch.ones_like(tensor)
    return sl.IHLAdam(tensors, backend=backend)


@pytest.fixture
def untried():
    launcher.kernels_load_on.cache_clear()
    yield
    launcher.kernels_load_on.cache_clear()


def test_the_kernels_are_the_default_where_they_load(gpu, untried):
    assert launcher.kernels_load_on(gpu) and backend_for(gpu) == "native"


def test_where_they_do_not_the_reference_runs_after_one_warning(monkeypatch, untried):
    def refuse(device):
        raise RuntimeError("no driver")

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cuda, "open_device", refuse)
    with pytest.warns(RuntimeWarning, match="plain PyTorch will: no driver") as caught:
        assert [backend_for(CUDA), backend_for(CUDA)] == ["reference"] * 2
    assert len(caught) == 1 and backend_for(CUDA, "native") == "native"


def test_info_names_each_device_s_back_end(monkeypatch):
    monkeypatch.setattr(info, "_devices", lambda: [torch.device("cpu"), CUDA])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
    monkeypatch.setattr(launcher, "kernels_load_on", lambda device: True)
    described = info.describe()
    assert described["back end on cpu"] == "native"
    assert described["back end on cuda:0"] == "native (A card)"


def test_other_devices_get_only_the_reference(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for device in (torch.device("mps"), CUDA):
        assert backend_for(device) == "reference"
        with pytest.raises(RuntimeError, match="no native kernels"):
            backend_for(device, "native")


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="pip install 'cuda-bindings"):
        cuda.open_device.__wrapped__(CUDA)


def test_a_step_over_many_groups_is_one_launch_with_no_checks_in_python(emulator, monkeypatch):
    monkeypatch.delattr(launcher, "_Launch")
    optimizer = adam_on([torch.zeros(3) for _ in range(148)])
    other = torch.zeros(5)
    other.grad = torch.ones(5)
    optimizer.add_param_group({"params": [other], "lr": 0.5, "alpha": 1.0, "amsgrad": True})
    launches = emulator.variable("launches")
    launches.value = 0
    optimizer.step()
    assert launches.value == 1
    assert other.tolist() == pytest.approx([-0.5] * 5)
    assert all(state["step"] == 1 for state in optimizer.state.values())


@pytest.mark.parametrize(("current", "used"), [(0, 1), (0x7F00_1234_5678, 0x7F00_1234_5678)])
def test_it_takes_the_current_stream_and_leaves_the_context(emulator, monkeypatch, current, used):
    monkeypatch.setattr(emulator, "stream", current)
    adam_on([torch.zeros(3)]).step()
    assert emulator.variable("last_stream").value == used  # 1 names the default stream
    assert emulator.variable("context_depth").value == 0


def test_a_kernel_that_does_not_load_changes_nothing(emulator, compiler, monkeypatch):
    first, second = torch.zeros(3), torch.zeros(3, dtype=torch.float64)
    optimizer = adam_on([first, second])
    second.grad = None
    optimizer.step()  # loads the first's kernel
    before, second.grad = first.clone(), torch.ones_like(second)
    device = cuda.open_device(first.device)
    monkeypatch.setattr(
        device, "_loaded", {k: v for k, v in device._loaded.items() if "float," in k}
    )
    monkeypatch.setattr(compiler, "image_of", lambda *_: b"nonsense\0")
    with pytest.raises(RuntimeError, match="load a kernel for sm_90: CUDA_ERROR_INVALID_IMAGE"):
        optimizer.step()
    assert torch.equal(first, before) and optimizer.state[first]["step"] == 1
    assert emulator.variable("context_depth").value == 0


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_graph_capture_is_refused(gpu, monkeypatch, backend):
    param = torch.zeros(3, device=gpu)
    optimizer = adam_on([param], backend)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()
    assert not param.any() and not optimizer.state


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_step_count_that_is_not_a_tensor_is_refused(gpu, backend):
    param = torch.zeros(3, device=gpu)
    optimizer = adam_on([param], backend)
    optimizer.step()
    before, optimizer.state[param]["step"] = param.clone(), 0
    with pytest.raises(TypeError, match="step count of parameter 0"):
        optimizer.step()
    assert torch.equal(param, before)


def test_elements_past_2_to_the_31(gpu, request):
    values = torch.empty(2**31 + 4099, dtype=torch.bfloat16, device=gpu)
    values[-8195:] = 3
    if gpu.type == "cpu":  # the emulator takes only the last tiles, so no other page is touched
        first_block = request.getfixturevalue("emulator").variable("first_block")
        first_block.value = 2**31 // 4096 - 1
        request.addfinalizer(lambda: setattr(first_block, "value", 0))
    launch(rules.SOFT_THRESHOLD, [[values]], np.ones(1), backend="native")
    assert (values[-8195:] == 2).all()
