"""Operands and settings for every rule, and their check against the float64 reference."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from softleap.kernels import launch, rules
from softleap.kernels.rules import Force, Rule

POSITIVE = {"exp_avg_sq", "max_exp_avg_sq", "inv_mass", "grad_rms"}
EDGE_SIZES = [0, 1, 3, 4, 7, 8, 9, 15, 16, 17, 63, 511, 512, 513, 2047, 2048, 2049, 9001]


@dataclass
class Case:
    name: str
    rule: Rule
    settings: dict = field(default_factory=dict)
    absent: tuple = ()

    def __repr__(self):
        return self.name

    def at_scale(self, scale):
        """Thresholds follow the weights: one far above a weight would round it away."""
        moved = {key: value * scale for key, value in self.settings.items() if "threshold" in key}
        scores = scale**2 * (scale + 1e-7)
        moved |= {key: value * scores for key, value in self.settings.items() if "cutoff" in key}
        return replace(self, settings=self.settings | moved)

    def operands(self, size, seed, dtype=torch.float32, scale=1.0):
        """Both signs, with zeros mixed in."""
        generator = torch.Generator().manual_seed(seed)
        made = {}
        for name in self.rule.operands:
            values = torch.randn(size, generator=generator, dtype=torch.float64)
            if name in POSITIVE:
                values = values.square() + 0.1
            else:
                values *= torch.rand(size, generator=generator) > 0.1
            unit = {"inv_mass": 1, "exp_avg_sq": scale**2, "max_exp_avg_sq": scale**2}
            made[name] = None if name in self.absent else (values * unit.get(name, scale)).to(dtype)
        return list(made.values())

    def run(self, operands, backend, **options):
        values = np.array([self.settings[name] for name in self.rule.settings], dtype=np.float64)
        sums = operands[0].new_zeros(len(self.rule.sums), dtype=torch.float64)
        options = {"seed": 11, "step": 3, "keys": [5], **options}
        columns = [[operand] for operand in operands]
        launch(self.rule, columns, values, sums=sums, backend=backend, **options)
        return sums


def _cases():
    adam = {
        "lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0, "decoupled": 0,
        "maximize": 0, "order": 0.7, "delta": 1e-8, "adam_moments": 0,
    }  # fmt: skip
    no_peak = ("max_exp_avg_sq",)
    yield Case("adam", rules.IHL_ADAM, {**adam, "order": 1}, no_peak)
    yield Case("ihl", rules.IHL_ADAM, adam, no_peak)
    yield Case("ihl-low", rules.IHL_ADAM, {**adam, "order": 0.05}, no_peak)
    yield Case("ihl-decay", rules.IHL_ADAM, {**adam, "weight_decay": 0.1, "maximize": 1})
    yield Case("ihl-decoupled", rules.IHL_ADAM, {**adam, "weight_decay": 0.1, "decoupled": 1})
    yield Case("ihl-converting", rules.IHL_ADAM, {**adam, "adam_moments": 1})
    yield Case("soft", rules.SOFT_THRESHOLD, {"threshold": 0.5})
    yield Case("lift", rules.LIFT, {"threshold": 0.5})
    yield Case("momentum", rules.DRAW_MOMENTUM)
    yield Case("momentum-unit", rules.DRAW_MOMENTUM, absent=("inv_mass",))
    yield Case("keep", rules.KEEP_OR_RESTORE, {"accept": 1})
    yield Case("restore", rules.KEEP_OR_RESTORE, {"accept": 0})
    leap = {"kick": 0.05, "drift": 0.1, "grad_scale": 1.5, "gamma": 0.3}
    for force in Force:
        prior = {"force": force, "scale": 0.75, "shape": 2.0, "threshold": 0.5}
        absent = () if force == Force.SPIKE_SLAB else ("latent",)
        yield Case(f"leapfrog-{force.name}", rules.LEAPFROG, {**leap, **prior}, absent)
        if force == Force.LAPLACE:
            slope = {**leap, **prior, "gamma": 0}
            yield Case("leapfrog-slope", rules.LEAPFROG, slope, ("inv_mass", "latent"))
            yield Case("energy-at-rest", rules.ENERGY, prior, ("momentum", "inv_mass"))
        if force != Force.SPRING:
            yield Case(f"energy-{force.name}", rules.ENERGY, prior)
            yield from _stochastic_cases(force, prior, absent)


def _stochastic_cases(force, prior, absent):
    settings = {
        "lr": 0.01, "beta1": 0.9, "beta2": 0.99, "temperature": 1, "num_data": 100,
        "warmup": 10, "max_heat": 0.5, "cutoff": -1, "tolerance": 1e-6, "regrowth": 0.3,
        "decay": 2, **prior,
    }  # fmt: skip
    yield Case(f"stochastic-{force.name}", rules.STOCHASTIC_STEP, settings, absent)
    if force == Force.SPIKE_SLAB:
        yield Case("stochastic-coasting", rules.STOCHASTIC_STEP, {**settings, "warmup": 4})
    if force == Force.LAPLACE:
        frozen = {**settings, "warmup": 2, "temperature": 0}
        yield Case("stochastic-frozen", rules.STOCHASTIC_STEP, frozen, absent)
        yield Case("stochastic-lr-0", rules.STOCHASTIC_STEP, {**settings, "lr": 0}, absent)
        pruning = {**settings, "cutoff": 0.01, "last_cutoff": 0.003}
        yield Case("stochastic-pruning", rules.STOCHASTIC_STEP, pruning)
        yield Case("prune", rules.PRUNE, pruning)
        yield Case("count-kept", rules.COUNT_KEPT, pruning)


CASES = list(_cases())


def copies(operands, *args):
    return [None if t is None else t.to(*args, copy=True) for t in operands]


def assert_matches_reference(case, operands, backend="native"):
    """Within a few roundings of the largest value involved. Noise is float32 in either type."""
    exact = copies(operands, "cpu", torch.float64)
    sizes = [0 if t is None else t.abs() for t in exact]
    exact_sums = case.run(exact, "reference")
    sums = case.run(operands, backend)

    noisy = bool({"normal", "uniform"} & set(case.rule.supplied))
    precision = 1e-13 if operands[0].dtype == torch.float64 and not noisy else 1e-5
    for name, got, wanted, before in zip(case.rule.operands, operands, exact, sizes, strict=True):
        if got is None or got.numel() == 0:
            continue
        # Sums cancel, so the error is relative to the operand's size, not to each element's.
        size = max(wanted.abs().max(), before.max())
        storage = torch.finfo(got.dtype)
        rtol = storage.eps if got.element_size() == 2 else 0
        atol = precision * float(size) + storage.tiny * (storage.eps if rtol else 1)
        torch.testing.assert_close(
            got.cpu().double(), wanted, rtol=rtol, atol=atol, msg=lambda m, n=name: f"{n}: {m}"
        )
    torch.testing.assert_close(
        sums.cpu(), exact_sums, rtol=precision, atol=precision * 1e-3 * noisy
    )
