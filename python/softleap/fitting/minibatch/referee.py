"""Scores a chain's present weights on rows that it does not train on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from softleap._support.seeding import seeded
from softleap.data.batch import Batch
from softleap.fitting.factor import NEAR, best_factor
from softleap.fitting.minibatch.settings import SETTINGS
from softleap.fitting.problem import Problem
from softleap.mcmc.hyperparameters import Array
from softleap.model.intake import Data
from softleap.model.likelihoods.base import weighed
from softleap.model.likelihoods.classes import Classifier
from softleap.model.likelihoods.custom import Custom
from softleap.model.outputs import Group, flatten


class Verdict(NamedTuple):
    terms: Array  # the likelihood's, for one row
    loss: float  # for one row, in nats, once the factor or the noise has been fitted
    overfit: float  # the log of the factor by which the network is too sure of itself


class Referee:
    """With no held-out rows it uses training rows, which can judge only a step size."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, held = problem, problem.held_out
        is_augmented = held is not None and held.source.random
        with seeded(seed, problem.model.device, reads_data=is_augmented):
            self._data = problem.sample if held is None else held.over(held.source.small_sample())
        likelihood = problem.likelihood
        self._tempered = []
        if isinstance(likelihood, Classifier):
            self._tempered = [likelihood.sharpened(factor) for factor in NEAR]

    @property
    def reads_confidence(self) -> bool:
        return bool(self._tempered)

    def _outputs(self, data: Data, rows: int, seed: int) -> Iterator[tuple[Any, Batch]]:
        model = self._problem.model
        for batch in data.batches(min(rows, model.chunk_rows), seed):
            yield model(batch.inputs), batch
            if 2 * (rows := rows - len(batch.target)) < len(batch.target):
                return

    @torch.no_grad()
    def judge(self, rows: int, seed: int, training_terms: Array) -> Verdict:
        """On about this many rows, which the seed picks."""
        with self._problem.model.predicting():
            if self.reads_confidence:
                return self._by_confidence(rows, seed)
            if isinstance(self._problem.likelihood, Custom):
                with suppress(Exception):  # it may work only as training calls it
                    return self._by_gap(rows, seed)
                return self._by_loss(rows, seed)
            return self._by_residuals(rows, seed, training_terms)

    def _by_confidence(self, rows: int, seed: int) -> Verdict:
        """Logits that should be smaller have learned noise. In a linear model, a factor of 1 is
        where the evidence puts the prior."""
        nlls, count = np.zeros(len(NEAR)), 0
        for output, batch in self._outputs(self._data, rows, seed):
            nlls += torch.cat([each.terms(output, batch) for each in self._tempered]).tolist()
            count += len(batch.target)
        factor = best_factor(NEAR, nlls.tolist())
        gain = max(nlls[1] - factor.nll, 0)  # in nats: under one, it may well be chance
        overfit = math.log(SETTINGS.confidence) - math.log(factor.value) * gain / (gain + 1)
        return Verdict(nlls[1:2] / count, factor.nll / count, overfit)

    def _by_residuals(self, rows: int, seed: int, training_terms: Array) -> Verdict:
        problem, squares, count = self._problem, np.zeros_like(training_terms), 0
        for output, batch in self._outputs(self._data, rows, seed):
            squares += problem.likelihood.terms(output, batch).tolist()
            count += len(batch.target)
        floor = problem.noise.prior[1] / problem.data.size + np.finfo(np.float32).tiny
        held, trained = (
            np.log(terms + floor).mean() / 2 for terms in (squares / count, training_terms)
        )
        return Verdict(squares / count, held, held - trained + math.log(SETTINGS.residual_ratio))

    def _row_losses(self, data: Data, rows: int, seed: int) -> Tensor:
        likelihood, parts = self._problem.likelihood, []
        assert isinstance(likelihood, Custom)
        for output, batch in self._outputs(data, rows, seed):
            leaves, rebuild = flatten(output)
            group = Group([leaf[None] for leaf in leaves], None, likelihood.by_row, rebuild)
            parts.append(-weighed(likelihood.log_densities(group, batch.target)[0], batch.weight))
        return torch.cat(parts).double().cpu()

    def _by_gap(self, rows: int, seed: int) -> Verdict:
        """A callable's loss has units of its own, so its gap is measured by its spread."""
        sides = self._data, self._problem.sample
        held, trained = (self._row_losses(data, max(rows // 2, 2), seed) for data in sides)
        loss, spread = float(held.mean()), float(held.std(correction=0))
        gap = (loss - float(trained.mean())) / spread if spread > 0 else 0.0
        return Verdict(np.array([loss]), loss, 2 * (gap - SETTINGS.loss_gap))

    @torch.enable_grad()
    def _by_loss(self, rows: int, seed: int) -> Verdict:
        total, count = 0.0, 0
        for output, batch in self._outputs(self._data, rows, seed):
            total += float(self._problem.likelihood.terms(output, batch).detach())
            count += len(batch.target)
        return Verdict(np.array([total / count]), total / count, math.nan)
