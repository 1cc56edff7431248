"""ns-HMC as the paper publishes it: a frozen force, unit mass, and a quadratic loss."""

import torch

import softleap as sl
from bench.paper.job import Job, Trained
from bench.paper.methods.metropolis import Chain, mmse_estimate
from bench.paper.methods.objective import PRIOR_SCALE, Objective

LEAPFROG_STEPS = 20  # the paper gives neither this nor the step size, which warm-up adapts


def ns_hmc(job: Job, scale: float = PRIOR_SCALE) -> Trained:
    objective = Objective(job)
    length = max(1, objective.evaluations // 2)  # a transition evaluates both of its ends
    sampler = sl.NSHMC(
        job.model.parameters(),
        prior=sl.Laplace(scale),
        leapfrog_steps=LEAPFROG_STEPS,
        warmup=length // 2,
        force="frozen",
        seed=job.seed,
    )

    def closure() -> torch.Tensor:
        # Only the first transition reads a gradient, so the others are not charged for one.
        with torch.set_grad_enabled(sampler.info is None):
            loss = objective.loss()
        if loss.requires_grad:
            loss.backward()
        return loss

    def chain() -> Chain:
        while True:
            sampler.step(closure)
            assert sampler.info is not None
            yield objective.weights(), sampler.info.accepted

    return mmse_estimate(objective, chain(), length)
