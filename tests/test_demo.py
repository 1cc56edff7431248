import re

from softleap import demo


def test_a_shortened_demo_learns_and_reports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (x, y), test = demo.digits()
    monkeypatch.setattr(demo, "digits", lambda: ((x[:400], y[:400]), test))
    demo.main(epochs=10, draws=8)
    printed = capsys.readouterr().out
    accuracies = [float(value) for value in re.findall(r"accuracy ([\d.]+)%", printed)]
    assert len(accuracies) == 6 and min(accuracies) > 70
    assert accuracies[5] == accuracies[3]  # compressing changes no answer
    assert re.search(r"acceptance rate (0\.[5-9]|1\.0)", printed)
    assert len(re.findall(r"\dx faster", printed)) == 4
    assert float(re.search(r"([\d.]+)x smaller", printed.splitlines()[-1])[1]) > 5
    assert "sparse_model(), 1,894 weights" in printed
    assert (tmp_path / demo.PLOT).stat().st_size > 10_000
