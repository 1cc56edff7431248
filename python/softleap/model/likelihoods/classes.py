"""The categorical and Bernoulli likelihoods."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from softleap.data.batch import Batch
from softleap.data.columns import Column
from softleap.model.likelihoods import class_metrics
from softleap.model.likelihoods.base import (
    Blocks,
    Evaluation,
    Likelihood,
    Predicted,
    Sums,
    Targets,
    shaped,
    weighed,
    with_rows,
)
from softleap.model.likelihoods.labels import IGNORED, class_numbers, name_classes, tally
from softleap.model.moments import LogMeanExp, Moments
from softleap.model.outputs import Group

_CLEAR_GAIN = 0.02  # over a constant, as a share of its NLL


@dataclass(frozen=True)
class Classifier(Likelihood):
    """Targets are class numbers, or else shares of the classes, shaped like the output."""

    shape: tuple[int, ...]  # of one example's output
    probabilities: bool = False  # the model ends in a softmax or sigmoid
    classes: tuple[Any, ...] | None = None  # the user's labels, unless they are class numbers
    sharpness: float = 1.0  # the factor on the logits
    doubt: float = 0.0  # the share of labels that are taken to be random
    known_labels: Mapping[str, int] | None = field(default=None, compare=False)  # the model's
    totals: Tensor | None = field(default=None, compare=False)  # of each class in the data
    is_plain: bool = field(default=False, compare=False)  # no label there is soft or ignored

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def _is_soft(self, given: Column) -> bool: ...

    @abstractmethod
    def _undo_squashing(self, output: Tensor) -> Tensor: ...

    @abstractmethod
    def _with_doubt(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def _logs(self, output: Tensor) -> Tensor:
        """From ``(draws, rows, ...)`` to log-probabilities ``(draws, classes, rows, ...)``.
        With the classes in front, reductions over them run along whole rows, which vectorises."""

    @abstractmethod
    def _shares(self, targets: Tensor) -> Tensor:
        """Soft targets as ``(classes, rows, ...)``."""

    @abstractmethod
    def _like_output(self, values: Tensor) -> Tensor:
        """From ``(classes, rows, ...)`` back to the model's layout."""

    @property
    def labels(self) -> list[Any]:
        return list(self.classes or range(self.count))

    @property
    def calibration(self) -> tuple[float, tuple[float, ...]]:
        return self.sharpness, ()

    def sharpened(self, factor: float) -> Self:
        return replace(self, sharpness=factor)

    def logits(self, output: Tensor) -> Tensor:
        # Log-probabilities need nothing: they are their own logits.
        logits = self._undo_squashing(output) if self.probabilities else output
        logits = logits if self.sharpness == 1 else logits * self.sharpness
        return self._with_doubt(logits) if self.doubt else logits

    def _doubted(self, logs: Tensor) -> Tensor:
        floor = logs.new_full((), math.log(self.doubt / self.count))
        return torch.logaddexp(logs + math.log1p(-self.doubt), floor)

    def informed(self, targets: Targets) -> Self:
        seen: Counter[Any] = Counter()
        totals = torch.zeros(self.count, dtype=torch.float64)
        for given, weight in targets:
            if self._is_soft(given):
                shares = self._shares(self.targets(given, torch.float64).cpu()).transpose(0, 1)
                totals += weighed(shares, weight).transpose(0, 1).flatten(1).sum(1)
            else:
                seen.update(tally(given, weight))
        classes = name_classes(list(seen), self.count, self.known_labels) if seen else None
        is_plain = not totals.any() and IGNORED not in seen
        totals += torch.tensor([seen[label] for label in classes or range(self.count)])
        return replace(self, classes=classes, totals=totals, is_plain=is_plain)

    def label_weights(self, targets: Tensor, class_weight: Tensor) -> Tensor:
        if not targets.is_floating_point():
            return class_weight[targets.clamp_min(0)]
        return self._shares(targets).movedim(0, -1) @ class_weight.to(targets)

    def reweighted(self, targets: Tensor, class_weight: Tensor) -> Tensor:
        """Soft labels, with each class's share grown by its weight."""
        if not targets.is_floating_point():
            return targets
        shares = self._shares(targets).movedim(0, -1) * class_weight.to(targets)
        return self._like_output(functional.normalize(shares, 1, -1).movedim(-1, 0))

    def _pick(self, logs: Tensor, targets: Tensor) -> Tensor:
        """What ``(draws, classes, rows, ...)`` gives the targets; 0 for those to ignore."""
        if targets.is_floating_point():
            shares = self._shares(targets)
            return (logs * shaped(shares, logs.shape[2:])).sum(1)
        labels = shaped(targets, logs.shape[3:])
        picked = logs.gather(1, labels.clamp_min(0).expand(len(logs), 1, *labels.shape))[:, 0]
        return picked.masked_fill_(labels < 0, 0)

    def log_densities(self, group: Group, targets: Tensor) -> Tensor:
        return self._pick(self._logs(group.output), targets)

    def sums(self, groups: Iterable[Group], targets: Tensor) -> Sums:
        is_soft = targets.is_floating_point()
        pooled, total, draws = LogMeanExp(), torch.zeros(()), 0
        for group in groups:
            logs = self._logs(group.output)
            pooled.add(logs if is_soft else self._pick(logs, targets))
            total, draws = total + logs.exp_().sum(0), draws + len(logs)
        logs = self._pick(pooled.mean[None], targets) if is_soft else pooled.mean
        truth = self._shares(targets).flatten(1) if is_soft else targets.flatten()
        found = class_metrics.sums((total / draws).flatten(1), truth)
        return {**found, "nll": -logs.sum().cpu()}

    def evaluation(self, sums: Sums) -> Evaluation:
        return class_metrics.evaluation(sums)

    def constant_nll(self, blocks: Blocks) -> float:
        totals = torch.zeros(self.count, dtype=torch.float64)
        for _, y in blocks:
            if y.is_floating_point():
                totals += self._shares(y).flatten(1).sum(1).cpu()
            else:
                totals += y[y >= 0].bincount(minlength=self.count).cpu()
        entropy = float(torch.special.entr(totals / totals.sum()).sum())
        return (1 - _CLEAR_GAIN) * entropy if entropy else math.inf  # one class shows nothing

    def predict(self, groups: Iterable[Group]) -> list[Predicted]:
        moments, draw_entropy = Moments(), torch.zeros(())
        for group in groups:
            logs = self._logs(group.output)
            probabilities = logs.exp()
            moments.add(probabilities)
            draw_entropy = draw_entropy - logs.mul_(probabilities).sum((0, 1))
        mean = moments.mean.clamp(0, 1)
        entropy = torch.special.entr(mean).sum(0)
        std = self._like_output(moments.variance.sqrt())
        information = (entropy - draw_entropy / moments.count).clamp_min(0)
        return [Predicted(self._like_output(mean), std, std, entropy, information)]


