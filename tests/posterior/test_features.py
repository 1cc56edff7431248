"""The table of features, and ArviZ's conventions."""

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from torch import nn

import softleap as sl
from known_draws import jittered_posterior

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    RNG.normal(size=(150, 3)) * [10, 1e4, 1] + [40, 0, 0], columns=["age", "$a^$", "junk"]
)
Y = 0.2 * X["age"] - 1e-4 * X["$a^$"] + RNG.normal(size=150)
QUIET = {"seed": 0, "progress": False, "draws": 500}


@pytest.fixture(scope="module")
def post():
    return sl.fit(nn.Linear(3, 1), (X, Y), "gaussian", 1.0, prior=sl.Flat(), **QUIET)


def test_coefficients_are_in_the_users_units(post):
    design = np.c_[X, np.ones(150)]
    mean = np.linalg.lstsq(design, Y)[0][:3]
    sd = np.sqrt(np.linalg.inv(design.T @ design).diagonal()[:3])
    table = post.features(0.8)
    assert list(table.index) == list(X) and (table["inclusion"] == 1).all()
    for name, z in {"mean": 0, "low": norm.ppf(0.1), "high": norm.ppf(0.9)}.items():
        assert (abs(table[name] - mean - z * sd) < 0.25 * sd).all()  # four errors of 750 draws


def test_the_picture_keeps_names_as_text(post, tmp_path):
    bars, _ = post.plot_features(path=tmp_path / "features.png").axes
    assert [label.get_text() for label in bars.get_yticklabels()] == list(X)
    assert "$a^$" in str(post.summary())


def test_each_class_has_its_own_coefficients():
    labels = np.array(["low", "mid", "high"])[np.digitize(Y, [7, 9])]
    post = jittered_posterior(nn.Linear(3, 3), (X, labels), "categorical")
    assert post.features().loc[("junk", "low"), "mean"] == pytest.approx(
        post.draws["weight"][..., 1, 2].mean().item()
    )
    assert list(post.to_arviz().posterior["output"]) == ["high", "low", "mid"]


def test_a_dense_network_does_not_pretend_to_know():
    post = jittered_posterior(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), (X, Y), "gaussian")
    with pytest.raises(ValueError, match='select="inputs"'):
        post.features()


def test_arviz_summarises_and_compares(post, tmp_path):
    post.save(tmp_path / "p")
    tree = sl.load(tmp_path / "p", nn.Linear(3, 1)).to_arviz((X[["junk", "age", "$a^$"]], Y))
    means = post.outputs(X)[..., 0].numpy()
    assert tree.log_likelihood["y"].values == pytest.approx(norm.logpdf(Y, means), abs=1e-4)
    assert tree.observed_data["y"].values.tolist() == Y.tolist()
    stats = tree.sample_stats
    assert stats["diverging"].dtype == bool and stats["energy"].shape == (4, 500)
    assert float(stats["acceptance_rate"].mean()) == pytest.approx(
        np.mean(post.summary().acceptance), abs=0.03
    )
    assert "weight[0, age]" in arviz_stats.summary(tree, var_names="weight").index
    assert arviz_stats.loo(tree).p == pytest.approx(4, abs=1.5)
    worse = sl.fit(nn.Linear(1, 1), (X[["junk"]], Y), "gaussian", **QUIET).to_arviz((X, Y))
    assert list(arviz_stats.compare({"junk": worse, "all": tree}).index) == ["all", "junk"]


def test_arviz_plots(post):
    plots = pytest.importorskip("arviz_plots")
    import matplotlib

    matplotlib.use("agg")
    tree = post.to_arviz()
    forest = (
        plots.plot_forest(tree, var_names=["weight"], backend="matplotlib").viz["figure"].item()
    )
    assert "age" in [text.get_text() for axes in forest.axes for text in axes.texts]
    trace = plots.plot_trace(tree, var_names=["weight"], backend="matplotlib").viz["figure"].item()
    assert sum(len(axes.lines) for axes in trace.axes) == 3 * 4
    matplotlib.pyplot.close("all")
