"""Scores of class probabilities, as sums that add up over rows."""

from __future__ import annotations

import torch
from torch import Tensor

from softleap.model.likelihoods.base import Evaluation, Sums

_CONFIDENCE_BINS = 15


def sums(probabilities: Tensor, truth: Tensor) -> Sums:
    """``probabilities`` are ``(classes, labels)``. ``truth`` has class numbers, negative for those
    to ignore, or else the classes' shares. A soft label counts as that share of each class."""
    truth, classes = truth.cpu(), len(probabilities)
    probabilities = probabilities.cpu()
    if not truth.is_floating_point() and (truth < 0).any():
        probabilities, truth = probabilities[:, truth >= 0], truth[truth >= 0]
    probabilities = probabilities.double()
    confidence, guesses = probabilities.max(0)
    if truth.is_floating_point():
        truth = truth.double()
        right, overlap = truth.gather(0, guesses[None])[0], (probabilities * truth).sum()
        actual = truth.sum(1)
    else:
        right, overlap = (guesses == truth).double(), probabilities.gather(0, truth[None]).sum()
        actual = truth.bincount(minlength=classes)
    bins = (confidence.nan_to_num() * _CONFIDENCE_BINS).long().clamp_max(_CONFIDENCE_BINS - 1)
    return {
        "brier": probabilities.square().sum() - 2 * overlap + len(guesses),
        "bins": torch.stack(
            [bins.bincount(w, _CONFIDENCE_BINS) for w in (confidence, right, None)], 1
        ),
        "actual": actual,
        "guessed": guesses.bincount(minlength=classes),
        "hits": guesses.bincount(right, classes),
    }


def evaluation(sums: Sums) -> Evaluation:
    actual, hits, bins = sums["actual"], sums["hits"], sums["bins"]
    count = actual.sum()
    sensitivity = hits / actual
    specificity = 1 - (sums["guessed"] - hits) / (count - actual)
    positives = [1] if len(actual) == 2 else actual.nonzero()[:, 0].tolist()
    metrics = {
        "accuracy": hits.sum() / count,
        "nll": sums["nll"] / count,
        "ece": (bins[:, 0] - bins[:, 1]).abs().sum() / count,
        "brier": sums["brier"] / count,
        "sensitivity": sensitivity[positives].mean(),
        "specificity": specificity[positives].mean(),
    }
    bins = bins[bins[:, 2] > 0]
    reliability = torch.cat([bins[:, :2] / bins[:, 2:], bins[:, 2:]], 1)
    return Evaluation({name: float(value) for name, value in metrics.items()}, reliability)
