"""A private copy of the user's model, as the samplers run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support import memory
from softleap._support.torch_private import BatchNorm
from softleap.data.batch import Inputs
from softleap.model import batchnorm, models, probes
from softleap.model.calls import Call
from softleap.model.outputs import leaves_of
from softleap.model.padding import Padding
from softleap.model.sampled import Sampled
from softleap.priors import SpikeSlab


class Model:
    """Call it on a batch's inputs. The samplers move ``module``'s own weights, and add hooks."""

    def __init__(
        self, module: nn.Module, call: Call, sampled: list[Sampled], probe: Inputs
    ) -> None:
        """``probe`` is a few rows of inputs."""
        self.module, self.call, self.sampled, self.probe = module, call, sampled, probe
        self.dtype, self.device = sampled[0].value.dtype, call.device
        # Before any hook is added.
        self.plain = models.private_copy(module, models.frozen(module))
        self.padding = Padding(module)
        self.batch_norms = batchnorm.live_layers(module)
        self.batch_statistics = any(
            layer in self.batch_norms.values() or layer.running_mean is None
            for layer in module.modules()
            if isinstance(layer, BatchNorm)
        )
        self._recurrent = [(m, m.dropout) for m in module.modules() if isinstance(m, nn.RNNBase)]
        self.footprint = probes.watch(module, call, probe)
        self.row_bytes = self.footprint.made_bytes / len(probe[0])
        self.row_cost = probes.row_cost(module, call, probe)
        self.chunk_rows = memory.chunk_rows(self.row_bytes, self.device, self.batch_statistics)
        self.set_mode(dropout=False)

    def __call__(self, inputs: Inputs) -> Any:
        return self.call(self.module, inputs)

    def at(self, weights: Sequence[Tensor], inputs: Inputs) -> Any:
        """The output with these in place of the sampled tensors."""
        named = {s.name: weight for s, weight in zip(self.sampled, weights, strict=True)}
        return self.call(models.bound(self.module, named), inputs)

    @property
    def weights(self) -> list[Tensor]:
        return [sampled.value for sampled in self.sampled]

    @property
    def costs(self) -> dict[str, int]:
        return {s.name: s.cost for s in self.sampled}

    @property
    def sparse_sizes(self) -> list[int]:
        """The sizes of the tensors that can hold exact zeros."""
        return [s.value.numel() for s in self.sampled if isinstance(s.prior, SpikeSlab)]

    @property
    def is_one_layer(self) -> bool:
        """One matrix at most, its bias, and a value or two beside them, such as a noise level."""
        return len(self.sampled) <= 4 and sum(s.value.ndim > 1 for s in self.sampled) <= 1

    def _switch(self, dropout: bool) -> None:
        self.module.train(dropout)
        for layer in self.module.modules():
            if getattr(layer, "running_mean", None) is not None:
                layer.training = False
        for recurrent, rate in self._recurrent:  # cuDNN has no backward pass in evaluation mode
            recurrent.training, recurrent.dropout = True, rate * dropout
        batchnorm.use_batch_statistics(self.batch_norms.values(), on=True)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Without dropout, for the body."""
        if not (self._dropout and self.is_random):
            yield
            return
        self._switch(dropout=False)
        try:
            yield
        finally:
            self._switch(dropout=True)

    def set_mode(self, *, dropout: bool) -> None:
        self._dropout = dropout
        self._switch(dropout)
        with torch.no_grad():
            first, again = ([t.clone() for t in leaves_of(self(self.probe))] for _ in range(2))
        self.is_random = not all(map(torch.equal, first, again))

    def plain_copy(self) -> nn.Module:
        """The user's model again, for prediction: without our hooks, and with the buffers as
        they now are. It shares the frozen parameters."""
        module = models.private_copy(self.plain, models.frozen(self.plain))
        own = dict(module.named_buffers())
        buffers = self.module.named_buffers()
        models.assign(module, {n: b for n, b in buffers if n in own and own[n].shape == b.shape})
        return module
