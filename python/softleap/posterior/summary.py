"""The report that ``Posterior.summary`` returns."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass
from typing import Any

from softleap.posterior.diagnostics import Convergence
from softleap.posterior.features import FeatureTable
from softleap.posterior.record import describe_draws

_MOST_FEATURES = 15


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, or read its fields."""

    method: str
    likelihood: str
    temperature: float
    sparsity: float | None
    budget: str
    examples: int
    chains: int
    draws: int
    best_chain: int
    acceptance: list[float] | None
    divergences: list[int] | None
    convergence: Convergence
    noise: list[float] | None
    sizes: dict[str, int]
    zeros: dict[str, float]
    priors: dict[str, dict[str, Any]]
    settings: dict[str, float | int | str]
    features: FeatureTable | None
    ending: str | None
    leave_one_out: dict[str, float]
    held_out: int
    is_tuned: bool
    validation: dict[str, float]
    curve: dict[str, list[float]]
    warnings: list[str]

    @property
    def rhat(self) -> float:
        """The largest over the monitored predictions."""
        return self.convergence.rhat

    @property
    def ess(self) -> float:
        """The smallest over the monitored predictions."""
        return self.convergence.ess

    def _facts(self) -> dict[str, str]:
        kind = "exact" if self.method == "exact" else "minibatch (approximate: no Metropolis step)"
        if self.is_tuned:
            how = "tuned and calibrated on held-out examples" if self.held_out else "untuned"
            kind = f"minibatch: an ensemble, {how}. It samples no stated posterior."
        cold = " (cold: narrower than the Bayesian posterior)" if self.temperature < 1 else ""
        best = f"; chain {self.best_chain} fits best" if self.chains > 1 else ""
        facts = {
            "method": kind,
            "temperature": f"{self.temperature:g}{cold}",
            "likelihood": f"{self.likelihood}, {self.examples:,} examples",
            "draws": describe_draws(self.chains, self.draws) + best,
        }
        if self.ending is not None:
            facts["unfinished"] = self.ending
        if self.validation:
            scores = ", ".join(f"{k}={_short(v)}" for k, v in self.validation.items())
            facts["held out"] = f"{self.held_out:,} examples: {scores}"
        if self.curve:
            facts["its curve"] = _describe_curve(self.curve["step"], self.curve["nll"])
        if self.sparsity is not None:
            facts["sparsity"] = f"{self.sparsity:g} of the {self.budget} are zero"
        if self.noise is not None:
            facts["noise"] = ", ".join(f"{sigma:.4g}" for sigma in self.noise)
        if self.acceptance is not None:
            facts["acceptance"] = ", ".join(f"{rate:.2f}" for rate in self.acceptance)
        if self.divergences is not None:
            facts["divergences"] = ", ".join(map(str, self.divergences))
        found = self.convergence
        if math.isnan(found.ess):
            facts["R-hat, ESS"] = "not available: too few draws, or none that differ"
        else:
            facts["R-hat"] = (
                f"{found.rhat:.3f} worst, {found.median_rhat:.3f} median, of predictions"
            )
            facts["ESS"] = f"{found.ess:,.0f} worst, {found.median_ess:,.0f} median, of predictions"
        if self.leave_one_out:
            share = self.leave_one_out["coverage"]
            facts["left out"] = f"90% predictions hold {share:.0%} of the training targets"
        if self.settings:
            facts["settings"] = ", ".join(f"{k}={_short(v)}" for k, v in self.settings.items())
        return facts

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(text, 100, initial_indent=f"{name:<13}", subsequent_indent=" " * 13)
            for name, text in self._facts().items()
        ]
        total = sum(self.sizes.values())
        zeros = sum(self.zeros[name] * size for name, size in self.sizes.items()) / total
        rows = [
            (n, size, self.zeros[n], _describe(self.priors[n])) for n, size in self.sizes.items()
        ]
        width = max(len("parameter"), *map(len, self.sizes))
        lines += ["", f"{'parameter':<{width}}  {'size':>11}  {'zeros':>6}  prior"]
        for name, size, share, prior in [*rows, ("all", total, zeros, "")]:
            lines.append(f"{name:<{width}}  {size:>11,}  {share:>6.1%}  {prior}".rstrip())
        if self.features is not None:
            lines += ["", *_describe_features(self.features)]
        for warning in self.warnings:
            lines += ["", textwrap.fill(f"Warning: {warning}", 100)]
        return "\n".join(lines)


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _describe_features(table: FeatureTable) -> list[str]:
    rows, labels = table.foremost(_MOST_FEATURES), table.labels
    width = max(len("feature"), *(len(labels[row]) for row in rows))
    headings = {"low": "5%", "high": "95%"}
    lines = [f"{'feature':<{width}}" + "".join(f"{headings.get(k, k):>11}" for k in table.values)]
    for row in rows:
        cells = (
            f"{v[row]:>11.{'2f' if k == 'inclusion' else '4g'}}" for k, v in table.values.items()
        )
        lines.append(f"{labels[row]:<{width}}" + "".join(cells))
    return lines + [f"and {len(labels) - len(rows):,} more: see features()"] * (
        len(labels) > len(rows)
    )


def _describe_curve(steps: list[float], nlls: list[float]) -> str:
    shown = sorted({round(part * (len(steps) - 1) / 4) for part in range(5)})
    points = ", ".join(f"{nlls[place]:.3g} at {steps[place]:,.0f}" for place in shown)
    least = min(range(len(nlls)), key=nlls.__getitem__)
    return f"nll by step: {points}; least {nlls[least]:.3g} at {steps[least]:,.0f}"


def _describe(prior: dict[str, Any]) -> str:
    fixed = [f"{k}={_short(v)}" for k, v in prior.items() if k != "kind" and v is not None]
    return f"{prior['kind']}({', '.join(fixed)})"
