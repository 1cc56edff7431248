"""Posteriors whose draws are chosen rather than sampled, so that answers are known."""

import copy

import torch

from softleap.fitting.finish import History, finish
from softleap.fitting.preparation import prepare
from softleap.fitting.run import Report
from softleap.posterior.posterior import Posterior
from softleap.priors import SpikeSlab


def jittered_run(problem, chains=2, draws=10, spread=0.1, zeros=0.7, **fields):
    """Independent draws around the start. Most of a spike-and-slab tensor's zeros stay put."""
    store = problem.new_store(chains, draws, zeros)
    for chain in range(chains):
        weights = []
        for sampled in problem.model.sampled:
            start = sampled.value.detach()
            values = start + spread * torch.randn(draws, *start.shape, dtype=start.dtype)
            if isinstance(sampled.prior, SpikeSlab):
                scores = (torch.rand(start.shape) + 0.2 * torch.rand(values.shape)).flatten(1)
                count = -int(-zeros * start.numel() // 1)
                values.flatten(1).scatter_(1, scores.topk(count, sorted=False).indices, 0.0)
            weights.append(values)
        noise = None
        if problem.noise.is_inferred:
            noise = torch.from_numpy(problem.noise.start)
            noise = noise * (0.5 + torch.rand(draws, len(noise)))
        store.extend(chain, weights, noise)
    return Report(store, **{"method": "exact", "temperature": 1.0, **fields})


def finished(problem, run, **history):
    return Posterior(finish(problem, run, History(**history)))


def total_nll(problem, weights=None, sigma=None):
    """Of all the data, without the Gaussian's normalising constant."""
    weights = problem.model.weights if weights is None else weights
    factors = problem.noise.term_weights(problem.noise.start if sigma is None else sigma)
    chunks = problem.data.chunks()
    terms = sum(problem.likelihood.terms(problem.model.at(weights, b.inputs), b) for b in chunks)
    return terms @ terms.new_tensor(factors)


def jittered_posterior(model, data, likelihood, prior="auto", sparsity=None, **choices):
    problem = prepare(model, data, likelihood, prior=prior, sparsity=sparsity)
    if sparsity is not None:
        choices = {"zeros": sparsity, "sparsity": sparsity, **choices}
    return finished(problem, jittered_run(problem, **choices))


def plain_outputs(posterior, model, *inputs):
    """The obvious way: load each draw into the model and run it. ``(all draws, rows, ...)``."""
    model = copy.deepcopy(model).eval()
    draws = {name: values.flatten(0, 1) for name, values in posterior.draws.items()}
    outputs = []
    with torch.no_grad():
        for index in range(len(next(iter(draws.values())))):
            model.load_state_dict({name: v[index] for name, v in draws.items()}, strict=False)
            outputs.append(model(*inputs))
    return torch.stack(outputs)
