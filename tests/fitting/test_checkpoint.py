"""A fit that is stopped anywhere resumes to the same bits, and only from its own file."""

import errno
import multiprocessing
import os
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import softleap as sl
from softleap._support import files
from softleap.fitting import checkpoint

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


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def stopping(share):
    return lambda progress: progress.step >= share * progress.steps and progress.stop()


EXACT = {"method": "exact", "epochs": None, "batch_size": None, "warmup": 20, "chains": 2}


@pytest.mark.parametrize(
    ("share", "options"),
    [
        (0.2, {}),
        (0.8, {"sparsity": 0.7}),
        (0.6, {"prior": sl.SpikeSlab()}),
        (0.5, {"chains": 2}),
        (0.7, {"chains": 2, "sparsity": 0.7}),
        (0.4, {"validation": 0.2}),
        (0.3, {"data": Jittered(), "epochs": 3}),
        (0.3, {"data": DataLoader(Jittered(), num_workers=1), "epochs": 2}),
        (0.3, EXACT),
        (0.9, {**EXACT, "prior": sl.SpikeSlab(), "draws": 20}),
    ],
)
def test_it_resumes_to_the_same_bits(tmp_path, share, options):
    whole, before, after = [], [], []
    expected = fit(None, callback=whole.append, **options)
    fit(tmp_path / "fit", callback=lambda p: (before.append(p), stopping(share)(p)), **options)
    # As a script that seeds nothing would: other starting weights, and no seed.
    resumed = fit(tmp_path / "fit", model=network(1), seed=None, callback=after.append, **options)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert after and [p.step for p in before + after] == [p.step for p in whole]


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_resumes_after_a_kill_in_the_middle_of_a_write(tmp_path, monkeypatch, threads):
    threads(1)
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)

    def doom(progress):
        if progress.step == 60:
            os.fsync = lambda _: kill()

    whole, seen = fit(None, sparsity=0.5), []
    assert in_a_child(lambda: fit(tmp_path / "fit", sparsity=0.5, callback=doom)) == -signal.SIGKILL
    resumed = fit(tmp_path / "fit", sparsity=0.5, callback=seen.append)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert [progress.step for progress in seen] == [60, 80, 100]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_a_signal_saves_at_once(tmp_path, threads, ctrl_c, number, code):
    threads(1)

    def signalled():
        fit(tmp_path / "fit", callback=lambda p: p.step == 80 and signal.raise_signal(number))

    assert in_a_child(signalled) == code
    assert "at step 80 of 100" in sl.load(tmp_path / "fit", network()).summary().ending


@pytest.mark.parametrize("options", [{"sparsity": 0.5}, {"chains": 2}, EXACT], ids=str)
@pytest.mark.parametrize("share", [0.2, 0.8, 1])
def test_load_opens_the_result_so_far(tmp_path, options, share):
    returned = fit(tmp_path / "fit", callback=stopping(share), **options)
    loaded = sl.load(tmp_path / "fit", network(1))
    torch.testing.assert_close(dict(loaded.draws), returned, rtol=0, atol=0)
    assert (loaded.summary().ending is None) == (share == 1)


@pytest.mark.parametrize("options", [{"sparsity": 0.5}, {"chains": 2}, EXACT], ids=str)
def test_more_draws_continue_a_finished_fit(tmp_path, options):
    first, seen = fit(tmp_path / "fit", **options)["0.weight"], []
    more = fit(tmp_path / "fit", draws=12, callback=seen.append, **options)["0.weight"]
    assert torch.equal(more[:, :5], first) and len(more[0, 4:].unique(dim=0)) > 2
    assert {progress.phase for progress in seen} == {"sampling"}
    assert torch.equal(fit(tmp_path / "fit", draws=12, **options)["0.weight"], more)


@pytest.mark.parametrize(
    "options", [{"sparsity": 0.5}, {"temperature": 0.01, "chains": 2}], ids=str
)
def test_more_epochs_continue_a_finished_fit(tmp_path, options):
    def nll():
        return sl.load(tmp_path / "fit", network()).evaluate((X, Y))["nll"]

    fit(tmp_path / "fit", epochs=2, lr=1e-3, **options)
    short, seen = nll(), []
    fit(tmp_path / "fit", epochs=30, lr=1e-3, callback=seen.append, **options)
    assert len(seen) == 28 * options.get("chains", 1) and nll() < short - 0.2


def test_a_full_disk_costs_a_warning_and_not_the_fit(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(sl.SamplingWarning, match="could not be saved.*No space"):
        torch.testing.assert_close(fit(tmp_path / "fit"), fit(None), rtol=0, atol=0)


def quantile(level):
    return lambda output, y: torch.maximum(level * (y - output), (level - 1) * (y - output)).sum()


class Functional(nn.Module):
    def __init__(self, activation=torch.relu, rate=0.1):
        super().__init__()
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, 2)
        self.activation, self.rate = activation, rate

    def forward(self, x):
        hidden = self.activation(self.first(x))
        return self.last(nn.functional.dropout(hidden, self.rate, self.training))


