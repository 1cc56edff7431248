import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from known_draws import jittered_posterior
from softleap import fit, load
from softleap._support import files

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def network(activation=nn.ReLU, width=8, outputs=2):
    layers = nn.Linear(4, 4), nn.Linear(4, width), nn.BatchNorm1d(width), activation()
    model = nn.Sequential(*layers, nn.Linear(width, outputs))
    model[0].requires_grad_(False).load_state_dict({"weight": X[:4], "bias": X[4]})
    return model


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "posterior.safetensors"
    jittered_posterior(network(), (X, Y), "categorical", draws=2).save(path)
    return path


@pytest.mark.parametrize(
    ("likelihood", "y", "dtype"),
    [("categorical", Y, torch.float32), ("gaussian", 50 * X[:, :2] + 9, torch.float64)],
)
def test_round_trip_into_a_fresh_model(tmp_path, likelihood, y, dtype):
    traces = {"nll": torch.rand(2, 5)}
    post = jittered_posterior(network().to(dtype), (X, y), likelihood, sparsity=0.5, traces=traces)
    post.save(tmp_path / "p")
    fresh = network()
    before = {name: value.clone() for name, value in fresh.state_dict().items()}
    loaded = load(tmp_path / "p", fresh)
    (tmp_path / "p").write_bytes(b"")  # nothing may still depend on the file
    for part in (
        lambda p: dict(p.draws),
        lambda p: p.mean(),
        lambda p: p.sparse_model().state_dict(),
        lambda p: p.predict(X).std,
        lambda p: p.evaluate((X, y)),
    ):
        assert_close(part(loaded), part(post), rtol=0, atol=0)
    assert str(loaded.summary()) == str(post.summary())
    assert_close(fresh.state_dict(), before, rtol=0, atol=0)


def test_sparse_draws_are_small_on_disk(tmp_path):
    post = jittered_posterior(
        nn.Linear(4000, 2), (X.repeat(1, 1000), Y), "categorical", sparsity=0.95, draws=50
    )
    post.save(tmp_path / "p")
    assert (tmp_path / "p").stat().st_size < post.draws["weight"].nbytes / 8


def test_a_callable_likelihood_is_passed_again(tmp_path):
    nll = nn.CrossEntropyLoss(reduction="sum")
    post = jittered_posterior(network(), (X, Y), nll, draws=2)
    post.save(tmp_path / "p")
    assert load(tmp_path / "p", network(), likelihood=nll).evaluate((X, Y)) == post.evaluate((X, Y))
    with pytest.raises(ValueError, match="likelihood=f"):
        load(tmp_path / "p", network()).evaluate((X, Y))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (network(width=9), r"1.weight has shape \(9, 4\), not \(8, 4\)"),
        (network()[:4], "it has no 4.weight"),
        (network().append(nn.Linear(2, 2)), "the posterior has no 5.weight"),
        (network(nn.Tanh), "computes something else"),
    ],
)
def test_the_wrong_model(saved, model, cause):
    with pytest.raises(ValueError, match=f"not the model that was fitted.*{cause}"):
        load(saved, model)


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_a_truncated_file(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        load(saved, network())


def test_other_files(saved):
    tensors, header = files.read(saved, "posterior", 2)
    files.write(saved, "posterior", 3, tensors, header)
    with pytest.raises(ValueError, match="version 3, newer"):
        load(saved, network())
    del tensors["draws/values/1.bias"]
    files.write(saved, "posterior", 2, tensors, header)
    with pytest.raises(ValueError, match=r"damaged.*1\.bias"):
        load(saved, network())
    safetensors.torch.save_file(network().state_dict(), saved)
    with pytest.raises(ValueError, match="not a softleap posterior"):
        load(saved, network())


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    before, post = saved.read_bytes(), load(saved, network())

    def disk_full(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(safetensors.torch, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        post.save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_saving_again_keeps_the_permissions(saved):
    saved.chmod(0o640)
    mode = saved.stat().st_mode
    load(saved, network()).save(saved)
    assert saved.stat().st_mode == mode


def test_a_mount_without_permissions_keeps_the_file(saved, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    load(saved, network()).save(saved.with_name("again"))
    assert load(saved.with_name("again"), network()).summary().draws == 2


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_file_and_its_folder_reach_the_disk_and_nothing_stays_mapped(saved, monkeypatch):
    post, synced = load(saved, network()), []
    assert str(saved) not in Path("/proc/self/maps").read_text()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    post.save(saved)
    assert synced == [saved.stat().st_ino, saved.parent.stat().st_ino]


@pytest.mark.parametrize("place", [0.1, 0.7, 0.99])
def test_any_changed_byte_is_noticed(saved, place):
    content = bytearray(saved.read_bytes())
    content[int(place * len(content))] ^= 1
    saved.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        load(saved, network())


def test_the_file_of_a_close_fit_holds_no_training_target(tmp_path):
    y = 100 + X[4:, 0]  # the file's made-up inputs happen to be the first rows
    post = fit(nn.Linear(4, 1), (X[4:], y), "gaussian", 1e-4, draws=20, seed=0, progress=False)
    post.save(tmp_path / "p")
    stored = torch.cat(
        [t.flatten().double() for t in safetensors.torch.load_file(tmp_path / "p").values()]
    )
    near = ((stored[:, None] - y).abs() < 1e-3).any(0)
    assert near.sum() <= 1  # the bias may be near one
    assert load(tmp_path / "p", nn.Linear(4, 1)).summary().rhat == pytest.approx(
        post.summary().rhat, rel=1e-3
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4, 4, dtype=torch.complex64).conj(),
        lambda: torch.randn(4, 4).relu().to_sparse(),
        lambda: torch.randn(4, 4).relu().to_sparse_csr(),
    ],
)
def test_complex_and_sparse_buffers_make_the_round_trip(tmp_path, make):
    class Mixing(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("mix", make())

        def forward(self, x):
            return super().forward((self.mix @ x.T.to(self.mix.dtype)).T.abs())

    post = fit(Mixing(), (X, Y), "categorical", epochs=2, checkpoint=tmp_path / "c", progress=False)
    post.save(tmp_path / "p")
    for name in "pc":
        assert_close(load(tmp_path / name, Mixing()).predict(X).mean, post.predict(X).mean)
