"""The sparsity comparison: its rivals, its scores, and the command on made-up images."""

import math

import pytest
import torch
from torch import nn

from bench.paper.data import Split, Splits
from bench.sparsity import __main__ as command
from bench.sparsity import experiment, runs
from bench.sparsity.rivals import train_adam

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

IMAGES = torch.randn(256, 1, 4, 4, generator=torch.Generator().manual_seed(0))
DATA = Split(IMAGES, IMAGES.flatten(1)[:, :3].argmax(1))


def network(dropout=0.0):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 20), nn.ReLU(), nn.Linear(20, 4))


@pytest.mark.parametrize("score", ["magnitude", "lamp"])
def test_pruning_ends_at_its_sparsity_and_learns(score):
    torch.manual_seed(0)
    model = network()
    train_adam(model, DATA, epochs=100, lr=0.03, sparsity=0.9, score=score)
    assert model[1].weight.count_nonzero() + model[3].weight.count_nonzero() == 40
    assert runs.score(runs.predict(model, IMAGES), DATA.labels)["accuracy"] > 0.9


def test_scores():
    found = runs.score(torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]]), torch.tensor([0, 1, 1]))
    wanted = {"accuracy": 2 / 3, "nll": -math.log(0.9 * 0.1 * 0.7) / 3, "ece": (0.8 + 0.3) / 3}
    assert found == pytest.approx(wanted)


def test_the_command_reports_and_never_repeats_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runs, "RESULTS", tmp_path)
    monkeypatch.setattr(runs, "_splits", lambda: Splits(DATA, DATA, DATA))
    monkeypatch.setitem(runs.NETWORKS, "mlp", network)
    monkeypatch.setitem(runs.EPOCHS, "mlp", 1)
    monkeypatch.setattr(experiment, "SEEDS", (0,))
    arguments = ["--networks", "mlp", "--picture", str(tmp_path / "picture.png")]
    command.main(arguments)
    table = capsys.readouterr().out.partition("\nmlp\n")[2]
    assert "| softleap, `sparse_model()` | 99% | 1 |" in table
    assert (tmp_path / "picture.png").exists()
    monkeypatch.setattr(runs.Run, "_train_and_score", None)
    command.main(arguments)
    assert capsys.readouterr().out.endswith(table)
