"""The same data in another form gives the same result."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils import data as td

import softleap as sl

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

NAMES = ["age", "$income$", "0"]
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randint(-4, 5, (48, 3), generator=GENERATOR).numpy()
SCORES = X @ [2, -1, 0] + torch.randint(-2, 3, (48,), generator=GENERATOR).numpy()
CLASSES = np.digitize(SCORES, [-3, 3])
CONTAINERS = {
    "arrays": lambda x, y: (x, y),
    "tensor": lambda x, y: (torch.from_numpy(x), y),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "column": lambda x, y: (x, y[:, None]),
    "pandas": lambda x, y: (pd.DataFrame(x, columns=NAMES), pd.Series(y)),
    "polars": lambda x, y: (pl.DataFrame(x, NAMES, orient="row"), pl.Series(y)),
    "dict": lambda x, y: {"labels": y, "input": x},
    "pairs": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "dicts": lambda x, y: [{"x": a, "y": b} for a, b in zip(x, y.tolist(), strict=True)],
}
SAMPLERS = [td.SequentialSampler, td.RandomSampler, lambda rows: td.DistributedSampler(rows, 1, 0)]
SPELLINGS = [[0, 1, 2], [1, 2, 3], [-1.0, 0.0, 1.0], [10, 20, 35], ["bad", "fair", "good"]]
TYPES = st.sampled_from([np.int8, np.int64, np.float16, np.float32, np.float64])


@st.composite
def containers(draw):
    if not draw(st.booleans()):
        return CONTAINERS[draw(st.sampled_from(list(CONTAINERS)))]
    rows, sampler = (
        CONTAINERS[draw(st.sampled_from(["pairs", "dicts"]))],
        draw(st.sampled_from(SAMPLERS)),
    )
    size, drop_last = draw(st.integers(1, 20)), draw(st.booleans())
    return lambda x, y: td.DataLoader(rows(x, y), size, sampler=sampler(x), drop_last=drop_last)


def fit(data, outputs, likelihood, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, outputs))
    options = {"epochs": 3, "draws": 2, "seed": 0, "progress": False, **options}
    return sl.fit(model, data, likelihood, **options)


@pytest.fixture(scope="module")
def clean():
    return fit((X, CLASSES), 3, "categorical"), fit((X, SCORES), 1, "gaussian")


@given(containers(), containers(), TYPES, st.sampled_from(SPELLINGS))
def test_a_classifier(clean, fitted, asked, dtype, spelling):
    x, y = X.astype(dtype), np.array(spelling)[CLASSES]
    post = fit(fitted(x, y), 3, "categorical")
    assert post.classes == spelling
    assert_close(post.predict(asked(x, y)).mean, clean[0].predict(X).mean)
    assert post.evaluate(asked(x, y)) == pytest.approx(clean[0].evaluate((X, CLASSES)), abs=1e-5)


@given(containers(), st.sampled_from([1e-6, 1, 1e5]), st.sampled_from([0, -40, 3e9]))
def test_a_regression_in_any_units_of_its_targets(clean, container, unit, offset):
    p = fit(container(X, unit * (SCORES + offset)), 1, "gaussian").predict(X)
    expected = clean[1].predict(X)
    assert_close(p.mean.double() / unit - offset, expected.mean.double(), rtol=0, atol=0.01)
    assert_close(p.std.double() / unit, expected.std.double(), rtol=0.01, atol=0)


@given(
    st.lists(st.sampled_from([1e-5, 300.0, 1e7]), min_size=3, max_size=3), st.sampled_from([0, 1e8])
)
def test_inputs_in_any_awkward_units(units, offset):
    def predicted(x):
        return fit((x, CLASSES), 3, "categorical").predict(x).mean.double()

    assert_close(predicted((X + offset) * units), predicted(X * 1e3), rtol=0, atol=2e-3)


@given(st.permutations(NAMES), st.sampled_from([pd, pl]), st.sampled_from([pd, pl]))
def test_columns_are_matched_by_name_also_after_load(tmp_path, order, fitted, asked):
    columns = dict(zip(NAMES, X.T, strict=True))
    post = fit((fitted.DataFrame(columns), SCORES), 1, "gaussian")
    post.save(tmp_path / "p")
    other = asked.DataFrame({"note": ["text"] * 48, **{name: columns[name] for name in order}})
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))
    for each in (post, sl.load(tmp_path / "p", model)):
        assert each.evaluate((other, SCORES)) == post.evaluate((X, SCORES))
        with pytest.raises(ValueError, match=r"lacks the columns \['age'\]"):
            each.predict(other[NAMES[1:]])


def test_target_columns_and_validation_frames_are_matched_by_name_too():
    x, y = pd.DataFrame(X), pd.DataFrame({"low": SCORES, "high": 100 * X[:, 0]})
    post = fit((x, y), 2, "gaussian", validation=(x[[2, 0, 1]], y[["high", "low"]]))
    assert post.summary().validation == pytest.approx(post.evaluate((X, y.to_numpy())))


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_timestamps_keep_their_precision(dtype):
    seconds = np.random.default_rng(0).integers(0, 400, (300, 1))
    y = seconds[:, 0] / 100 + 0.01 * np.random.default_rng(1).normal(size=300)
    data = (seconds + 1_700_000_000).astype(dtype), y
    post = sl.fit(nn.Linear(1, 1), data, "gaussian", draws=100, seed=0, progress=False)
    assert [post.noise.mean(), post.evaluate(data)["rmse"]] == pytest.approx([0.01] * 2, rel=0.2)


class LastStep(nn.Module):
    """Padding would hide the step that it reads."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)

    def forward(self, x):
        return self.head(x[:, -1])