@dataclass(frozen=True)
class Categorical(Classifier):
    class_dim: int = 1
    shifted: bool = False  # each position predicts the next one's label, as in a language model
    name = "categorical"

    @property
    def count(self) -> int:
        return self.shape[self.class_dim - 1]

    def _is_soft(self, given: Column) -> bool:
        like_output = given.ndim == len(self.shape) + 1
        return (
            like_output and isinstance(given, Tensor) and given.shape[self.class_dim] == self.count
        )

    def targets(self, given: Column, dtype: torch.dtype) -> Tensor:
        if isinstance(given, Tensor) and self._is_soft(given):
            shares = given.to(dtype)
            if (shares < 0).any() or ((shares.sum(self.class_dim) - 1).abs() > 0.01).any():
                raise ValueError(
                    "targets shaped like the output must be one-hot, or probabilities that sum to 1"
                )
            is_hard = (shares == shares.round()).all()
            return shares.argmax(self.class_dim) if is_hard else shares
        labels = class_numbers(given, self.count, self.classes)
        if labels.ndim != len(self.shape):
            labels = shaped(labels, self.shape[: self.class_dim - 1] + self.shape[self.class_dim :])
        return functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if self.shifted else labels

    def _undo_squashing(self, output: Tensor) -> Tensor:
        return output.clamp_min(torch.finfo(output.dtype).tiny).log()

    def _with_doubt(self, logits: Tensor) -> Tensor:
        return self._doubted(logits.log_softmax(self.class_dim - 1 - len(self.shape)))

    def terms(self, output: Tensor, batch: Batch) -> Tensor:
        logits, targets = self.logits(with_rows(output, self.shape)), batch.target
        if self.class_dim != 1:  # as rows, which spares a copy of the logits
            is_soft = targets.is_floating_point()
            shape = logits.shape[1:] if is_soft else logits.shape[1:-1]
            logits, targets = logits.flatten(0, -2), shaped(targets, shape).flatten(0, -1 - is_soft)
        if batch.weight is None:
            return functional.cross_entropy(logits, targets, reduction="sum")[None]
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return weighed(losses.reshape(len(batch.target), -1), batch.weight).sum()[None]

    def _logs(self, output: Tensor) -> Tensor:
        logits = self.logits(output).movedim(self.class_dim + 1, 1).contiguous()
        return logits.log_softmax(1).clamp_min_(torch.finfo(logits.dtype).min)

    def _shares(self, targets: Tensor) -> Tensor:
        if not targets.is_floating_point():
            return functional.one_hot(targets, self.count).movedim(-1, 0).double()
        return targets.movedim(self.class_dim, 0)

    def _like_output(self, values: Tensor) -> Tensor:
        return values.movedim(0, self.class_dim)

    def expected(self, group: Group) -> Group:
        return Group([self.logits(group.output).softmax(self.class_dim + 1)])

    def monitored(self, group: Group, targets: Tensor) -> Tensor:
        return self.log_densities(group, targets)


