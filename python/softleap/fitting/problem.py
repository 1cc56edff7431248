"""A model, its priors and its data, checked and in the form that both sampling loops take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from softleap._support import memory
from softleap._support.torch_private import BatchNorm
from softleap.data import sources
from softleap.kernels import backend_for
from softleap.mcmc.hyperparameters import draw_noise
from softleap.model import batchnorm, models
from softleap.model.backbone import find_backbone
from softleap.model.intake import Batch, Data, Intake, digest, require_finite, scan
from softleap.model.likelihoods import Gaussian, Loss, choose_likelihood
from softleap.model.models import Inputs
from softleap.model.padding import Padding
from softleap.model.rescaling import choose_rescaling, set_start
from softleap.model.sampled import PriorChoice, Sampled, choose_priors
from softleap.model.units import Units
from softleap.posterior.store import NOISE, DrawStore, Slot, draw_bytes
from softleap.priors import SpikeSlab

__all__ = ["Problem", "Sampled"]

Noise = float | Sequence[float] | Tensor | NDArray[Any]

_SUBSET_ROWS = 2048
_WORK_PER_BYTE = 4
# InvGamma(1, this * variance of the targets): weak enough for noise of 0.1% of their spread.
_NOISE_PRIOR_SHARE = 1e-6


class Problem:
    """The model is a private copy. Weights, priors, targets and noise are in internal units."""

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        likelihood: str | Loss,
        *,
        noise: Noise | None = None,
        prior: PriorChoice = "auto",
        sparsity: float | None = None,
        backend: str = "auto",
    ) -> None:
        self.model = models.private_copy(model)
        first = next((p for p in self.model.parameters() if p.requires_grad), torch.empty(0))
        self.dtype, self.device = first.dtype, first.device
        backend_for(self.device, backend)  # refused now, if at all
        self.backend = backend
        if not any(map(nn.parameter.is_lazy, self.model.parameters())):
            choose_priors(self.model, prior, sparsity)  # refuse these before reading any data
        self._source = sources.open_source(data, keep=True)
        self.size = len(self._source)

        order = torch.randperm(self.size, generator=torch.Generator().manual_seed(0))
        probe = sources.read_once(self._source, order[: models.PROBE_ROWS])
        if len(probe) < 2:
            raise ValueError("the data has no targets: give (X, y), or a Dataset of such pairs")
        form, output = models.find_input_form(self.model, probe[:-1], self.dtype, self.device)
        inputs = form(probe[:-1])
        self.sampled = choose_priors(self.model, prior, sparsity)
        self.user_priors = {s.name: s.prior for s in self.sampled}
        self._padding = Padding(self.model)
        self.notes: list[str] = []
        self.batch_norms = batchnorm.live_layers(self.model)
        self.batch_statistics = any(
            layer in self.batch_norms.values() or layer.running_mean is None
            for layer in self.model.modules()
            if isinstance(layer, BatchNorm)
        )

        footprint = models.watch(self.model, inputs)
        self.backbone = find_backbone(self.model, self.sampled, footprint.last_use)
        self.row_bytes = footprint.made_bytes / len(inputs[0])
        self.row_cost = models.row_cost(self.model, inputs)
        self.chunk_rows = memory.chunk_rows(self.row_bytes, self.device, self.batch_statistics)
        self._refuse_non_finite(probe)

        self.likelihood = choose_likelihood(
            likelihood,
            output,
            probe[-1],
            lambda: models.outputs_at_random_weights(self.model, inputs),
        )
        self._intake = Intake(form, self.likelihood, self.dtype)
        mean, variance = scan(self._source, self._intake, self.chunk_rows)
        input_bytes = sum(x[0].nbytes for x in inputs)
        subset_rows = max(min(_SUBSET_ROWS, 4 * memory.CHUNK_BYTES // max(input_bytes, 1)), 64)
        self.subset_fields = sources.read_once(self._source, order[:subset_rows])

        self.user_inputs = form(self.subset_fields[:-1])

        self.set_mode(dropout=False)
        self.rescaling = choose_rescaling(
            self.model, self.sampled, self.likelihood, self.user_inputs, (mean, variance)
        )
        self._intake = replace(self._intake, rescaling=self.rescaling)
        self.subset = self._intake(self.subset_fields)
        *x, y = (part[: self.chunk_rows] for part in (*self.user_inputs, self.subset[1]))
        set_start(self.model, self.rescaling, self.likelihood, tuple(x), y, self.backbone)

        self.noise: Tensor | None = None
        self.infers_noise = False
        if (units := self.rescaling.units) is not None:
            self.sampled = [units.convert_prior(s) for s in self.sampled]
            self._set_noise(noise, units, mean, variance)
        self._data = Data(self._source, self._intake, self.chunk_rows, self.batch_statistics)
        self._attributes = models.tensor_attributes(self.model)

    def _refuse_non_finite(self, probe: sources.Fields) -> None:
        """Bad values among the probe rows would otherwise be blamed on the likelihood."""
        if not all(field.isfinite().all() for field in probe):
            parts = sources.slices(self.size, self.chunk_rows)
            for part, fields in zip(parts, self._source.read(parts), strict=True):
                for field in fields:
                    require_finite(
                        field, "targets" if field is fields[-1] else "inputs", part.start
                    )

    def _set_noise(self, given: Noise | None, units: Units, mean: Tensor, variance: Tensor) -> None:
        self.infers_noise = given is None
        if given is None and not variance.all():
            raise ValueError(
                "the targets are constant, so their noise cannot be inferred: give noise="
            )
        sigma = variance.sqrt() if given is None else torch.as_tensor(given, dtype=torch.float64)
        if sigma.numel() not in (1, len(variance)) or not (sigma.isfinite() & (sigma > 0)).all():
            raise ValueError(
                f"noise must be a positive number, or one for each of the {len(variance)} target "
                f"columns, not {given!r}"
            )
        self.noise = (sigma.detach().cpu().flatten() / units.scale).to(self.device, self.dtype)
        self.noise_prior = 1.0, (_NOISE_PRIOR_SHARE * variance / units.scale**2).numpy()
        self.noise_count = self.size * self.subset[1][0].numel() // len(variance)
        rounding = mean.abs() * torch.finfo(self.dtype).eps
        if ((rounding > 0.01 * variance.sqrt()) & (variance > 0)).any():
            self.notes.append(
                f"The targets vary too little around their mean for {self.dtype} outputs to "
                "resolve. Subtract the mean, or pass model.double()."
            )

    def set_mode(self, *, dropout: bool) -> None:
        self.model.train(dropout)
        for layer in self.model.modules():
            if getattr(layer, "running_mean", None) is not None:
                layer.training = False
            elif isinstance(layer, nn.RNNBase) and not layer.dropout:
                layer.training = True  # cuDNN has no backward pass in evaluation mode
        batchnorm.use_batch_statistics(self.batch_norms.values(), on=True)

    def release_model(self) -> nn.Module:
        """End the sampling: the model, in plain evaluation mode."""
        batchnorm.use_batch_statistics(self.batch_norms.values(), on=False)
        self._padding.release()
        models.put_back(self._attributes)
        self.model.zero_grad()
        return self.model.eval()

    @property
    def work(self) -> float:
        """Of one forward pass over all the data, in multiply-adds. In narrow layers, moving the
        activations takes longer than the arithmetic."""
        return self.size * (self.row_cost + _WORK_PER_BYTE * self.row_bytes)

    @property
    def random_data(self) -> bool:
        """Whether an example changes from one reading to the next, as under augmentation."""
        return self._source.random

    def freeze_data(self) -> None:
        """Hold one reading of random data, since an exact energy must be deterministic."""
        why = 'the data set is random and method="exact" needs it fixed'
        self._source = sources.hold(sources.read_all(self._source), why)
        self._data = Data(self._source, self._intake, self.chunk_rows, self.batch_statistics)

    @property
    def resident(self) -> list[Batch] | None:
        return self._data.resident

    def chunks(self) -> Iterator[Batch]:
        return self._data.chunks()

    def batches(self, batch_size: int, seed: int) -> Iterator[Batch]:
        return self._data.batches(batch_size, seed)

    def batch_count(self, batch_size: int) -> int:
        return self._data.batch_count(batch_size)

    def forward(self, weights: Sequence[Tensor], inputs: Inputs) -> Any:
        named = {s.name: weight for s, weight in zip(self.sampled, weights, strict=True)}
        return torch.func.functional_call(self.model, named, inputs)

    def squared_errors(self, output: Tensor, targets: Tensor) -> Tensor:
        assert isinstance(self.likelihood, Gaussian)
        return self.likelihood.squared_errors(output, targets)

    def nll(self, output: Any, targets: Tensor, noise: Tensor | None = None) -> Tensor:
        """Summed over the rows. The Gaussian one leaves out the terms without the output."""
        if not isinstance(self.likelihood, Gaussian):
            return self.likelihood.nll(output, targets)
        sigma = self.noise if noise is None else noise
        assert sigma is not None
        residuals: Tensor = (output - targets) / sigma
        return residuals.square().sum() / 2

    def draw_noise(
        self, rss: NDArray[np.float64], rng: np.random.Generator, temperature: float = 1.0
    ) -> NDArray[np.float64]:
        """The Gibbs step for sigma, given each column's residual sum of squares on all the data."""
        if temperature == 0:
            return np.asarray(np.sqrt((2 * self.noise_prior[1] + rss) / self.noise_count))
        return draw_noise(rng, rss, self.noise_count, self.noise_prior, temperature)

    def fingerprint(self, *, with_start: bool = True) -> str:
        """Equal for two problems only if a checkpoint of one may continue the other.

        Take it before sampling. Leave out a random start, which a restarted script cannot repeat.
        """
        description: list[object] = [self.size, self.likelihood.name, self.infers_noise]
        description += [(s.name, tuple(s.value.shape), s.prior) for s in self.sampled]
        description += [type(module).__name__ for module in self.model.modules()]
        tensors = [torch.tensor(list(repr(description).encode()))]
        named = models.tensors_of(self.model).items()
        fresh = {name for name in self.user_priors if not self.backbone.get(name)}
        tensors += [t for name, t in named if with_start or name not in fresh]
        tensors += [] if self.noise is None else [self.noise]
        # Random inputs never repeat, so only their targets can be compared.
        parts = (digest([y] if self.random_data else [*x, y]) for x, y in self.chunks())
        return digest([*tensors, torch.tensor(list("".join(parts).encode()))])

    @property
    def sparse_sizes(self) -> list[int]:
        """The sizes of the tensors that can hold exact zeros."""
        return [s.value.numel() for s in self.sampled if isinstance(s.prior, SpikeSlab)]

    @property
    def slots(self) -> dict[str, Slot]:
        slots = {
            s.name: Slot(tuple(s.value.shape), isinstance(s.prior, SpikeSlab)) for s in self.sampled
        }
        return slots if self.noise is None else {**slots, NOISE: Slot(tuple(self.noise.shape))}

    def new_store(self, chains: int, draws: int, zeros: float = 0.0) -> DrawStore:
        """Room for the draws, or a MemoryError. ``zeros`` is their expected share."""
        return DrawStore(self.slots, chains, draws, self.dtype, zeros=zeros, convert=self._to_user)

    def _to_user(self, weights: list[Tensor], noise: Tensor | None) -> list[Tensor]:
        named = dict(zip(self.user_priors, weights, strict=True))
        values = list(self._padding.restored(self.rescaling.to_user(named)).values())
        if self.rescaling.units is None:
            return values
        sigma = torch.as_tensor(self.noise if noise is None else noise).detach().cpu()
        return [*values, (sigma * self.rescaling.units.scale).expand(len(weights[0]), -1)]

    def affordable_draws(self, chains: int, wanted: int, zeros: float = 0.0) -> int:
        each = chains * draw_bytes(self.slots, self.dtype, zeros)
        return max(1, min(wanted, int(memory.DEFAULT_DRAWS_BYTES / each)))
