import functools

import pytest
import torch

from contract.subjects import assert_same
from softleap.optim.order import UNSEEN, track_after

pytest.importorskip("accelerate")
pytest.importorskip("transformers")

from accelerate.state import AcceleratorState

from examples import huggingface_trainer as example


@pytest.fixture(autouse=True)
def forget_accelerates_precision():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trained(folder, precision, resume=None):
    changes = {"use_cpu": True, "bf16": precision == "bf16", "logging_steps": 1}
    trainer = example.make_trainer(folder, disable_tqdm=True, **changes)
    if precision == "scaler":  # as fp16=True sets up on a GPU, with some overflows
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**18, growth_interval=4)
        for parameter in trainer.model.parameters():
            parameter.register_hook(lambda grad: grad.half().float())
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("precision", ["float32", "bf16", "scaler"])
def test_the_cost_drives_the_order_and_a_resumed_run_is_the_same(tmp_path, precision):
    whole = trained(tmp_path / "whole", precision)
    resumed = trained(tmp_path / "resumed", precision, tmp_path / "whole" / "checkpoint-20")

    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert_same(resumed.optimizer.state_dict(), whole.optimizer.state_dict())
    group = whole.optimizer.param_groups[0]
    assert group["order"] < 0.85
    steps = whole.optimizer.state[group["params"][0]]["step"]
    assert group["cost"][0] == steps and (steps < 40) == (precision == "scaler")
    if precision != "scaler":
        losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
        expected = functools.reduce(track_after, losses, UNSEEN)
        assert group["cost"] == pytest.approx(expected, abs=1e-4)


def test_the_script_runs_and_finds_its_checkpoint(tmp_path, capsys):
    example.main(str(tmp_path / "new"))
    assert "order 0." in capsys.readouterr().out
    assert example.get_last_checkpoint(tmp_path / "new").endswith("checkpoint-40")
