"""Problems whose true features are known."""

import time

import numpy as np
from sklearn.datasets import make_friedman1

from softleap.sklearn import SoftleapRegressor

ROWS = 400


def friedman(features: int, seed: int) -> dict[str, float]:
    x, y = make_friedman1(ROWS + 2000, features, noise=1.0, random_state=seed)

    def fitted(columns: int) -> tuple[np.ndarray, float]:
        model = SoftleapRegressor(random_state=seed).fit(x[:ROWS, :columns], y[:ROWS])
        errors = model.predict(x[ROWS:, :columns]) - y[ROWS:]
        return model.feature_importances_, float(np.sqrt(np.mean(errors**2)))

    (inclusion, rmse), (_, oracle) = fitted(features), fitted(5)
    return {
        "least true": inclusion[:5].min(),
        "most junk": inclusion[5:].max(),
        "rmse": rmse,
        "ratio": rmse / oracle,
    }


def inclusions(hidden: tuple[int, ...], seed: int) -> dict[str, list[float]]:
    """100 rows of 20 correlated features. A random share of them have effects, of which many are
    faint, so that the answer is in doubt. For a network, half the effects are curved."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(100, 20)) + 0.6 * rng.normal(size=(100, 1))
    is_true = rng.random(20) < rng.uniform(0.05, 0.6)
    curved = (rng.random(20) < 0.5) & bool(hidden)
    y = np.where(curved, np.abs(x), x) @ (rng.laplace(0, 0.4, 20) * is_true) + rng.normal(size=100)
    model = SoftleapRegressor(hidden, random_state=seed).fit(x, y)
    return {"claimed": model.feature_importances_.tolist(), "true": is_true.tolist()}


def seconds_for_a_table(seed: int) -> float:
    """Of the clock, for 1,000 rows by 30 columns that all matter, which is the slowest case."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 30))
    y = np.tanh(x @ rng.normal(size=(30, 4)) / 4).sum(1) + 0.3 * rng.normal(size=1000)
    began = time.perf_counter()
    SoftleapRegressor(random_state=seed).fit(x, y)
    return time.perf_counter() - began
