"""The one loop, for either sampler: progress, held-out scores, callbacks, signals, checkpoints."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from softleap._support.seeding import seeded
from softleap.fitting import signals
from softleap.fitting.checkpoint import Checkpoint
from softleap.fitting.finish import History, finish
from softleap.fitting.minibatch.sampler import MinibatchSampler
from softleap.fitting.problem import Problem
from softleap.fitting.progress import Progress
from softleap.fitting.run import Options, Sampler
from softleap.fitting.scoring import Predictor
from softleap.posterior.posterior import Posterior
from softleap.posterior.record import describe_draws
from softleap.posterior.storage import Contents
from softleap.posterior.store import DrawStore

_SHOWN = ("nll", "accuracy", "rmse")


def _attach(error: BaseException, result: Contents) -> None:
    error.posterior = Posterior(result)  # type: ignore[attr-defined]
    error.add_note("The fit's result so far is this exception's .posterior")


class Driver:
    def __init__(
        self, problem: Problem, sampler: Sampler, options: Options, checkpoint: Checkpoint | None
    ) -> None:
        self._problem, self._sampler, self._options = problem, sampler, options
        self._checkpoint = checkpoint
        self._predictor = None if problem.held_out is None else Predictor(problem)
        self._curve: dict[str, list[float]] = checkpoint.curve if checkpoint else {}
        self._scores: dict[str, float] = {}
        self._best: tuple[float, int, DrawStore] | None = None  # its NLL, step and network
        self._waited = 0
        self._interrupted = False

    def run(self) -> Contents:
        from tqdm.auto import tqdm

        sampler, checkpoint, shown = self._sampler, self._checkpoint, self._options.progress
        with signals.deferred(catch_termination=checkpoint is not None) as received:
            with tqdm(
                total=sampler.steps, initial=sampler.step, unit="step", disable=not shown
            ) as bar:
                try:
                    while sampler.step < sampler.steps and not received and self._advance(bar):
                        if checkpoint and checkpoint.is_due and sampler.step < sampler.steps:
                            checkpoint.save(sampler, self._curve, self.result)
                except KeyboardInterrupt:
                    if not sampler.step:
                        raise
                    self._interrupted = True
                except Exception as error:  # the state may be mid-step, so it is not saved
                    if sampler.step and not hasattr(error, "posterior"):
                        with suppress(Exception):
                            _attach(error, self.result())
                    raise
            self._interrupted |= bool(received) and sampler.step < sampler.steps
            return self._conclude()

    def _conclude(self) -> Contents:
        results: list[Contents] = []

        def result() -> Contents:
            results[:] = results or [self.result()]
            return results[0]

        if self._checkpoint:
            is_over = self._waited == self._options.patience
            self._checkpoint.save(self._sampler, self._curve, result, is_over=is_over, is_last=True)
        return result()

    def _advance(self, bar: Any) -> bool:
        """Returns whether to go on."""
        sampler, before = self._sampler, self._sampler.step
        if self._checkpoint:
            self._checkpoint.advance(sampler)
        else:
            sampler.advance()
        goes_on = not sampler.at_milestone or self._look()
        if not bar.disable:
            held_out = (f"held-out {k}={self._scores[k]:.3f}" for k in _SHOWN if k in self._scores)
            bar.set_description(sampler.phase, refresh=False)
            bar.set_postfix_str(", ".join([f"nll={sampler.train_nll:.3f}", *held_out]), False)
            bar.total = sampler.steps
            bar.update(sampler.step - before)
        return goes_on

    def _score(self) -> DrawStore:
        assert self._predictor is not None
        latest = self._sampler.latest()
        with seeded(self._options.seed, self._problem.model.device):
            self._scores = self._predictor.scores(latest)
        return latest

    def _extend_curve(self) -> None:
        for name, value in {"step": self._sampler.step, **self._scores}.items():
            self._curve.setdefault(name, []).append(value)

    def _take_the_tuners_score(self) -> None:
        """It costs nothing more. Only a callback is worth all the metrics."""
        sampler, self._scores = self._sampler, {}
        assert isinstance(sampler, MinibatchSampler)
        if sampler.has_all_rows:
            return
        if math.isfinite(sampler.held_out_nll):
            self._scores = {"nll": sampler.held_out_nll}
            self._extend_curve()
        if self._options.callback is not None:
            self._score()

    def _look(self) -> bool:
        """Scores the run, and calls back. Returns whether to go on."""
        sampler, options = self._sampler, self._options
        if self._problem.chose_held_out and not options.patience:
            self._take_the_tuners_score()
        elif self._predictor is not None:
            latest = self._score()
            self._extend_curve()
            if options.patience and sampler.may_stop:
                self._waited += 1
                if self._scores["nll"] < (self._best[0] if self._best else math.inf):
                    self._best, self._waited = (self._scores["nll"], sampler.step, latest), 0
        if options.callback is None:
            return self._waited != options.patience
        place = sampler.step, sampler.steps, sampler.phase, sampler.train_nll
        progress = Progress(*place, dict(self._scores), lambda: Posterior(self.result()))
        try:
            options.callback(progress)
        except (Exception, SystemExit) as error:
            _attach(error, self._conclude())
            raise
        return not progress.is_stopped and self._waited != options.patience

    def result(self) -> Contents:
        """The draws so far. If there are none, the network as it is; and if patience has run
        out, the best network that was scored, unless the draws beat it."""
        sampler, report = self._sampler, self._sampler.report()
        history = History(self._options.seed, None, self._interrupted, self._curve)
        place = f"at step {sampler.step:,} of {sampler.steps:,}"

        def finished(network: DrawStore | None, ending: str | None) -> Contents:
            used = report
            if network is not None:
                costs = self._problem.model.costs
                sparsity = report.sparsity and network.zero_share_of_sparse_slots(costs)
                traces = {name: t[: len(network.counts)] for name, t in report.traces.items()}
                used = replace(report, draws=network, sparsity=sparsity, traces=traces)
                used = replace(used, fair_draws=None, earlier=None)
            with seeded(history.seed, self._problem.model.device):
                return finish(self._problem, used, replace(history, ending=ending))

        best = self._best if self._waited == self._options.patience else None
        if any(report.draws.counts):
            store = report.draws.rectangle()[0]
            kept = f"{place}, it kept {describe_draws(len(store.counts), store.capacity)}"
            contents = finished(None, kept if sampler.step < sampler.steps else None)
            if best is None or contents.record.validation.get("nll", math.inf) <= best[0]:
                return contents
        if best is not None:
            return finished(best[2], f"{place}, it kept what scored best, at step {best[1]:,}")
        return finished(
            sampler.latest(), f"{place} it had no draws, so this is the network as it then stood"
        )
