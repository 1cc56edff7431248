import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import softleap as sl

X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")
def test_fits_in_threads_reproduce_and_leave_the_main_threads_generators_alone():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def draws(seed):
        post = sl.fit(
            model, (X, X[:, 0]), "gaussian", epochs=10, draws=2, seed=seed, progress=False
        )
        return post.draws["0.weight"]

    def stream():
        return random.random(), np.random.random(), torch.rand(()).item()

    def reseed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    alone, during = [draws(1), draws(2)], []
    reseed()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(draws, seed) for seed in (1, 2)]
        while not all(future.done() for future in futures):
            during.append(stream())
            threading.Event().wait(0.001)
    torch.testing.assert_close([future.result() for future in futures], alone, rtol=0, atol=0)
    reseed()
    assert len(during) > 5 and during == [stream() for _ in during]


@pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")
def test_a_fit_of_tensors_in_a_thread_never_borrows_pythons_generator(monkeypatch):
    seeds = []
    monkeypatch.setattr(random, "seed", seeds.append)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sl.fit, model, (X, X[:, 0]), "gaussian", epochs=2, progress=False).result()
    assert seeds == []
