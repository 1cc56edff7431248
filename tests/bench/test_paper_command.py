import json

import pytest
import torch

from bench.paper import runs
from bench.paper.__main__ import main
from bench.paper.published import published
from bench.paper.report import markdown, measure
from bench.paper.runs import Result, Run, result_of


@pytest.fixture
def executed(monkeypatch):
    """The methods of the runs that were really executed."""
    methods, execute = [], runs.execute

    def counted(run, splits):
        methods.append(run.method)
        return execute(run, splits)

    monkeypatch.setattr(runs, "execute", counted)
    return methods


def test_an_interrupted_table_resumes(idx_folder, tmp_path, executed, monkeypatch, capsys):
    command = f"table8 --network cnn_1 --epochs 1 --methods adam sgd --results {tmp_path}".split()
    command += ["--data", str(idx_folder)]

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bench.paper.methods.gradient.sgd", interrupt)
        main(command)
    main(command)
    assert executed == ["adam", "sgd", "sgd"]
    table = json.loads((tmp_path / "table8-cnn_1.json").read_text())
    assert (table["budget"]["epochs"], table["budget"]["train_images"]) == (1, 64)
    assert [row["paper"]["accuracy"] for row in table["rows"]] == [0.90, 0.88]
    assert (
        f"| sgd | {100 * table['rows'][1]['runs'][0]['accuracy']:.2f} |" in capsys.readouterr().out
    )
    assert (tmp_path / "table8-cnn_1.png").stat().st_size > 1000


def test_other_settings_or_data_are_not_served_an_old_result(stripes, tmp_path, executed):
    run = Run("mlp", "adam", 0, 1, 64)
    first = result_of(run, stripes, tmp_path)
    assert result_of(run, stripes, tmp_path).record == first.record
    assert len(executed) == 1
    result_of(Run("mlp", "adam", 0, 2, 64), stripes, tmp_path)
    result_of(Run("mlp", "adam", 0, 1, 64, {"lr": 0.1}), stripes, tmp_path)
    flipped = stripes.train._replace(images=stripes.train.images.flip(2))
    result_of(run, stripes._replace(train=flipped), tmp_path)
    assert len(executed) == 4


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("table7", "needs --data"),
        ("table7 --data no-such-folder", "no-such-folder is not a folder"),
        ("table8 --epochs 0", "positive whole number"),
    ],
)
def test_bad_commands_are_explained(command, cause, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    assert cause in capsys.readouterr().err


def test_time_to_adams_final_accuracy():
    def result(*accuracies):
        curve = [
            {"progress": step / 3, "seconds": 10.0 * step, "held_out_accuracy": accuracy}
            for step, accuracy in enumerate(accuracies, 1)
        ]
        return Result(None, {"curve": curve}, torch.tensor([[0.9, 0.1], [0.6, 0.4]]))

    labels, adam = torch.tensor([0, 1]), result(0.5, 0.7, 0.8)
    fast, slow = (measure(r, labels, adam) for r in (result(0.7, 0.8, 0.9), result(0, 0, 0.79)))
    assert (fast["seconds_to_adam"], fast["accuracy"], fast["sensitivity"]) == (20, 0.5, 0)
    assert "seconds_to_adam" not in slow
    assert "| 20 (1 of 2) |" in markdown([{"label": "x", "paper": {}, "runs": [slow, fast]}])


def test_rows_that_the_paper_lacks_have_no_figures():
    assert published("table5", "cnn_1", "adam λ=0.01")["l0"] == 191_229
    assert published("table8", "cnn_1", "ihl-adam") == {}


def test_seeds_give_a_mean_and_a_standard_deviation():
    seeds = [{"accuracy": 0.8, "l0": 1000}, {"accuracy": 0.9, "l0": 1010}]
    table = markdown([{"label": "x", "paper": {"accuracy": 0.92}, "runs": seeds}])
    assert table.endswith("| x | 85.00 ± 7.07 | 1,005 ± 7 | 92 |")
