"""The rivals. Each trains on a task's rows, and keeps the step that is best on those held out."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from bench.quality import scores
from bench.quality.datasets import Rows
from bench.quality.tasks import Split, Task
from bench.sparsity.rivals import GradualPruning, decayed_groups, warm_cosine

Predictor = Callable[[Tensor], Tensor]  # inputs to outputs, as (members, rows, columns)

DECAY = 0.1
SAMPLES = 32
_RAMP_END = 0.6
_MOST_CHECKS = 30
_FACTORS = torch.logspace(-1.5, 0.5, 21)[:, None, None]


@torch.no_grad()
def outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model.eval()(part) for part in inputs.split(256)])


def _loss(output: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return nn.functional.mse_loss(output, targets) / 2
    return nn.functional.cross_entropy(output, targets)


def _held_out_loss(output: Tensor, targets: Tensor) -> float:
    """A classifier's is at its best softmax temperature, since it will be calibrated."""
    if targets.is_floating_point():
        return float(_loss(output, targets))
    log_chances = (_FACTORS * output).log_softmax(-1)[:, torch.arange(len(targets)), targets]
    return float(-log_chances.mean(1).max())


def _batches(rows: Rows, size: int) -> Iterator[Rows]:
    count = math.ceil(len(rows[0]) / size)
    while True:
        for chosen in torch.randperm(len(rows[0])).tensor_split(count):
            yield rows[0][chosen], rows[1][chosen]


def _train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Task,
    split: Split,
    steps: int,
    pruning: GradualPruning | None = None,
    weights: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    lr, best, kept = optimizer.param_groups[0]["lr"], math.inf, None
    every = max(steps // _MOST_CHECKS, task.rows // task.batch_size // 2, 1)
    model.train()
    for step, (inputs, targets) in zip(range(steps), _batches(split.train, task.batch_size)):  # noqa: B905
        with weights():
            optimizer.zero_grad()
            _loss(model(inputs), targets).backward()
        for group in optimizer.param_groups:
            group["lr"] = lr * warm_cosine(step, steps)
        optimizer.step()
        if pruning:
            pruning.after(step + 1)
        if (steps - step - 1) % every == 0 and (not pruning or step >= pruning.last):
            loss = _held_out_loss(outputs(model, split.held_out[0]), split.held_out[1])
            if loss < best:
                best, kept = loss, copy.deepcopy(model.state_dict())
            model.train()
    model.load_state_dict(kept or model.state_dict())


def adamw(
    model: nn.Module, task: Task, split: Split, lr: float, steps: int, score: str | None = None
) -> Predictor:
    """Dense, or pruned to 90% zeros by this score."""
    groups = decayed_groups(model, DECAY)
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=True)
    pruning = GradualPruning(groups[0]["params"], 0.9, score, steps, _RAMP_END) if score else None
    _train(model, optimizer, task, split, steps, pruning)
    return lambda inputs: outputs(model, inputs)[None]


def ivon(model: nn.Module, task: Task, split: Split, lr: float, hessian: float) -> Predictor:
    from ivon import IVON

    # A regression's loss leaves out its noise, which makes each row count for more.
    size = len(split.train[0]) * (10 if task.is_regression else 1) * (100 if task.fine_tunes else 1)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = IVON(trained, lr, size, hessian, weight_decay=1e-3, beta2=0.9995, clip_radius=0.1)
    _train(model, optimizer, task, split, task.steps, None, lambda: optimizer.sampled_params(True))

    def predict(inputs: Tensor) -> Tensor:
        torch.manual_seed(0)  # the same networks for every set of inputs
        members = []
        for _ in range(4 if task.fine_tunes else SAMPLES):
            with optimizer.sampled_params():
                members.append(outputs(model, inputs))
        return torch.stack(members)

    return predict


def laplace(model: nn.Module, task: Task, split: Split) -> Predictor:
    """laplace-torch's default, around a trained network: the last layer, Kronecker-factored.
    Its prior is the best on the held-out rows: the marginal likelihood's choice did worse."""
    from laplace import Laplace

    options = {}
    if task.is_regression:
        errors = outputs(model, split.held_out[0]) - split.held_out[1]
        options["sigma_noise"] = float(errors.square().mean().sqrt())
    fitted = Laplace(model.eval(), "regression" if options else "classification", **options)
    fitted.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*split.train), 256))

    def predict(inputs: Tensor) -> Tensor:
        torch.manual_seed(0)
        parts = [fitted.functional_samples(part, n_samples=64) for part in inputs.split(256)]
        return torch.cat(parts, 1).detach()

    def held_out_nll(precision: float) -> float:
        fitted.prior_precision = precision
        return scores.held_out_nll(predict(split.held_out[0][:256]), split.held_out[1][:256])

    fitted.prior_precision = min((0.1, 1.0, 10.0, 100.0, 1e3, 1e4), key=held_out_nll)
    return predict
