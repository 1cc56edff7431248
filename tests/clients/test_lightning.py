import functools

import pytest
import torch

import softleap as sl
from contract.subjects import assert_same
from softleap.optim.order import UNSEEN, track_after

pytest.importorskip("lightning")

from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import MixedPrecision

from examples import lightning_module as example

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

PRECISIONS = {
    "32-true": lambda: {"precision": "32-true"},
    "bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "bf16-true": lambda: {"precision": "bf16-true"},
    # As precision="16-mixed" sets up on a GPU. The scale grows often, so that steps get skipped.
    "16-mixed": lambda: {
        "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=3))
    },
}


class Recording(example.Regressor):
    """Keeps the mean loss of each window of micro-batches."""

    def on_train_start(self):
        self.window, self.losses = [], []

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.window.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.losses.append(sum(self.window) / len(self.window))
        self.window.clear()


def trained(model, folder, resume=None, **changes):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = example.make_trainer(folder, accelerator="cpu", **quiet, **changes)
    trainer.fit(model, ckpt_path=resume, weights_only=True)
    return model, trainer.optimizers[0]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_cost_drives_the_order_and_a_resumed_run_is_the_same(tmp_path, precision):
    model, optimizer = trained(Recording(), tmp_path / "whole", **PRECISIONS[precision]())
    checkpoint = tmp_path / "whole" / "epoch=4.ckpt"
    resumed = trained(Recording(), tmp_path / "resumed", checkpoint, **PRECISIONS[precision]())

    assert len(resumed[0].losses) == 20
    assert_same(
        [part.state_dict() for part in resumed], [model.state_dict(), optimizer.state_dict()]
    )
    (group,) = optimizer.param_groups
    assert group["order"] < 0.85
    steps = optimizer.state[group["params"][0]]["step"]
    assert group["cost"][0] == steps and (steps < 40) == (precision == "16-mixed")
    if precision != "16-mixed":
        assert group["cost"] == pytest.approx(functools.reduce(track_after, model.losses, UNSEEN))


def test_with_no_change_but_the_optimizer_the_closure_gives_the_cost(tmp_path):
    class Unchanged(example.Regressor):
        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    _, optimizer = trained(Unchanged(), tmp_path, enable_checkpointing=False, callbacks=[])
    assert optimizer.param_groups[0]["order"] < 0.85


def test_lightnings_proxy_shows_the_optimizers_own_process_group():
    optimizer = sl.IHLAdam([torch.zeros(1)], process_group=False)
    assert LightningOptimizer(optimizer).process_group is False


def test_the_script_runs_and_resumes(tmp_path, capsys):
    orders = []
    for _ in range(2):
        example.main(str(tmp_path))
        orders.append(capsys.readouterr().out.splitlines()[-1])
    assert orders[0] == orders[1] != "order 0.900"
