"""IHLAdam under a Hugging Face Trainer, with the cost driving the order.

    python examples/huggingface_trainer.py FOLDER

It teaches a tiny GPT-2 to count. Run it again to resume from the last checkpoint in FOLDER.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import softleap as sl

TOKENS = 32


class CostTrainer(Trainer):
    """Trainer calls a bare ``step()``, so this shows the optimizer each micro-batch's loss."""

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        share = super().training_step(*args, **kwargs)  # of the whole batch's loss; never scaled
        # self.optimizer is accelerate's wrapper, which does not pass observe() on.
        self.optimizer.optimizer.observe(share * self.current_gradient_accumulation_steps)
        return share


def make_trainer(folder: str, **changes: Any) -> CostTrainer:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=TOKENS, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = None
    counting = (torch.randint(TOKENS, (160, 1)) + torch.arange(8)) % TOKENS
    arguments = {
        "max_steps": 40,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 3,
        "weight_decay": 0.01,
        "save_steps": 20,
        "logging_steps": 10,
        "report_to": "none",
        "dataloader_pin_memory": False,
    }
    # Decoupled weight decay is what Trainer's own AdamW has.
    options = {"lr": 0.02, "alpha": sl.CostOrder(), "decoupled_weight_decay": True}
    return CostTrainer(
        GPT2LMHeadModel(config),
        TrainingArguments(folder, **arguments | changes),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
        optimizer_cls_and_kwargs=(sl.IHLAdam, options),
    )


def main(folder: str) -> None:
    trainer = make_trainer(folder)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    print(f"order {trainer.optimizer.param_groups[0]['order']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
