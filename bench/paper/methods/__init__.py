"""Every training method, by the name that the command line and the tables use."""

import importlib
from collections.abc import Callable
from functools import partial

from bench.paper.job import Trained

# name: (module, function, settings). Imported on use, as only the swarms need MEALPY.
METHODS: dict[str, tuple[str, str, dict[str, object]]] = {
    "adam": ("gradient", "adam", {}),
    "adam-cosine": ("gradient", "adam", {"lr": 3e-3, "cosine": True}),  # on a schedule like fit's
    "adamax": ("gradient", "adamax", {}),
    "sgd": ("gradient", "sgd", {}),
    "adadelta": ("gradient", "adadelta", {}),
    "mh": ("metropolis", "independent", {}),
    "rw-mh": ("metropolis", "random_walk", {}),
    "whale": ("swarm", "whale", {}),
    "dragonfly": ("swarm", "dragonfly", {}),
    "salp-swarm": ("swarm", "salp_swarm", {}),
    "ns-hmc-literal": ("literal", "ns_hmc", {}),
    "ihl-adam": ("ihl", "ihl_adam", {}),
    "adam-implied-decay": ("ihl", "adam_with_implied_decay", {}),
    "fit": ("ours", "fit", {}),
    "fit-sparse": ("ours", "fit", {"sparsity": 0.9}),
}


def trainer(name: str) -> Callable[..., Trained]:
    module, function, settings = METHODS[name]
    return partial(getattr(importlib.import_module(f"{__name__}.{module}"), function), **settings)
