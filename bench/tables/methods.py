"""Each method fits a table, and returns its mean test log likelihood and the columns it kept."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import norm
from sklearn import ensemble, gaussian_process, linear_model
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import StandardScaler

from softleap.sklearn import SoftleapClassifier, SoftleapRegressor
from softleap.sklearn.encoding import Encoder


class Task(NamedTuple):
    x: Any
    y: np.ndarray
    test_x: Any
    test_y: np.ndarray
    is_classification: bool
    seed: int


Result = tuple[float, int]  # the log likelihood, and the features kept


def softleap(task: Task) -> Result:
    kind = SoftleapClassifier if task.is_classification else SoftleapRegressor
    model = kind(random_state=task.seed).fit(task.x, task.y)
    nll = model.posterior_.evaluate((model.encode(task.test_x), task.test_y))["nll"]
    return -nll, int((model.feature_importances_ > 0.5).sum())


def _encoded(rival: Callable[[Task], tuple[float, Any]]) -> Callable[[Task], Result]:
    """The rivals get the same columns as softleap, standardised."""

    def run(task: Task) -> Result:
        encoder = Encoder(task.x, list(task.x.columns))
        scaler = StandardScaler().fit(encoder(task.x))
        x, test_x = (scaler.transform(encoder(part)) for part in (task.x, task.test_x))
        score, used = rival(task._replace(x=x, test_x=test_x))
        return float(score), len(set(np.array(encoder.features)[used]))

    return run


def _score(model: Any, task: Task, variance: float = math.nan) -> float:
    """A regression's ``variance`` is that of its errors on rows that it had not seen."""
    if task.is_classification:
        return -log_loss(task.test_y, np.asarray(model.predict_proba(task.test_x)))
    mean = np.asarray(model.predict(task.test_x)).ravel()
    return norm.logpdf(task.test_y, mean, math.sqrt(variance)).mean()


def _lasso(task: Task) -> tuple[float, Any]:
    if not task.is_classification:
        model = linear_model.LassoCV(max_iter=10_000).fit(task.x, task.y)
        return _score(model, task, model.mse_path_.mean(1).min()), model.coef_ != 0
    logistic = linear_model.LogisticRegression(l1_ratio=1, solver="liblinear", random_state=0)
    search = GridSearchCV(logistic, {"C": np.logspace(-2.5, 1.5, 17)}, scoring="neg_log_loss")
    model = search.fit(task.x, task.y).best_estimator_
    return _score(model, task), model.coef_[0] != 0


def _lassonet(task: Task) -> tuple[float, Any]:
    """The point of its path that does best on a fifth of the rows."""
    import lassonet

    kind = lassonet.LassoNetClassifier if task.is_classification else lassonet.LassoNetRegressor
    model = kind(hidden_dims=(32,), path_multiplier=1.05, verbose=0, torch_seed=task.seed)
    x, held_x, y, held_y = train_test_split(task.x, task.y, test_size=0.2, random_state=task.seed)
    path = model.path(x, y, X_val=held_x, y_val=held_y, return_state_dicts=True)
    best = min(path, key=lambda point: point.val_loss)
    return _score(model.load(best), task, best.val_loss), best.selected.numpy()


def _process(task: Task) -> tuple[float, Any]:
    """A linear and a squared-exponential kernel, fitted by the marginal likelihood. A regression
    has a length for each column; for a classifier that would take scikit-learn many minutes."""
    everything = np.ones(task.x.shape[1], bool)
    if task.is_classification:
        kernel = ConstantKernel() * RBF(math.sqrt(len(everything)))
        kernel += ConstantKernel(0.1) * DotProduct(sigma_0_bounds="fixed")
        model = gaussian_process.GaussianProcessClassifier(kernel).fit(task.x, task.y)
        return _score(model, task), everything
    x, y, test_x = (torch.tensor(part) for part in (task.x, task.y, task.test_x))
    lengths = torch.full(x.shape[1:], math.log(len(everything)) / 2, dtype=x.dtype)
    sizes = torch.tensor([0.0, -3.0, -1.5], dtype=x.dtype)  # curved, linear and noise

    def covariance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        u, v = a / lengths.exp(), b / lengths.exp()
        distances = u.square().sum(1)[:, None] + v.square().sum(1) - 2 * u @ v.T
        return (sizes[0] - distances / 2).exp() + sizes[1].exp() * (1 + a @ b.T)

    def factor() -> torch.Tensor:
        return torch.linalg.cholesky(covariance(x, x) + sizes[2].exp() * torch.eye(len(x)))

    optimizer = torch.optim.Adam([lengths.requires_grad_(), sizes.requires_grad_()], 0.1)
    for _ in range(80):
        optimizer.zero_grad()
        (-torch.distributions.MultivariateNormal(0 * y, scale_tril=factor()).log_prob(y)).backward()
        optimizer.step()
    with torch.no_grad():
        cross = covariance(x, test_x)
        solved = torch.cholesky_solve(cross, factor())
        variance = covariance(test_x, test_x).diag() - (cross * solved).sum(0) + sizes[2].exp()
        return norm.logpdf(task.test_y, solved.T @ y, variance.sqrt()).mean(), everything


def _boosting(task: Task) -> tuple[float, Any]:
    kind, scoring = ensemble.HistGradientBoostingRegressor, "neg_mean_squared_error"
    if task.is_classification:
        kind, scoring = ensemble.HistGradientBoostingClassifier, "neg_log_loss"
    grid = {"max_depth": [1, 2, 4], "max_iter": [60, 200, 600]}
    search = GridSearchCV(kind(learning_rate=0.05, random_state=0), grid, scoring=scoring, cv=3)
    search.fit(task.x, task.y)
    return _score(search, task, -search.best_score_), np.ones(task.x.shape[1], bool)


METHODS = {
    "softleap": softleap,
    "LassoCV": _encoded(_lasso),
    "LassoNet": _encoded(_lassonet),
    "Gaussian process": _encoded(_process),
    "Boosting": _encoded(_boosting),
}
