"""Every ordinary form of data gives the same problem; bad data is refused with the cause."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.utils import data as td

from softleap._support import memory
from softleap.fitting.preparation import prepare

ROWS = 50
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randint(0, 9, (ROWS, 4), generator=GENERATOR).float()
Y = (torch.arange(ROWS) % 3 == 0).long()


class Examples(td.Dataset):
    def __init__(self, convert=lambda x, y: (x, y)):
        self.convert, self.reads = convert, 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.reads += 1
        return self.convert(X[index], Y[index])


class Stream(td.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def everything(problem):
    inputs, targets, _ = zip(*problem.data.chunks(), strict=True)
    return torch.cat([x for (x,) in inputs]), torch.cat(targets)


def classifier(data):
    return prepare(nn.Linear(4, 2), data, "categorical")


def loader(sampler):
    return td.DataLoader(Examples(), 16, sampler=sampler)


FORMS = {
    "tensors": lambda: (X, Y),
    "list": lambda: [X, Y],
    "float64 arrays": lambda: (X.double().numpy(), Y.double().numpy()),
    "integer inputs": lambda: (X.to(torch.uint8), Y.int()),
    "unsigned arrays": lambda: (X.numpy().astype(np.uint16), Y.numpy().astype(np.uint64)),
    "boolean labels": lambda: (X, Y.bool()),
    "column labels": lambda: (X, Y[:, None]),
    "one-hot labels": lambda: (X, nn.functional.one_hot(Y)),
    "nested lists": lambda: (X.tolist(), Y.tolist()),
    "list of rows": lambda: (list(X), list(Y)),
    "reversed strides": lambda: (X.numpy()[::-1].copy()[::-1], Y.numpy()),
    "Fortran, big-endian": lambda: (np.asfortranarray(X.numpy().astype(">f4")), Y),
    "read-only": lambda: (read_only(X.numpy()), read_only(Y.numpy())),
    "object array": lambda: (X.numpy().astype(object), Y),
    "needs a gradient": lambda: (X.clone().requires_grad_() * 1, Y),
    "sparse tensor": lambda: (X.to_sparse(), Y),
    "labels from 1": lambda: (X, Y + 1),
    "labels of -1 and 1": lambda: (X, 2.0 * Y - 1),
    "text labels": lambda: (X, np.array(["no", "yes"])[Y]),
    "SciPy's sparse matrix": lambda: (sparse.csr_matrix(X.numpy()), Y),
    "pandas": lambda: (pd.DataFrame(X.numpy()).astype({0: int}), pd.Categorical(Y.numpy())),
    "polars": lambda: (pl.DataFrame(X.numpy()), pl.Series(np.array(["no", "yes"])[Y])),
    "repeated column names": lambda: (pd.DataFrame(X.numpy(), columns=list("abab")), Y),
    "decimals": lambda: (pd.DataFrame(X.numpy()).map(Decimal), Y),
    "bfloat16 labels of -1 and 1": lambda: (X, 2 * Y.bfloat16() - 1),
    "Dataset of NumPy scalars": lambda: Examples(lambda x, y: (list(x.numpy()), y)),
    "dict": lambda: {"input": X, "id": Y, "labels": Y},
    "dict with another name": lambda: {"pixels": X, "y": Y},
    "Dataset of dicts": lambda: Examples(lambda x, y: {"input": x.tolist(), "class": int(y)}),
    "Dataset with text": lambda: Examples(lambda x, y: (x, ["no", "yes"][y])),
    "loader with a short epoch": lambda: loader(td.RandomSampler(X, num_samples=9)),
    "loader with a long epoch": lambda: loader(td.RandomSampler(X, num_samples=3000)),
    "loader with replacement": lambda: loader(td.RandomSampler(X, replacement=True)),
    "distributed loader": lambda: loader(td.DistributedSampler(X, 1, 0)),
    "loader of single rows": lambda: td.DataLoader(Examples()),
    "loader with its own batches": lambda: td.DataLoader(
        Examples(), batch_sampler=[range(1, ROWS, 2), range(0, ROWS, 2)]
    ),
    "TensorDataset": lambda: td.TensorDataset(X, Y),
    "Dataset": Examples,
    "Dataset of arrays": lambda: Examples(lambda x, y: (x.double().numpy(), int(y))),
    "Dataset of lists": lambda: Examples(lambda x, y: (x.tolist(), int(y))),
    "list of pairs": lambda: list(zip(X, Y, strict=True)),
    "IterableDataset": Stream,
    "shuffled loader": lambda: td.DataLoader(Examples(), 16, shuffle=True, drop_last=True),
    "loader of a stream": lambda: td.DataLoader(Stream(), 16, drop_last=True),
    "loader of batches": lambda: td.DataLoader([(X[:9], Y[:9]), (X[9:], Y[9:])], batch_size=None),
    "collate_fn": lambda: td.DataLoader(
        Examples(lambda x, y: {"x": x, "y": y}),
        collate_fn=lambda rows: tuple(td.default_collate(rows).values()),
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data(form):
    x, y = everything(classifier(FORMS[form]()))
    assert (x.dtype, y.dtype) == (torch.float32, torch.int64)
    assert torch.equal(x, X) and torch.equal(y, Y)


@pytest.mark.parametrize("sampler", [td.SubsetRandomSampler, list])
def test_a_loader_covers_only_its_samplers_examples(sampler):
    loader = td.DataLoader(td.TensorDataset(X, Y), 4, sampler=sampler(range(10, 30)))
    assert torch.equal(everything(classifier(loader))[0], X[10:30])


def changed(tensor, index, value):
    tensor = tensor.double()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((changed(X, (41, 2), np.nan), Y), "inputs hold NaN, first in example 41"),
        ((X * np.nan, Y), "inputs hold NaN, first in example 0"),
        ((changed(X, 7, 1e300), Y), "infinite value .* example 7"),
        ((X, changed(Y, 49, np.nan)), "targets hold NaN, first in example 49"),
        ((X, changed(Y, 3, 2)), r"tells 2 classes apart, but the data has 3 labels \(0, 1, 2\)"),
        ((X, Y + 0.5), "whole numbers"),
        ((X[:0], Y[:0]), "empty"),
        ([], "empty"),
        ((X, Y[:-1]), r"mismatched lengths: \[50, 49\]"),
        (X, "no targets"),
        ((X[:, :3], Y), "cannot take a batch of inputs"),
        ((X, ["cat"] * ROWS), "has 1 labels"),
        ((["cat"] * ROWS, Y), "numeric"),
        ((X, ["cat", None] * 25), "missing values"),
        ((X, ["cat", np.nan] * 25), "missing values, such as nan"),
        ((X.to(torch.complex64), Y), "complex"),
        ((np.ma.masked_equal(X.numpy(), 0), Y), "masked"),
        (Examples(lambda x, y: {"a": x, "b": y}), "which of .* is the target: give target="),
        (Examples(lambda x, y: (x[: 1 + y], y)), "differ in shape.*collate_fn"),
        ("train.csv", "not str"),
    ],
)
def test_bad_data_is_refused_with_the_cause(data, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        classifier(data)


@pytest.mark.parametrize("data", [Examples, lambda: (X.double().numpy(), Y)])
def test_big_data_is_read_in_chunks_and_batches(monkeypatch, data):
    monkeypatch.setattr(memory, "HELD_DATA_BYTES", 100)
    monkeypatch.setattr(memory, "CHUNK_BYTES", 200)
    problem = classifier(data())
    assert problem.data.resident is None
    assert max(len(y) for _, y, _ in problem.data.chunks()) < 10
    assert torch.equal(everything(problem)[0], X)
    x = torch.cat([x for (x,), *_ in problem.data.batches(16, seed=1)])
    assert sorted(x.tolist()) == sorted(X.tolist()) and not torch.equal(x, X)
    assert torch.equal(x, torch.cat([x for (x,), *_ in problem.data.batches(16, seed=1)]))


def test_a_small_dataset_is_not_read_again():
    examples = Examples()
    problem = classifier(examples)
    reads = examples.reads
    list(problem.data.batches(8, seed=0))
    assert examples.reads == reads


def test_augmentation_stays_live_until_frozen():
    problem = classifier(Examples(lambda x, y: (x + torch.randn(4), y)))
    assert not torch.equal(everything(problem)[0], everything(problem)[0])
    problem = problem.with_fixed_data()
    assert torch.equal(everything(problem)[0], everything(problem)[0])


def test_token_ids_stay_integers():
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 2))
    x, _ = everything(prepare(model, (X.to(torch.uint8), Y), "categorical"))
    assert torch.equal(x, X.long()) and x.dtype == torch.int64


def test_a_vector_of_inputs_is_one_feature():
    assert torch.equal(
        everything(prepare(nn.Linear(1, 2), (X[:, 0], Y), "categorical"))[0], X[:, :1]
    )


@pytest.mark.parametrize("data", [(X, X + 1, Y), ((X, X + 1), Y)])
def test_several_inputs(data):
    (((first, second), *_),) = prepare(nn.Bilinear(4, 4, 2), data, "categorical").data.chunks()
    assert torch.equal(first, X) and torch.equal(second, X + 1)


def test_a_model_that_overwrites_its_input_never_sees_the_users_tensor():
    x = X - 4
    problem = prepare(nn.Sequential(nn.ReLU(True), nn.Linear(4, 2)), (x, Y), "categorical")
    for inputs, *_ in problem.data.chunks():
        problem.model(inputs)
    assert torch.equal(x, X - 4) and torch.equal(everything(problem)[0], X - 4)


def test_batch_norm_never_gets_a_single_row():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    problem = prepare(model, (X[:49], Y[:49]), "categorical")
    sizes = [len(y) for _, y, _ in problem.data.batches(2, seed=0)]
    assert min(sizes) >= 2 and sum(sizes) == 49 and len(sizes) == problem.data.batch_count(2)
