"""What ``fit`` returns."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from softleap._support import files
from softleap.data.opening import open_source
from softleap.data.sources import Source
from softleap.model import models
from softleap.model.likelihoods.base import Evaluation
from softleap.posterior import diagnostics, estimates, exchange, metrics, plots, prediction, storage
from softleap.posterior.ensemble import Ensemble
from softleap.posterior.features import FeatureTable, feature_table
from softleap.posterior.pooled import Pooled
from softleap.posterior.record import describe_draws
from softleap.posterior.store import NOISE, DrawStore
from softleap.posterior.summary import Summary

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Draws(Mapping[str, Tensor]):
    """Parameter name to ``(chains, draws, *shape)`` on the CPU. Each look-up makes a new tensor."""

    def __init__(self, contents: storage.Contents) -> None:
        self._store = contents.ensemble.store
        model = contents.ensemble.model
        self._parameters = dict(model.named_parameters())
        self._first_names = models.first_names(model)
        self._names = list({**self._parameters, **dict.fromkeys(contents.ensemble.names)})

    def __getitem__(self, name: str) -> Tensor:
        name = self._first_names.get(name, name)
        if name not in self._names:
            raise KeyError(f"{name!r} is not among {self._names}")
        if name in self._store.slots:
            return self._store.whole(name)
        frozen = self._parameters[name].detach().to("cpu", copy=True)
        return frozen.expand(len(self._store.counts), self._store.capacity, *frozen.shape)

    def __contains__(self, name: object) -> bool:
        return self._first_names.get(str(name), name) in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Draws({self._names})"


class Posterior:
    """Draws of a model's weights. Get one from ``fit`` or ``load``.

    Predictions pool all chains. Weights are summarised within one chain, by default the one that
    fits the training data best, because the chains of a network sit in different symmetric modes.
    """

    def __init__(self, contents: storage.Contents) -> None:
        self._contents = contents
        self._ensemble, self._record = contents.ensemble, contents.record
        self._store = contents.ensemble.store
        self.draws = Draws(contents)

    @property
    def best_chain(self) -> int:
        return self._record.best_chain

    @property
    def noise(self) -> Tensor | None:
        """The Gaussian sigma: ``(chains, draws)``, then the target columns if several."""
        return self._store.whole(NOISE).squeeze(2) if NOISE in self._store.slots else None

    @property
    def classes(self) -> list[Any] | None:
        """A classifier's label for each class, in the order of its probabilities."""
        return self._contents.likelihood.labels

    def _widened(self) -> Posterior:
        """The same draws, to predict in float64."""
        store = DrawStore.from_state(self._store.slots, self._store.state_dict(), torch.float64)
        model = copy.deepcopy(self._ensemble.model).double()
        ensemble = Ensemble(model, store, self._ensemble.interface)
        return Posterior(replace(self._contents, ensemble=ensemble))

    def _open(self, data: Any) -> Source:
        return open_source(data, keep=False, schema=self._ensemble.interface.schema)

    def predict(self, x: Any) -> prediction.Prediction:
        """The predictive distribution at inputs in any form that ``fit`` takes."""
        return prediction.predict(self._ensemble, self._contents.likelihood, self._open(x))

    def outputs(self, x: Any) -> Any:
        """The model's own output at every draw, as ``(chains, draws, examples, ...)``."""
        return self._ensemble.outputs(self._open(x))

    def evaluate(self, data: Any) -> dict[str, float]:
        """Accuracy, nll, ece, brier, sensitivity and specificity; or rmse, nll and coverage."""
        return self._evaluate(data).metrics

    def _evaluate(self, data: Any) -> Evaluation:
        source = self._open(data)
        return metrics.evaluate(self._ensemble, self._contents.likelihood, source)

    def _chain(self, chain: int | None) -> int:
        chains = len(self._store.counts)
        if chain is not None and not -chains <= operator.index(chain) < chains:
            raise IndexError(f"there is no chain {chain}: the posterior has {chains}")
        return self.best_chain if chain is None else chain % chains

    def mean(self, chain: int | None = None) -> dict[str, Tensor]:
        """The MMSE estimate, as a whole state dict with BatchNorm statistics of its own."""
        chain = self._chain(chain)
        statistics = self._contents.mean_statistics
        values = {
            name: statistics.get(name, chain)[0]
            if name in statistics.slots
            else estimates.moments(self._store, name, chain).mean
            for name in self._ensemble.names
        }
        return self._ensemble.module(values).state_dict()

    def _by_parameter(self, sampled: Mapping[str, Tensor], frozen: Any) -> dict[str, Tensor]:
        return {
            name: sampled[name].to(p.device) if name in sampled else frozen(p.detach()).to(p.dtype)
            for name, p in self._ensemble.model.named_parameters()
        }

    def std(self, chain: int | None = None) -> dict[str, Tensor]:
        """The standard deviation of each weight."""
        chain = self._chain(chain)
        spreads = {
            name: estimates.moments(self._store, name, chain).variance.sqrt()
            for name in self._record.priors
        }
        return self._by_parameter(spreads, torch.zeros_like)

    def inclusion(self, chain: int | None = None) -> dict[str, Tensor]:
        """The share of draws in which each weight is not zero."""
        chain = self._chain(chain)
        shares = {n: estimates.inclusion(self._store, n, chain) for n in self._record.priors}
        return self._by_parameter(shares, Tensor.bool)

    def sparse_model(self, chain: int | None = None) -> nn.Module:
        """A copy of the model with exact zeros, in evaluation mode. It runs without softleap."""
        pruned = self._contents.pruned
        if pruned is None:
            raise ValueError(
                "this posterior's priors give no exact zeros: pass sparsity=0.9 or "
                "prior=SpikeSlab() to fit. For a dense model, load_state_dict(posterior.mean())"
            )
        chain = self._chain(chain)
        return self._ensemble.module({n: pruned.get(n, chain)[0] for n in self._ensemble.names})

    def as_module(self, draws: int | None = None) -> nn.Module:
        """A module that computes ``predict(x).mean``, and that ``torch.export`` takes.

        It holds dense copies of all the draws, or of that many spread evenly over them.
        """
        if draws is not None and operator.index(draws) < 1:
            raise ValueError(f"draws must be at least 1, not {draws}")
        return Pooled(self._ensemble, self._contents.likelihood, draws)

    @cached_property
    def _convergence(self) -> diagnostics.Convergence:
        return diagnostics.convergence(self._contents.monitors.predictions)

    def summary(self) -> Summary:
        """How the draws were made, and whether they can be trusted."""
        record, store = self._record, self._store
        noise = store.whole(NOISE).mean((0, 1)).tolist() if NOISE in store.slots else None
        return Summary(
            method=record.method,
            likelihood=self._contents.likelihood.name,
            temperature=record.temperature,
            sparsity=record.sparsity,
            budget="multiply-adds" if record.counts_work else "weights",
            examples=record.examples,
            chains=len(store.counts),
            draws=store.capacity,
            best_chain=record.best_chain,
            acceptance=record.acceptance,
            divergences=record.divergences,
            convergence=self._convergence,
            noise=noise,
            sizes={name: store.slots[name].size for name in record.priors},
            zeros={name: store.zero_share(name) for name in record.priors},
            priors=record.priors,
            settings={**record.settings, "seed": record.seed},
            features=None if record.sparsity else feature_table(self._contents, 0.9),
            ending=record.ending,
            held_out=record.held_out,
            leave_one_out=record.leave_one_out,
            is_tuned=record.is_tuned,
            validation=dict(record.validation),
            curve={name: line.tolist() for name, line in self._contents.monitors.curve.items()},
            warnings=diagnostics.trouble(record, self._contents.monitors.predictions),
        )

    def plot(self, data: Any = None, *, path: str | os.PathLike[str] | None = None) -> Figure:
        """Traces, any held-out curve, zeros per layer, and reliability on ``data`` or else on
        training examples.

        With ``path`` the figure is saved there; without, it is a pyplot figure, ready to show.
        """
        monitors = self._contents.monitors
        if data is not None:
            monitors = replace(monitors, reliability=self._evaluate(data).reliability)
        figure = plots.new_figure(shown=path is None)
        data_name = "training examples" if data is None else "the given data"
        plots.draw_posterior(figure, self.summary(), monitors, data_name)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def _feature_table(self, level: float) -> FeatureTable:
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        if (table := feature_table(self._contents, level)) is None:
            raise ValueError(
                'this posterior cannot say which features matter: fit with select="inputs", on '
                "one input of shape (N, features)"
            )
        return table

    def features(self, level: float = 0.9) -> pandas.DataFrame:
        """By feature: ``inclusion``, the share of all draws that use it. For a single linear
        layer also its coefficient's ``mean``, ``sd``, and central interval ``low`` to ``high``."""
        return self._feature_table(level).to_frame()

    def plot_features(
        self, level: float = 0.9, *, path: str | os.PathLike[str] | None = None
    ) -> Figure:
        """A picture of ``features()``, for the foremost 25. ``path`` is as in ``plot``."""
        table, figure = self._feature_table(level), plots.new_figure(shown=path is None)
        plots.draw_features(figure, table)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def to_arviz(self, data: Any = None) -> Any:
        """An ``xarray.DataTree`` with the draws, ``sample_stats`` and the monitored predictions.
        With ``data`` it also has their ``log_likelihood`` and ``observed_data``, for ``loo``."""
        return exchange.to_arviz(self._contents, None if data is None else self._open(data))

    def save(self, path: str | os.PathLike[str], *, frozen: bool = False) -> None:
        """Write one safetensors file, atomically. It has only the checksums of the frozen
        parameters, unless ``frozen`` asks for their values."""
        files.write(path, storage.KIND, storage.VERSION, *storage.pack(self._contents, frozen))

    def __repr__(self) -> str:
        return (
            f"Posterior({self._record.method}, {self._contents.likelihood.name}, "
            f"{describe_draws(len(self._store.counts), self._store.capacity)})"
        )
