"""The quality comparison: its fairness, its scores, and its report on a made-up task."""

import pytest
import torch

from bench.quality import ours, report, rivals, runs, scores, tasks
from bench.quality.networks import mlp
from softleap.data.opening import open_source

X = torch.randn(1300, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def task(tmp_path, monkeypatch):
    for module in (ours, runs, tasks):
        monkeypatch.setattr(module, "RESULTS", tmp_path)
    for rival in ("ivon", "laplace"):  # their packages are benchmark extras
        monkeypatch.setattr(rivals, rival, lambda m, t, s, *_: rivals.adamw(m, t, s, 0.01, 5))
    return tasks.Task("toy", "", lambda: (X, X[:, :3].argmax(1)), lambda: mlp(4, 32, 3), 300, 20)


def test_a_third_of_the_tasks_are_set_aside():
    assert 3 * sum(task.set_aside for task in tasks.TASKS.values()) >= len(tasks.TASKS) >= 14


def test_fit_holds_out_the_rows_that_the_rivals_do(task):
    split = task.split(1)
    _, held = open_source(ours.joined(split, 1), keep=True).split(0.1, 1)
    inputs = next(iter(held.first(30).values()))
    assert torch.equal(inputs.unique(dim=0), split.held_out[0].unique(dim=0))


def test_calibration_undoes_overconfidence():
    logits = 2 * torch.randn(1, 4000, 3)
    labels = torch.multinomial(logits[0].softmax(1), 1)[:, 0]
    pool = scores.calibrated(3 * logits, 3 * logits, labels)
    # The factor has a standard error of about 3% on these rows.
    assert float(pool.outputs.norm() / logits.norm()) == pytest.approx(1, abs=0.09)


def test_the_report_has_every_method_and_repeats_no_run(task, capsys):
    first = report.tables({task: report.measure(task, 1, 1)})
    assert "toy, softleap sparse" in capsys.readouterr().out
    assert all(name in first for name in (*report.PRUNERS, *report.EQUAL_TIME, "four chains"))
    assert report.tables({task: report.measure(task, 1, 1)}) == first
    assert " s\n" not in capsys.readouterr().out
