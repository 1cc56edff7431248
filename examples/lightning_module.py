"""IHLAdam under Lightning, with the cost driving the order.

    python examples/lightning_module.py FOLDER

It fits a small regression. Run it again to resume from the last checkpoint in FOLDER.
"""

import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import softleap as sl


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def configure_optimizers(self) -> sl.IHLAdam:
        return sl.IHLAdam(self.parameters(), lr=0.03, alpha=sl.CostOrder())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        # Lightning's closure gives step() only a part of the last micro-batch's loss, and under
        # float16 precision there is no closure.
        self.optimizers().observe(loss)
        return loss

    def train_dataloader(self) -> DataLoader:
        x = torch.randn(160, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), batch_size=16)


def make_trainer(folder: str, **changes: Any) -> lightning.Trainer:
    arguments = {
        "max_epochs": 10,
        "accumulate_grad_batches": 3,
        "gradient_clip_val": 1.0,
        "callbacks": [ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_last=True)],
        "logger": False,
    }
    return lightning.Trainer(default_root_dir=folder, **arguments | changes)


def main(folder: str) -> None:
    trainer = make_trainer(folder)
    trainer.fit(Regressor(), ckpt_path="last")
    print(f"order {trainer.optimizers[0].param_groups[0]['order']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
