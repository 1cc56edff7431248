"""Digits, and networks for them that fit in a fraction of a second."""

import copy
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import softleap as sl


class Split(NamedTuple):
    train: tuple
    test: tuple


def fit(model, data, likelihood="categorical", **options):
    options = {"method": "minibatch", "seed": 0, "progress": False, **options}
    return sl.fit(model, data, likelihood, **options)


def mlp(inputs, outputs, *middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 64), *middle, nn.ReLU(), nn.Linear(64, outputs))


def split(x, y, rows):
    order = np.random.default_rng(0).permutation(len(y))
    x, y = torch.tensor(x[order], dtype=torch.float32), torch.tensor(y[order])
    return Split((x[:rows], y[:rows]), (x[rows:], y[rows:]))


@cache
def digits():
    x, y = load_digits(return_X_y=True)
    return split(x / 16, y, 1200)


def adamw(model, data, steps=150, lr=0.01, batch_size=None):
    x, y = data
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    for _ in range(steps):
        rows = torch.randperm(len(x))[:batch_size]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model


@cache
def _trained(initialise):
    model = mlp(64, 10)
    if initialise:
        initialise(model[0].weight)
    return adamw(model, digits().train)


def trained(initialise=None):
    return copy.deepcopy(_trained(initialise))


def accuracy(model, data):
    return float((model(data[0]).argmax(1) == data[1]).float().mean())
