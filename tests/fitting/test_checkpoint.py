"""A fit that is stopped anywhere resumes to the same bits, and only from its own file."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import softleap as sl
from softleap._support import files
from softleap.fitting import checkpoint
from softleap.fitting.minibatch.chain import Chain

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :2].sin()


class Jittered(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(4), Y[row]


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2))


def fit(path, data=(X, Y), model=None, **options):
    options = {"epochs": 5, "batch_size": 10, "draws": 5, "seed": 0, "progress": False, **options}
    posterior = sl.fit(model or network(), data, "gaussian", checkpoint=path, **options)
    return dict(posterior.draws)


def stop_at(patch, block, stop):
    """Calls ``stop`` after that many blocks, and returns the list of those that were run."""
    advance, done = Chain.advance, []

    def counted(chain, store):
        nll = advance(chain, store)
        if len(done) == block:
            stop()
        done.append(chain.step)
        return nll

    patch.setattr(Chain, "advance", counted)
    return done


def crash():
    raise OSError("the power went")


@pytest.fixture(autouse=True)
def save_after_every_block(monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)


@pytest.mark.parametrize(
    ("block", "options"),
    [
        (1, {}),
        (3, {"sparsity": 0.7}),
        (2, {"prior": sl.SpikeSlab()}),
        (4, {"chains": 2}),
        (6, {"chains": 2, "sparsity": 0.7}),
        (1, {"data": Jittered(), "epochs": 3}),
        (1, {"data": DataLoader(Jittered(), num_workers=1), "epochs": 2}),
    ],
)
def test_it_resumes_to_the_same_bits(tmp_path, monkeypatch, block, options):
    whole = fit(None, **options)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        stop_at(patch, block, crash)
        fit(tmp_path / "fit", **options)
    done = stop_at(monkeypatch, None, crash)
    # As a script that seeds nothing would: other starting weights, and no seed.
    resumed = fit(tmp_path / "fit", model=network(seed=1), seed=None, **options)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert done[0] == (block % 4 + 1) * 32 or done[0] == 20 * options.get("epochs", 5)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_resumes_after_a_kill_in_the_middle_of_a_write(tmp_path, monkeypatch, threads):
    threads(1)
    whole = fit(None, sparsity=0.5)

    def kill_at_the_next_write():
        monkeypatch.setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))

    def doomed():
        stop_at(monkeypatch, 2, kill_at_the_next_write)
        fit(tmp_path / "fit", sparsity=0.5)

    child = multiprocessing.get_context("fork").Process(target=doomed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    done = stop_at(monkeypatch, None, crash)
    torch.testing.assert_close(fit(tmp_path / "fit", sparsity=0.5), whole, rtol=0, atol=0)
    assert done == [96, 100]


def test_a_finished_fit_is_not_repeated(tmp_path, monkeypatch):
    first = fit(tmp_path / "fit", epochs=1)
    stop_at(monkeypatch, 0, crash)
    torch.testing.assert_close(fit(tmp_path / "fit", epochs=1), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"epochs": 2}, "epochs is 1, not 2"),
        ({"seed": 1}, "seed is 0, not 1"),
        ({"data": (X, -Y)}, "data"),
        ({"prior": sl.Normal(1)}, "priors"),
        ({"model": nn.Linear(4, 2)}, "model"),
    ],
)
def test_another_fits_file_is_refused_and_left_alone(tmp_path, change, cause):
    fit(tmp_path / "fit", epochs=1)
    before = (tmp_path / "fit").read_bytes()
    with pytest.raises(ValueError, match=f"another fit.*{cause}"):
        fit(tmp_path / "fit", **{"epochs": 1, **change})
    assert (tmp_path / "fit").read_bytes() == before


def test_other_trained_weights_are_another_fit(tmp_path):
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = 0.6 * torch.eye(2, 4)
    fit(tmp_path / "fit", model=model, epochs=1)
    model.weight.data *= 1.1
    with pytest.raises(ValueError, match="trained starting weights"):
        fit(tmp_path / "fit", model=model, epochs=1)


def test_a_backbone_belongs_to_the_fit_and_its_fresh_head_does_not(tmp_path, monkeypatch):
    def model(head_seed, gain=1.0):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
        backbone[2].weight.data += 0.1 * gain * torch.randn(32, 1) * torch.randn(32)
        torch.manual_seed(head_seed)
        return nn.Sequential(backbone, nn.Linear(32, 2))

    whole = fit(None, model=model(1), method="minibatch")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        stop_at(patch, 2, crash)
        fit(tmp_path / "fit", model=model(1))
    with pytest.raises(ValueError, match="trained starting weights"):
        fit(tmp_path / "fit", model=model(1, gain=1.1))
    torch.testing.assert_close(fit(tmp_path / "fit", model=model(2)), whole, rtol=0, atol=0)


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    path = tmp_path / "fit"
    fit(path, epochs=1)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="truncated"):
        fit(path, epochs=1)
    files.write(path, "checkpoint", 2, {}, {})
    with pytest.raises(ValueError, match="upgrade"):
        fit(path, epochs=1)