@pytest.mark.parametrize(
    ("model", "level"), [({}, 0.9), ({"activation": torch.tanh}, 0.1), ({"rate": 0.2}, 0.1)]
)
def test_what_the_model_and_loss_compute_belongs_to_the_fit(tmp_path, model, level):
    def run(model, level):
        return sl.fit(
            model, (X, Y), quantile(level), epochs=2, checkpoint=tmp_path / "fit", progress=False
        )

    first = run(Functional(), 0.1)
    with pytest.raises(ValueError, match=r"another fit.*computed something else"):
        run(Functional(**model), level)
    assert torch.equal(run(Functional(), 0.1).draws["last.bias"], first.draws["last.bias"])


def test_a_lucky_random_start_is_not_taken_for_a_trained_one(tmp_path):
    weights = []
    for seed in range(30):
        torch.manual_seed(seed)
        draws = fit(tmp_path / "fit", (X[:, :3], X[:, 0] / 2), nn.Linear(3, 1), seed=None, epochs=1)
        weights.append(draws["weight"])
    assert all(torch.equal(weight, weights[0]) for weight in weights)


def test_a_finished_fit_is_not_repeated(tmp_path):
    first = fit(tmp_path / "fit", epochs=1)
    again = fit(tmp_path / "fit", epochs=1, callback=pytest.fail)
    torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"draws": 2}, "draws is 5, not 2"),
        ({"seed": 1}, "seed is 0, not 1"),
        ({"data": (X, -Y)}, "data"),
        ({"sample_weight": X[:, 0].abs()}, "weights"),
        ({"validation": (X, Y)}, "validation"),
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


def test_a_backbone_belongs_to_the_fit_and_its_fresh_head_does_not(tmp_path):
    def model(head_seed, gain=1.0):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
        backbone[2].weight.data += 0.1 * gain * torch.randn(32, 1) * torch.randn(32)
        torch.manual_seed(head_seed)
        return nn.Sequential(backbone, nn.Linear(32, 2))

    whole = fit(None, model=model(1), method="minibatch")
    fit(tmp_path / "fit", model=model(1), callback=stopping(0.5))
    with pytest.raises(ValueError, match="trained starting weights"):
        fit(tmp_path / "fit", model=model(1, gain=1.1))
    torch.testing.assert_close(fit(tmp_path / "fit", model=model(2)), whole, rtol=0, atol=0)


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    path = tmp_path / "fit"
    fit(path, epochs=1)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="truncated"):
        fit(path, epochs=1)
    files.write(path, "checkpoint", 3, {}, {})
    with pytest.raises(ValueError, match="upgrade"):
        fit(path, epochs=1)


class Masked(nn.Linear):
    def __init__(self, mask):
        super().__init__(4, 2)
        self.register_buffer("mask", mask)

    def forward(self, x):
        return super().forward(x * self.mask.flatten()[-4:])


@pytest.mark.parametrize("size", [4, 1000])
def test_another_buffer_makes_another_fit(tmp_path, size):
    fit(tmp_path / "fit", model=Masked(torch.ones(size)))
    with pytest.raises(ValueError, match=r"another fit.*buffers"):
        fit(tmp_path / "fit", model=Masked(1.0 * (torch.arange(size) < size - 1)))


@pytest.mark.parametrize(
    "model",
    [
        lambda: Masked(torch.randn(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    ],
)
def test_random_buffers_come_back_from_the_file(tmp_path, model):
    torch.testing.assert_close(*(fit(tmp_path / "fit", model=model()) for _ in range(2)))


def test_any_changed_target_of_unequal_sequences_makes_another_fit(tmp_path):
    def run(changed):
        rows = [(X[: 1 + row // 1000], Y[row % 200] + (row == changed)) for row in range(1100)]
        loader = DataLoader(rows, batch_sampler=torch.arange(1100).split(100))
        model = nn.Sequential(nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten(), nn.Linear(4, 2))
        fit(tmp_path / "fit", loader, model, batch_size=None, epochs=2)

    run(None)
    with pytest.raises(ValueError, match="its data"):
        run(1)


def test_an_exit_from_the_callback_saves(tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path / "fit", callback=lambda p: p.step == 80 and sys.exit())
    assert "at step 80 of 100" in sl.load(tmp_path / "fit", network()).summary().ending


def test_a_failure_to_read_the_data_keeps_the_result_so_far():
    class Vanishing(Jittered):
        is_gone = False

        def __getitem__(self, row):
            if self.is_gone:
                raise OSError("the disk is gone")
            return super().__getitem__(row)

    data = Vanishing()
    with pytest.raises(OSError, match="gone") as caught:
        fit(None, data, callback=lambda p: setattr(data, "is_gone", p.step >= 80), validation=False)
    assert "at step 80 of 100" in caught.value.posterior.summary().ending
