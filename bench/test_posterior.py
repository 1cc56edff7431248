"""A posterior's methods against the obvious plain-PyTorch way to get the same result."""

import copy
import os
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import pytest
import torch
from torch import nn

from known_draws import jittered_posterior
from softleap import Posterior, load


def mlp(*widths):
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*stage(1, 8), *stage(8, 16), nn.Flatten(), nn.Linear(400, 10))


# model, shape of the inputs, classes (0 for regression), chains, draws, sparsity
CASES = {
    "10-16-1, 2,000 draws, 200 rows": (lambda: mlp(10, 16, 1), (200, 10), 0, 4, 500, None),
    "64-32-10, 1,000 draws, 450 rows": (lambda: mlp(64, 32, 10), (450, 64), 10, 4, 250, 0.5),
    "784-300-100-10, 10 draws, 4,000 rows": (
        lambda: mlp(784, 300, 100, 10),
        (4000, 784),
        10,
        1,
        10,
        0.95,
    ),
    "CNN, 4 draws, 2,000 rows": (cnn, (2000, 1, 28, 28), 10, 1, 4, 0.9),
}


@dataclass
class Case:
    post: Posterior
    model: nn.Module
    draws: dict[str, torch.Tensor]  # dense, (all draws, *shape)
    x: torch.Tensor
    y: torch.Tensor
    noise: torch.Tensor | None


@cache
def build(name):
    make, shape, classes, chains, draws, sparsity = CASES[name]
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(shape)
    y = torch.randint(classes, shape[:1]) if classes else x[:, :1] + torch.randn(len(x), 1)
    likelihood = "categorical" if classes else "gaussian"
    post = jittered_posterior(
        model, (x, y), likelihood, sparsity=sparsity, chains=chains, draws=draws
    )
    noise = None if classes else post.noise.view(-1, 1, 1)
    return Case(post, model, {k: v.flatten(0, 1) for k, v in post.draws.items()}, x, y, noise)


@torch.no_grad()
def loop(case):
    outputs = []
    for draw in zip(*case.draws.values(), strict=True):
        case.model.load_state_dict(dict(zip(case.draws, draw, strict=True)), strict=False)
        outputs.append(case.model(case.x))
    return torch.stack(outputs)


@torch.no_grad()
def vmap(case):
    return torch.vmap(lambda draw: torch.func.functional_call(case.model, draw, case.x))(case.draws)


def plain_predict(case, outputs):
    if case.noise is not None:
        variance, mean = torch.var_mean(outputs, 0)
        return mean, (variance + case.noise.square().mean()).sqrt()
    logs = outputs.log_softmax(-1)
    probabilities = logs.exp()
    std, mean = torch.std_mean(probabilities, 0)
    entropy = torch.special.entr(mean).sum(-1)
    return mean, std, entropy, entropy + (probabilities * logs).sum(-1).mean(0)


def plain_interval(case, outputs):
    if case.noise is None:
        values = outputs.softmax(-1)
    else:  # one simulated observation per draw: rougher than our exact mixture quantiles
        values = outputs + case.noise * torch.randn_like(outputs)
    return values.mean(0), values.quantile(torch.tensor([0.05, 0.95]), 0)


def plain_evaluate(case, outputs):
    """Fewer metrics than ours: accuracy and NLL, or RMSE, NLL and coverage."""
    if case.noise is None:
        mean = outputs.softmax(-1).mean(0)
        return (mean.argmax(1) == case.y).float().mean(), nn.functional.nll_loss(mean.log(), case.y)
    normal = torch.distributions.Normal(outputs, case.noise, validate_args=False)
    covered = (normal.cdf(case.y).mean(0) - 0.5).abs() < 0.45
    return (outputs.mean(0) - case.y).norm(), normal.log_prob(case.y).logsumexp(0).mean(), covered


TASKS = {
    "predict": (lambda case: case.post.predict(case.x), plain_predict),
    "predict and interval": (lambda case: case.post.predict(case.x).interval(), plain_interval),
    "evaluate": (lambda case: case.post.evaluate((case.x, case.y)), plain_evaluate),
}
PLAIN = {"loop over draws": loop, "vmap over all draws": vmap}


@pytest.mark.parametrize("contender", ["softleap", *PLAIN])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", CASES)
def test_predictions(enter, name, task, contender):
    case, (ours, plain) = build(name), TASKS[task]
    if contender == "softleap":
        enter(f"{task}: {name}", contender, lambda: ours(case))
    else:
        enter(f"{task}: {name}", contender, lambda: plain(case, PLAIN[contender](case)))


@pytest.mark.parametrize("contender", ["softleap", "copy and load one draw"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[-1]])
def test_sparse_model(enter, name, contender):
    case = build(name)

    def plain():
        draw = {key: values[-1] for key, values in case.draws.items()}
        copy.deepcopy(case.model).load_state_dict(draw, strict=False)

    enter(
        f"sparse_model: {name}",
        contender,
        case.post.sparse_model if contender == "softleap" else plain,
    )


def plain_save(case, path):
    """Durable like ours, or the time would be that of the page cache."""
    with open(path, "wb") as file:
        torch.save(case.draws, file)
        file.flush()
        os.fsync(file.fileno())


@pytest.mark.parametrize("contender", ["softleap", "torch.save, dense"])
@pytest.mark.parametrize("name", CASES)
def test_save(enter, name, contender, tmp_path):
    case, path = build(name), tmp_path / "file"
    ours = contender == "softleap"
    enter(
        f"save: {name}", contender, lambda: case.post.save(path) if ours else plain_save(case, path)
    )


@pytest.mark.parametrize("contender", ["softleap", "torch.load, dense"])
@pytest.mark.parametrize("name", CASES)
def test_load(enter, name, contender, tmp_path):
    case, path = build(name), tmp_path / "file"
    if contender == "softleap":
        case.post.save(path)
        enter(f"load: {name}", contender, lambda: load(path, case.model))
    else:
        plain_save(case, path)
        enter(f"load: {name}", contender, lambda: torch.load(path))
