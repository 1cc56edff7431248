"""R-hat and coverage of default fits to badly scaled regressions: ``python -m bench.intervals``."""

from __future__ import annotations

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import nn

import softleap as sl
from tests.oracles import badly_scaled_regression

DATA_SETS, ROWS, HELD_OUT = 20, 200, 500
# The features' scales and their correlation.
CASES = {
    "1e-2 to 1e2": (np.logspace(-2, 2, 10), 0.9),
    "1e-4 to 1e4": (np.logspace(-4, 4, 10), 0.98),
}


def one_fit(seed: int, scales: np.ndarray, correlation: float) -> tuple[float, float, float]:
    """The largest R-hat, and how often 90% intervals hold the coefficients and new targets."""
    x, y, truth = badly_scaled_regression(seed, scales, correlation, ROWS + HELD_OUT)
    torch.manual_seed(seed)
    posterior = sl.fit(nn.Linear(len(scales), 1), (x[:ROWS], y[:ROWS]), "gaussian", progress=False)
    weights = posterior.draws["weight"][:, :, 0].double().numpy()
    predictions = weights @ x[ROWS : ROWS + 20].T + posterior.draws["bias"].numpy()
    rhat = array_stats.rhat(np.concatenate([weights, predictions], -1), 0, 1).max()
    least, most = np.quantile(weights, [0.05, 0.95], axis=(0, 1))
    low, high = (end.flatten().numpy() for end in posterior.predict(x[ROWS:]).interval(0.9))
    held = y[ROWS:]
    return rhat, np.mean((least < truth) & (truth < most)), np.mean((low < held) & (held < high))


def main() -> None:
    print(
        "| Scales | Correlation | Largest R-hat | Coefficients | New targets |\n" + "|---" * 5 + "|"
    )
    for place, (name, (scales, correlation)) in enumerate(CASES.items()):
        seeds = range(place * DATA_SETS, (place + 1) * DATA_SETS)
        rhat, *coverages = np.array([one_fit(seed, scales, correlation) for seed in seeds]).T
        cells = [f"{c.mean():.1%} ± {c.std(ddof=1) / DATA_SETS**0.5:.1%}" for c in coverages]
        print(f"| {name} | {correlation} | {rhat.max():.4f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