class OneAtATime(LastStep):
    def forward(self, x):
        return self.head(x.squeeze(0)[-1].reshape(2))[None]


SEQUENCES = [torch.randn(2 + row % 5, 2, generator=GENERATOR) for row in range(100)]
ENDINGS = [(each, int(each[-1, 0] > 0)) for each in SEQUENCES]
BY_LENGTH = [range(start, 100, 5) for start in range(5)]


def padded(rows):
    return pad_sequence([x for x, _ in rows], True), torch.tensor([y for _, y in rows])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LastStep, {"batch_sampler": BY_LENGTH, "collate_fn": padded}),
        (LastStep, {"batch_sampler": BY_LENGTH}),
        (LastStep, {"batch_size": 20, "sampler": [row for rows in BY_LENGTH for row in rows]}),
        (LastStep, {"batch_size": 1, "shuffle": True}),
        (OneAtATime, {"batch_size": 1}),
    ],
)
def test_a_loader_of_unequal_sequences_keeps_its_own_batches(model, options):
    loader = td.DataLoader(ENDINGS, **options)
    settings = {"lr": 0.2, "temperature": 0, "epochs": max(300 // len(loader), 8)}
    post = sl.fit(
        model(), loader, "categorical", validation=0.1, seed=0, progress=False, **settings
    )
    assert post.evaluate(loader)["accuracy"] > 0.93
    alone = torch.cat([post.predict(each[None]).mean for each in SEQUENCES])
    assert_close(post.predict(loader).mean, alone)


def test_a_stream_of_unequal_batches_with_a_target_for_each_step():
    batches = [torch.stack([SEQUENCES[row] for row in rows]) for rows in BY_LENGTH]
    loader = td.DataLoader([(x, 50 * x[..., 0]) for x in batches], batch_size=None)
    model = nn.Sequential(nn.Linear(2, 1), nn.Flatten())
    post = sl.fit(
        model, loader, "gaussian", 1.0, "exact", draws=20, warmup=30, seed=0, progress=False
    )
    mean = post.predict(loader).mean
    assert (
        post.evaluate(loader)["rmse"] < 1 and mean.shape == (100, 6) and mean[:20, 2:].isnan().all()
    )
    assert_close(mean[-20:], 50 * batches[-1][..., 0], atol=1, rtol=0)


class Shrinking(td.DataLoader):
    def __iter__(self):
        return ((x / 10, y) for x, y in super().__iter__())


class Prefetching(td.DataLoader):
    """Its loop never asks its sampler."""

    def __iter__(self):
        return zip(PAIRS.tensors[0].split(16), PAIRS.tensors[1].split(16), strict=True)


PAIRS = td.TensorDataset(torch.from_numpy(X).float(), torch.from_numpy(CLASSES))
LOADERS = {
    "a sampler of whole batches": lambda: td.DataLoader(
        PAIRS, None, sampler=td.BatchSampler(td.RandomSampler(PAIRS), 20, drop_last=True)
    ),
    "shuffled ready batches": lambda: td.DataLoader(list(td.DataLoader(PAIRS, 5)), None, True),
    "a subclass that changes batches": lambda: Shrinking(
        [(10 * x, y) for x, y in PAIRS], 20, shuffle=True, drop_last=True
    ),
    "a subclass with its own batches": lambda: Prefetching(PAIRS, 16),
    "weights that only shuffle": lambda: td.DataLoader(
        PAIRS, 8, sampler=td.WeightedRandomSampler(range(1, 49), 48, replacement=False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_gives_its_loops_examples_in_the_datasets_order(clean, kind):
    post = fit(LOADERS[kind](), 3, "categorical")
    assert_close(post.predict(LOADERS[kind]()).mean, clean[0].predict(X).mean)


def test_an_endless_sampler_is_refused():
    with pytest.raises(ValueError, match="never ends"):
        fit(td.DataLoader(PAIRS, 64, sampler=itertools.cycle(range(48))), 3, "categorical")


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: [(row, y) for (_, row), y in zip(frame.iterrows(), SCORES, strict=True)],
        lambda frame: td.DataLoader([(frame.iloc[i], SCORES[i]) for i in range(48)], 7, True),
        lambda frame: td.DataLoader([(frame[:9], SCORES[:9]), (frame[9:], SCORES[9:])], None),
        lambda frame: td.DataLoader(
            range(48), 16, collate_fn=lambda rows: (frame.iloc[rows], SCORES[rows])
        ),
    ],
    ids=["rows", "a loader of rows", "a stream of frames", "collated frames"],
)
def test_frames_that_come_out_of_a_dataset_are_matched_by_name(clean, form):
    frame = pd.DataFrame(X, columns=NAMES)
    post, other = fit(form(frame), 1, "gaussian"), frame[NAMES[::-1]]
    for asked in (other, form(other)):
        assert_close(post.predict(asked).mean, clean[1].predict(X).mean)


def test_a_series_that_is_indexed_by_days_is_read_by_position(clean):
    rows = [pd.Series(x, [f"day {row + k}" for k in range(3)]) for row, x in enumerate(X)]
    loader = td.DataLoader(list(zip(rows, SCORES, strict=True)))
    assert_close(fit(loader, 1, "gaussian").predict(loader).mean, clean[1].predict(X).mean)
