"""The gradient optimizers, with the settings of the paper's Table 3, on the cross-entropy."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from bench.paper.job import Job, Trained

LEARNING_RATE = 1e-3

Step = Callable[[torch.Tensor], object]
Decay = Callable[[int], float]


def adam(
    job: Job, lr: float = LEARNING_RATE, cosine: bool = False, scale: float | None = None
) -> Trained:
    """Adam; `scale` adds the energy of a Laplace prior of that scale (the paper's lambda)."""
    optimizer = torch.optim.Adam(job.model.parameters(), lr=lr)
    penalty = 1 / (scale * len(job.train.labels)) if scale else 0.0
    return descend(job, optimizer, decay=cosine_decay(job) if cosine else None, l1=penalty)


def adamax(job: Job) -> Trained:
    return descend(job, torch.optim.Adamax(job.model.parameters(), lr=LEARNING_RATE))


def adadelta(job: Job) -> Trained:
    optimizer = torch.optim.Adadelta(job.model.parameters(), lr=LEARNING_RATE, rho=0.95, eps=1e-8)
    return descend(job, optimizer)


def sgd(job: Job) -> Trained:
    optimizer = torch.optim.SGD(job.model.parameters(), lr=LEARNING_RATE, momentum=0.8)
    return descend(job, optimizer, decay=lambda step: 1 / (1 + 1e-6 * step))  # Keras's `decay`


def cosine_decay(job: Job) -> Decay:
    steps = _total_steps(job)
    return lambda step: (1 + math.cos(math.pi * step / steps)) / 2


def descend(
    job: Job,
    optimizer: torch.optim.Optimizer,
    step: Step | None = None,
    decay: Decay | None = None,
    l1: float = 0.0,
) -> Trained:
    """The one minibatch loop. `step(loss)`, if given, is called in place of `optimizer.step()`."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay or (lambda _: 1.0))
    shuffler = torch.Generator().manual_seed(job.seed)
    steps, done = _total_steps(job), 0
    job.model.train()
    for _ in range(job.epochs):
        for rows in torch.randperm(len(job.train.labels), generator=shuffler).split(job.batch_size):
            images, labels = job.train.take(rows)
            optimizer.zero_grad()
            loss = functional.cross_entropy(job.model(images), labels)
            if l1:
                loss = loss + l1 * l1_norm(job.model)
            loss.backward()
            if step:
                step(loss.detach())
            else:
                optimizer.step()
            scheduler.step()
            done += 1
            job.monitor.record(job.model, done / steps)
    return Trained(job.model)


def l1_norm(model: nn.Module) -> torch.Tensor:
    return torch.stack([parameter.abs().sum() for parameter in model.parameters()]).sum()


def _total_steps(job: Job) -> int:
    return job.epochs * math.ceil(len(job.train.labels) / job.batch_size)
