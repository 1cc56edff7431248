"""Watch a fit in TensorBoard: run this file, then ``tensorboard --logdir runs``."""

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import softleap as sl


def main(folder: str = "runs/softleap", epochs: int = 30) -> sl.Posterior:
    torch.manual_seed(0)
    x = torch.randn(4000, 20)
    y = (x[:, :3] + 0.3 * torch.randn(4000, 3)).argmax(1)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))

    with SummaryWriter(folder) as writer:

        def log(progress: sl.Progress) -> None:
            writer.add_scalar("train/nll", progress.train_nll, progress.step)
            for name, value in progress.validation.items():
                writer.add_scalar(f"held-out/{name}", value, progress.step)

        return sl.fit(
            model, (x, y), "categorical", sparsity=0.9, epochs=epochs, validation=0.2, callback=log
        )


if __name__ == "__main__":
    print(main().summary())
