"""The paper's quadratic loss as a function of one flat weight vector, for the methods that
compare whole candidates and so cannot use minibatches."""

import torch
from torch import nn
from torch.nn import functional

from bench.paper.job import Job, Trained

SAMPLE_IMAGES = 256
FORWARD_PASSES_PER_GRADIENT = 3
PRIOR_SCALE = 1e-2  # the best lambda of the paper's Table 5


class Objective:
    """The sum of |softmax - one-hot label|^2 / 2, estimated from one fixed sample of the images.

    On all of Fashion-MNIST, a few epochs' budget would not pay for a swarm's first generation.
    The job's model is left deterministic: no dropout, and the sample's own BatchNorm statistics.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sample = job.train.sample(SAMPLE_IMAGES)
        self._weight = len(job.train.labels) / len(self._sample.labels)
        self.evaluations = round(job.epochs * FORWARD_PASSES_PER_GRADIENT * self._weight)
        for module in job.model.modules():
            module.train(not isinstance(module, nn.Dropout))
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0  # running statistics are then those of the last evaluation

    def loss(self) -> torch.Tensor:
        """The loss at the model's present weights."""
        probabilities = self._job.model(self._sample.images).softmax(1).double()
        targets = functional.one_hot(self._sample.labels, probabilities.shape[1])
        return self._weight * (probabilities - targets).square().sum() / 2

    @torch.no_grad()
    def __call__(self, weights: torch.Tensor) -> float:
        parameters = list(self._job.model.parameters())
        pieces = weights.split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.copy_(piece.view(parameter.shape))
        return float(self.loss())

    def weights(self) -> torch.Tensor:
        return torch.cat([p.detach().flatten() for p in self._job.model.parameters()])

    def record(self, weights: torch.Tensor, progress: float) -> None:
        if self._job.monitor.is_due(progress):
            self(weights)
            self._job.monitor.record(self._job.model, progress)

    def finish(self, weights: torch.Tensor, **notes: float) -> Trained:
        """The job's model, holding `weights` and the BatchNorm statistics that belong to them."""
        self(weights)
        return Trained(self._job.model, notes)