@dataclass(frozen=True)
class Bernoulli(Classifier):
    name = "bernoulli"

    @property
    def count(self) -> int:
        return 2

    def _is_soft(self, given: Column) -> bool:
        if not isinstance(given, Tensor) or not given.is_floating_point():
            return False
        return bool(((given >= 0) & (given <= 1)).all() and (given != given.round()).any())

    def targets(self, given: Column, dtype: torch.dtype) -> Tensor:
        is_soft = isinstance(given, Tensor) and self._is_soft(given)
        y = (
            torch.as_tensor(given, dtype=dtype)
            if is_soft
            else class_numbers(given, 2, self.classes)
        )
        if y.ndim == len(self.shape) + 1:
            return y
        return shaped(y, self.shape, ': for one class out of several use "categorical"')

    def _undo_squashing(self, output: Tensor) -> Tensor:
        limits = torch.finfo(output.dtype)
        return output.clamp_min(limits.tiny).log() - (1 - output).clamp_min(limits.eps).log()

    def _with_doubt(self, logits: Tensor) -> Tensor:
        yes, no = (self._doubted(functional.logsigmoid(side)) for side in (logits, -logits))
        return yes - no

    def terms(self, output: Tensor, batch: Batch) -> Tensor:
        logits = self.logits(with_rows(output, self.shape))
        targets = shaped(batch.target, logits.shape[1:]).to(logits.dtype)
        loss = functional.binary_cross_entropy_with_logits
        if batch.weight is None and self.is_plain:
            return loss(logits, targets, reduction="sum")[None]
        losses = loss(logits, targets.clamp_min(0), reduction="none") * (targets >= 0)
        return weighed(losses, batch.weight).sum()[None]

    def _logs(self, output: Tensor) -> Tensor:
        logits = self.logits(output)
        return functional.logsigmoid(torch.stack([-logits, logits], 1))

    def _shares(self, targets: Tensor) -> Tensor:
        return torch.stack([1 - targets, targets])

    def _like_output(self, values: Tensor) -> Tensor:
        return values[1]

    def evaluation(self, sums: Sums) -> Evaluation:
        return class_metrics.evaluation({**sums, "brier": sums["brier"] / 2})  # of class 1 alone

    def expected(self, group: Group) -> Group:
        return Group([self.logits(group.output).sigmoid()])


def classification_metrics(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """What ``Posterior.evaluate`` reports, for any classifier's ``(rows, classes)``."""
    likelihood = Categorical(tuple(probabilities.shape[1:]), probabilities=True)
    y = likelihood.targets(labels, probabilities.dtype)
    return likelihood.evaluation(
        likelihood.sums([Group([probabilities.detach()[None]])], y)
    ).metrics
