"""The scikit-learn estimators."""

import datetime

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from softleap.sklearn import SoftleapClassifier, SoftleapRegressor

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

QUICK = {"draws": 10, "warmup": 30, "chains": 1}
RNG = np.random.default_rng(0)
SIZE, DAYS, TOWN = (
    RNG.normal(size=300),
    RNG.integers(0, 900, 300),
    RNG.choice(["ayr", "ely", "rye"], 300),
)
FLAG, GAPS = RNG.random(300) < 0.5, RNG.random((3, 300)) < 0.1
Y = (
    2 * SIZE * ~GAPS[0]
    + 3 * GAPS[0]
    + DAYS / 200
    + (TOWN == "ely")
    + FLAG
    + 0.2 * RNG.normal(size=300)
)
COLUMNS = {
    "size": [None if gap else value for gap, value in zip(GAPS[0], SIZE.tolist(), strict=True)],
    "sold": [datetime.date(2020, 1, 1) + datetime.timedelta(day) for day in DAYS.tolist()],
    "town": TOWN.tolist(),
    "flag": FLAG.tolist(),
    "junk text": [None if gap else "xy"[row % 2] for row, gap in enumerate(GAPS[1])],
    "junk flag": [None if gap else row % 3 == 0 for row, gap in enumerate(GAPS[2])],
}
FRAME = pd.DataFrame(COLUMNS)
FORMS = {
    "polars": pl.DataFrame(COLUMNS),
    "polars levels": pl.DataFrame(COLUMNS).cast({"town": pl.Categorical, "sold": pl.Datetime}),
    "pandas levels": FRAME.astype({"town": "category", "sold": "datetime64[ns]"}),
    "nullable pandas": FRAME.convert_dtypes(),
    "pandas objects": FRAME.astype(object),
}


@parametrize_with_checks([SoftleapRegressor((4,), **QUICK), SoftleapClassifier((), **QUICK)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def linear():
    return SoftleapRegressor((), draws=200, random_state=0).fit(FRAME, Y)


def test_a_frame_of_every_type(linear):
    assert (linear.feature_importances_ > 0.5).tolist() == [1, 1, 1, 1, 0, 0]
    table = linear.features()
    for name, truth in {"size": 2, "sold": 1 / 200, "size is missing": 3}.items():
        assert table["mean"][name] == pytest.approx(truth, rel=0.15)
    towns = table.reindex(["town=ely", "town=rye"], fill_value=0)  # one may be the reference
    assert towns["mean"].diff().iloc[1] == pytest.approx(-1, abs=0.15) and towns["sd"].max() < 0.05
    mean, std = linear.predict(FRAME, return_std=True)
    low, high = linear.predict_interval(FRAME).T
    assert high - low == pytest.approx(2 * 1.645 * std, rel=0.03) and np.std(mean - Y) < 0.22


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_frame_gives_the_same(linear, form):
    frame = FORMS[form]
    assert linear.predict(frame[list(COLUMNS)[::-1]]) == pytest.approx(linear.predict(FRAME))
    other = SoftleapRegressor((), draws=200, random_state=0).fit(frame[::-1], Y[::-1])
    assert other.predict(FRAME) == pytest.approx(linear.predict(FRAME))


def test_new_levels_and_gaps_are_taken_and_wrong_columns_refused(linear):
    assert np.isfinite(linear.predict(FRAME.assign(town="new", flag=None))).all()
    with pytest.raises(ValueError, match=r"lacks the columns \['town'\]"):
        linear.predict(FRAME.drop(columns="town"))
    with pytest.raises(TypeError, match="'size' held numbers"):
        linear.predict(FRAME.assign(size="big"))
    with pytest.raises(ValueError, match="'size' holds an infinite"):
        linear.predict(FRAME.assign(size=np.inf))


def test_a_classifier_in_cross_validation_and_joblib(tmp_path):
    labels = np.array(["cheap", "fair", "dear"])[np.digitize(Y, [2, 5])]
    model = SoftleapClassifier((8,), random_state=0, **QUICK)
    assert cross_val_score(model, FRAME, labels, cv=2).min() > 0.8
    joblib.dump(model.fit(FRAME, labels), tmp_path / "model")
    probabilities = joblib.load(tmp_path / "model").predict_proba(FRAME)
    assert (probabilities == model.predict_proba(FRAME)).all()
    assert model.predict_interval(FRAME).shape == (300, 3, 2)


def test_it_selects_features_for_a_pipeline():
    x = RNG.normal(size=(100, 8))
    selector = SelectFromModel(SoftleapRegressor((), draws=100, random_state=0), threshold=0.5)
    pipeline = make_pipeline(selector, LinearRegression()).fit(
        x, x[:, 2] - x[:, 5] + 0.1 * SIZE[:100]
    )
    assert pipeline[0].get_support(indices=True).tolist() == [2, 5]


def test_a_rows_prediction_does_not_depend_on_its_place(linear):
    together = linear.predict(FRAME[:37])
    alone = [linear.predict(FRAME[row : row + 1])[0] for row in range(37)]
    np.testing.assert_allclose(together, alone, rtol=1e-12)
