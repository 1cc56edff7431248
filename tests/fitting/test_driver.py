"""Watching and ending a run, with either sampler."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import softleap as sl

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(400, 5, generator=GENERATOR)
Y = (X[:, 0] + torch.randn(400, generator=GENERATOR) > 0).long()
TRAIN, HELD = (X[:200], Y[:200]), (X[200:], Y[200:])
METHODS = {
    "exact": {"method": "exact", "warmup": 20, "draws": 30, "chains": 2},
    "minibatch": {"epochs": 10, "batch_size": 20, "sparsity": 0.5, "draws": 10},
}
either = pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)


def network(width=4, *middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), *middle, nn.Tanh(), nn.Linear(width, 2))


def fit(model=None, data=TRAIN, likelihood="categorical", **options):
    options = {"seed": 0, "progress": False, "validation": False, **options}
    return sl.fit(model or network(), data, likelihood, **options)


@either
def test_watching_changes_no_draw(options):
    def meddle(progress):
        torch.rand(3)
        progress.posterior().predict(X)

    model = network(4, nn.BatchNorm1d(4), nn.Dropout(0.1))
    watched, plain = fit(model, callback=meddle, **options), fit(model, **options)
    assert_close(dict(watched.draws), dict(plain.draws), rtol=0, atol=0)


@either
def test_held_out_scores_reach_the_callback_bar_summary_plot_and_file(options, capsys, tmp_path):
    seen = []
    post = fit(validation=HELD, callback=seen.append, progress=True, **options)
    steps = [progress.step for progress in seen]
    assert len(steps) >= 10 and steps == sorted(set(steps)) and steps[-1] == seen[0].steps
    assert (seen[0].phase, seen[-1].phase) == ("warm-up", "sampling") and 0 < seen[-1].train_nll < 1
    assert "held-out accuracy=0." in capsys.readouterr().err
    post.save(tmp_path / "p")
    summary = sl.load(tmp_path / "p", network()).summary()
    assert summary.curve["nll"] == [progress.validation["nll"] for progress in seen]
    assert summary.validation == pytest.approx(post.evaluate(HELD)) and summary.held_out == 200
    assert "200 examples: accuracy=" in str(summary) and "nll by step" in str(summary)
    line = post.plot(path=tmp_path / "plot.png").axes[-1].lines[0]
    assert list(line.get_xdata()) == steps


def test_a_share_of_the_rows_is_held_out_and_never_trained_on():
    x, y = torch.eye(60), torch.arange(60) % 2
    options = {"epochs": 200, "temperature": 0, "lr": 0.05, "prior": sl.Flat()}
    post = fit(nn.Linear(60, 2, bias=False), (x, y), validation=0.25, **options)
    assert (post.summary().examples, post.summary().held_out) == (45, 15)
    assert (post.predict(x).mean[range(60), y] > 0.8).sum() == 45


@either
@pytest.mark.parametrize("share", [0.1, 0.8])
def test_stop_gives_the_result_so_far(options, share):
    results = []

    def callback(progress):
        if progress.step >= share * progress.steps:
            results.append(progress.posterior())
            progress.stop()

    post = fit(callback=callback, **options)
    (seen,) = results
    assert_close(post.predict(X).mean, seen.predict(X).mean)
    assert ("no draws" in post.summary().ending) == (share == 0.1)


def test_ctrl_c_before_the_first_draw_gives_the_network_so_far(ctrl_c):
    options = {"sparsity": 0.9, "epochs": 50, "batch_size": 20}
    with pytest.warns(sl.SamplingWarning, match="interrupted: at step 320 of 500.*the network as"):
        post = fit(network(64), callback=lambda p: p.step >= 320 and ctrl_c(), **options)
    model = post.sparse_model()
    zeros = torch.cat([model[0].weight.flatten(), model[2].weight.flatten()]) == 0
    assert (
        post.summary().sparsity == pytest.approx(zeros.double().mean().item()) and zeros.sum() > 380
    )
    assert post.evaluate(HELD)["accuracy"] > 0.65


def test_a_second_ctrl_c_is_obeyed_at_once(ctrl_c):
    seen = []
    fit(callback=lambda p: (ctrl_c(), ctrl_c(), seen.append(p)), **METHODS["minibatch"])
    assert not seen


def test_patience_ends_an_overfitting_run_with_its_best_network(tmp_path):
    options = {"epochs": 100, "batch_size": 20, "lr": 0.03, "temperature": 0, "prior": sl.Flat()}
    options |= {"validation": HELD, "patience": 5, "checkpoint": tmp_path / "c"}
    post = fit(network(64), **options)
    curve = post.summary().curve["nll"]
    assert len(curve) == curve.index(min(curve)) + 6 < 100
    assert post.evaluate(HELD)["nll"] <= min(curve) + 1e-6
    again = fit(network(64), callback=pytest.fail, **options)
    assert_close(again.predict(X).mean, post.predict(X).mean)


def test_patience_waits_for_the_sparsity():
    model = fit(network(64), sparsity=0.9, epochs=40, validation=HELD, patience=1).sparse_model()
    assert model[0].weight.count_nonzero() + model[2].weight.count_nonzero() <= 44


def test_a_callback_that_fails_loses_no_work(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        fit(checkpoint=tmp_path / "c", callback=lambda p: 1 / (p.step - 90), **METHODS["minibatch"])
    stored = sl.load(tmp_path / "c", network())
    assert_close(stored.predict(X).mean, caught.value.posterior.predict(X).mean)


def test_a_likelihood_that_fails_after_sampling_loses_no_draw():
    def fussy(output, y):
        assert torch.is_grad_enabled(), "only for training"
        return nn.functional.cross_entropy(output, y, reduction="sum")

    with pytest.warns(sl.SamplingWarning, match="draws are whole.*only for training"):
        post = fit(likelihood=fussy, **METHODS["minibatch"])
    assert (post.sparse_model()(X).argmax(1) == Y).float().mean() > 0.6
