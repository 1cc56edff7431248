"""Independent answers for the samplers' tests, in NumPy and SciPy. Nothing here uses softleap."""

import math

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import expit, log_ndtr, ndtri_exp
from scipy.stats import norm
from sklearn.datasets import load_diabetes


def diabetes():
    """The diabetes data, standardised, in float64: (442, 10) and (442,)."""
    x, y = load_diabetes(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()


def lasso_gibbs(x, y, noise, scale, draws, seed=0):
    """Park and Casella's (2008) sampler: Laplace as a scale mixture of normals. (1, draws, d)."""
    rng = np.random.default_rng(seed)
    precision, shift = x.T @ x / noise**2, x.T @ y / noise**2
    weights, kept = np.linalg.solve(precision, shift), []
    for _ in range(100 + draws):
        prior_precision = rng.wald(1 / (scale * np.abs(weights)), 1 / scale**2)
        root = np.linalg.cholesky(precision + np.diag(prior_precision))
        whitened = np.linalg.solve(root, shift) + rng.standard_normal(len(shift))
        weights = np.linalg.solve(root.T, whitened)
        kept.append(weights)
    return np.array(kept[100:])[None]


def spike_slab_gibbs(x, y, noise, scale, inclusion, draws, chains=32, seed=0, hyper_scale=1.0):
    """Coordinate Gibbs for a point mass at zero plus a Laplace slab. (chains, draws, d).

    A `scale` of None has an InvGamma(2, hyper_scale) prior, an `inclusion` of None a uniform one.
    """
    rng = np.random.default_rng(seed)
    precision, shift = x.T @ x / noise**2, x.T @ y / noise**2
    size = len(shift)
    weights, kept = np.zeros((chains, size)), []
    for _ in range(100 + draws):
        count = (weights != 0).sum(1)
        slab = scale or (hyper_scale + np.abs(weights).sum(1)) / rng.gamma(2 + count)
        share = inclusion or rng.beta(1 + count, 1 + size - count)
        for j in range(size):
            weights[:, j] = 0
            pull, spread = shift[j] - weights @ precision[j], precision[j, j] ** -0.5
            # Each half of the slab times the likelihood is a truncated normal, centred here.
            up, down = (pull - 1 / slab) * spread, (-pull - 1 / slab) * spread
            log_up, log_down = (centre**2 / 2 + log_ndtr(centre) for centre in (up, down))
            odds = share / (1 - share) * spread * math.sqrt(2 * math.pi) / (2 * slab)
            included = rng.random(chains) < expit(np.log(odds) + np.logaddexp(log_up, log_down))
            positive = rng.random(chains) < expit(log_up - log_down)
            centre = np.where(positive, up, down)
            magnitude = centre - ndtri_exp(np.log(rng.random(chains)) + log_ndtr(centre))
            weights[:, j] = np.where(included, np.where(positive, 1, -1) * magnitude * spread, 0)
        kept.append(weights.copy())
    return np.array(kept[100:]).swapaxes(0, 1)


def quadrature(energy, atom=0.0, limit=30.0):
    """E[w], E[w^2] and P(w != 0) under the density exp(-energy(w)) plus a mass `atom` at zero."""
    grid, width = np.linspace(-limit, limit, 600_001, retstep=True)
    mass = np.exp(-energy(grid)) * width
    mass /= mass.sum() + atom
    return np.array([mass @ grid, mass @ grid**2, mass.sum()])


def effective_size(draws):
    """The effective sample size of each mean, from draws shaped (chains, draws, ...)."""
    return array_stats.ess(np.asarray(draws, float), chain_axis=0, draw_axis=1, method="mean")


def standard_error(draws, spread):
    """The Monte Carlo error of each mean. A frequency never counts as known to under 3 draws."""
    error = spread / np.sqrt(effective_size(draws))
    is_frequency = np.isin(draws, (0, 1)).all((0, 1))
    return np.where(is_frequency, np.fmax(error, 3 / (draws.shape[0] * draws.shape[1])), error)


def assert_means_agree(draws, expected, false_alarm=1e-4):
    """Compare with exact values, or other draws (chains, draws, ...), within Monte Carlo error.

    A right sampler fails with a probability near `false_alarm`, however many means there are.
    """
    draws, expected = np.asarray(draws, float), np.asarray(expected, float)
    # A chain that barely moves would excuse any error.
    assert np.median(effective_size(draws)) > 50, "too few effective draws to compare"
    spread = draws.std((0, 1))
    if expected.ndim == draws.ndim:
        # A skewed quantity's low mean comes with a low spread, which would inflate its score.
        spread = np.maximum(spread, expected.std((0, 1)))
        error = np.hypot(standard_error(draws, spread), standard_error(expected, spread))
        expected = expected.mean((0, 1))
    else:
        error = standard_error(draws, spread)
    scores = (draws.mean((0, 1)) - expected) / error
    limit = norm.isf(false_alarm / (2 * scores.size))
    assert np.abs(scores).max() < limit, f"means differ by {scores.round(1)} standard errors"


def assert_moments_agree(draws, reference):
    """Means and variances of two sets of draws (chains, draws, d) agree."""
    draws, reference = np.asarray(draws, float), np.asarray(reference, float)
    centre = reference.mean((0, 1))
    ours, theirs = (np.concatenate([d, (d - centre) ** 2], -1) for d in (draws, reference))
    assert_means_agree(ours, theirs)


def badly_scaled_regression(seed, scales, correlation=0.9, rows=200, noise=0.5):
    """Correlated features in very different units, all of which matter: x, y and coefficients."""
    rng = np.random.default_rng(seed)
    shared, own = rng.normal(size=(rows, 1)), rng.normal(size=(rows, len(scales)))
    x = (correlation**0.5 * shared + (1 - correlation) ** 0.5 * own) * scales
    coefficients = rng.normal(size=len(scales)) / scales
    return x, x @ coefficients + 3 + noise * rng.normal(size=rows), coefficients
