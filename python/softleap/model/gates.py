"""``select="inputs"``: a spike-and-slab gate multiplies each input feature.

Only the samplers see the gates. Each stored draw has them folded into the layers that read the
inputs, so a feature that is shut out is a column of zeros in the user's own model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from softleap._support.torch_private import tree_map_only
from softleap.model.features import Features
from softleap.model.network import Model
from softleap.model.sampled import Sampled
from softleap.priors import Laplace, Normal, SpikeSlab

GATE = "input_gate"
Groups = Sequence[Any] | Mapping[Any, Sequence[Any]] | None

# A gate carries its feature's size, in standard units, so the weights behind it need none.
_GATE_PRIOR, _READER_PRIOR = SpikeSlab(), Normal(1.0)


@dataclass(frozen=True)
class Gates:
    features: list[str]  # of each column
    places: Tensor  # of each column's gate
    readers: list[str]

    def to_user(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The changed tensors. They may have a leading draw dimension."""
        by_column = weights[GATE][..., None, self.places]
        return {name: weights[name] * by_column.to(weights[name]) + 0.0 for name in self.readers}

    def to_internal(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {GATE: torch.ones(int(self.places.max()) + 1)}


def feature_of_each_column(groups: Groups, columns: list[str]) -> list[str]:
    """``groups`` names each column's feature, or lists the columns of those that have several."""
    if groups is None:
        return columns
    if not isinstance(groups, Mapping):
        if isinstance(groups, str) or len(groups) != len(columns):
            raise ValueError(f"groups must name a feature for each of the {len(columns)} columns")
        return [str(name) for name in groups]
    places = {name: place for place, name in enumerate(columns)}
    features = list(columns)
    for feature, members in groups.items():
        for member in members:
            place = places.get(str(member), member)
            if not isinstance(place, int) or not 0 <= place < len(columns):
                raise ValueError(f"groups names {member!r}, which is not among {columns[:20]}")
            features[place] = str(feature)
    return features


def _put_in_front(model: Model, places: Tensor) -> nn.Parameter:
    """By a subclass: a wrapper would rename the parameters, and a hook would hide the layers."""
    module: Any = model.module
    kind = type(module)

    def forward(self: Any, x: Tensor) -> Any:
        return kind.forward(self, x * getattr(self, GATE)[self.gate_places])

    def any_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        gate = getattr(self, GATE)[self.gate_places]
        args, kwargs = tree_map_only(Tensor, gate.mul, (args, kwargs))
        return kind.forward(self, *args, **kwargs)

    is_plain = model.call.schema.args == [0]
    module.__class__ = type("Gated", (kind,), {"forward": forward if is_plain else any_forward})
    gate = nn.Parameter(model.weights[0].new_ones(int(places.max()) + 1))
    module.register_parameter(GATE, gate)
    module.register_buffer("gate_places", places.to(model.device))
    return gate


def add_gates(model: Model, features: Features | None, groups: Groups) -> Gates:
    """``features`` has the layers that read the inputs, which the samplers see standardised."""
    if features is None:
        raise ValueError(
            'select="inputs" needs one input of shape (N, features), read only by nn.Linear layers '
            "whose weights are trainable and have no fixed prior scale"
        )
    names = feature_of_each_column(groups, model.call.schema.column_names(len(features.scale)))
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    places = torch.tensor([numbers[name] for name in names])
    # A faint gate costs the fit little. Under a flat prior on the inclusion rate, a few strong
    # features would therefore carry all the others in with them. A prior that expects only one
    # feature errs the other way. This one expects about the root of their number.
    rarity = len(numbers) ** 0.5
    gate = Sampled(GATE, _put_in_front(model, places), _GATE_PRIOR, 1.0, rarity=rarity)
    model.sampled = [
        replace(s, prior=_READER_PRIOR)
        if s.name in features.readers and s.prior == Laplace()
        else s
        for s in model.sampled
    ] + [gate]
    return Gates(names, places, list(features.readers))
