"""softleap's minibatch sampler, through `fit`, with its defaults."""

import torch
from torch import nn

import softleap as sl
from bench.paper.job import Job, Trained

DRAWS = 5  # fewer than the default: each one costs a pass over the test images


def fit(job: Job, sparsity: float | None = None, scale: float | None = None) -> Trained:
    """Predicts with all draws. The reported network is the sparse one, or else the mean."""
    budget = job.epochs * len(job.train.labels)
    seen = 0

    def watch(live_model: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        """`fit` trains a copy of the model, and the copy keeps this hook."""
        nonlocal seen
        if torch.is_grad_enabled() and live_model.training:
            if seen < budget:
                job.monitor.record(live_model, seen / budget)
            seen += len(inputs[0])

    with job.model.register_forward_pre_hook(watch):
        posterior = sl.fit(
            job.model,
            tuple(job.train),
            likelihood="categorical",
            method="minibatch",
            prior="auto" if scale is None else sl.Laplace(scale),
            sparsity=sparsity,
            epochs=job.epochs,
            batch_size=job.batch_size,
            draws=DRAWS,
            seed=job.seed,
            progress=False,
        )
    estimate = posterior.sparse_model().state_dict() if sparsity else posterior.mean()
    job.model.load_state_dict(estimate)
    job.monitor.record(job.model, 1.0)
    notes = {"budget_used": seen / budget, "temperature": posterior.summary().temperature}
    return Trained(job.model, notes, lambda images: posterior.predict(images).mean)
