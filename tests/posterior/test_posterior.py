import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from known_draws import finished, jittered_posterior, jittered_run
from softleap import SpikeSlab
from softleap.fitting.preparation import prepare
from softleap.fitting.run import Report

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0)) + 2
Y = (X[:, 0] > 2).long()


def normalised_net():
    return nn.Sequential(nn.Linear(4, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 2))


def chosen(model, data, likelihood, chains, sparsity=None):
    """A posterior of a one-tensor model with exactly these draws."""
    problem = prepare(model, data, likelihood, prior=SpikeSlab())
    store = problem.new_store(len(chains), len(chains[0]))
    for chain, draws in enumerate(chains):
        store.extend(chain, [torch.tensor(draws)[:, None]])
    return finished(problem, Report(store, "exact", 1.0, sparsity))


def squared_error(output, target):
    return (output[:, 0] - target).square().sum()


def test_weights_are_summarised_within_the_best_chain():
    bad, good = [[-1.0, 0, 0, 5]] * 4, [[0.9, 0, 0, 0], [1.1, 0, 0, 0]] * 2
    good[0] = [0.9, 0.1, 0, 0]
    post = chosen(nn.Linear(4, 1, bias=False), (X, X[:, 0]), squared_error, [bad, good])
    assert post.best_chain == 1
    assert post.draws["weight"].shape == (2, 4, 1, 4)
    assert_close(post.mean()["weight"], torch.tensor([[1, 0.025, 0, 0]]))
    assert_close(post.std()["weight"], post.draws["weight"][1].std(0, correction=0))
    assert post.inclusion()["weight"].tolist() == [[1, 0.25, 0, 0]]
    assert_close(post.sparse_model().weight, torch.tensor([[1.0, 0, 0, 0]]))
    assert post.mean(chain=0)["weight"].tolist() == [bad[0]]
    with pytest.raises(IndexError, match="no chain 2"):
        post.std(chain=2)


def test_sparse_model_is_a_draw_when_the_masked_mean_fits_badly():
    """Either of two equal features will do, so neither is included in most draws."""
    x = X[:, :1].expand(-1, 4)
    post = chosen(nn.Linear(4, 1, bias=False), (x, x[:, 0]), squared_error, [torch.eye(4).tolist()])
    assert sorted(post.sparse_model().weight[0].tolist()) == [0, 0, 0, 1]


def test_dropping_an_off_centre_feature_adjusts_the_bias():
    x = X + torch.tensor([0, 2000, 0, 0])
    problem = prepare(nn.Linear(4, 1), (x, X[:, 0]), "gaussian", prior=SpikeSlab())
    store = problem.new_store(1, 4)
    weights = torch.tensor([[0.9, 0.4, 0, 0], [0.9, 0, 0, 0], [1.1, 0, 0, 0], [1.1, 0, 0, 0]])
    store.extend(0, [weights[:, None], torch.zeros(4, 1)])
    post = finished(problem, Report(store, "exact", 1.0))
    model = post.sparse_model()
    assert_close(model.weight[0], post.mean()["weight"][0] * torch.tensor([1, 0, 0, 0]))
    assert_close(model(x).mean(), X[:, 0].mean(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def test_sparse_model_meets_the_sparsity_and_is_a_plain_module(sparsity):
    post = jittered_posterior(normalised_net(), (X, Y), "categorical", sparsity=sparsity)
    for chain in (0, 1):
        model = post.sparse_model(chain)
        weights = torch.cat([model[0].weight.flatten(), model[3].weight.flatten()])
        assert sparsity <= (weights == 0).double().mean() < sparsity + 0.02
    assert not model.training and model[1].track_running_stats and model[1].momentum == 0.1
    assert b"softleap" not in pickle.dumps(model)


def test_no_layer_is_pruned_to_nothing():
    problem = prepare(normalised_net(), (X, Y), "categorical", sparsity=0.5)
    store = problem.new_store(1, 10)
    for draw in range(10):  # the first layer is always included, and each of the last's rarely
        weights = [s.value.detach().clone() for s in problem.model.sampled]
        weights[4].view(-1)[torch.arange(40) != draw] = 0
        store.append(0, weights)
    model = finished(problem, Report(store, "minibatch", 0.1, sparsity=0.5)).sparse_model()
    assert model[3].weight.count_nonzero() == 1 and model[0].weight.count_nonzero() == 59


def test_each_draw_mean_and_sparse_model_has_its_own_batch_norm_statistics():
    post = jittered_posterior(normalised_net(), (X, Y), "categorical", sparsity=0.5, spread=0.5)
    draws = [{name: post.draws[name][chain, 3] for name in post.draws} for chain in (0, 1)]
    for state in (*draws, post.mean(), post.sparse_model().state_dict()):
        hidden = X @ state["0.weight"].T + state["0.bias"]
        assert_close(state["1.running_mean"], hidden.mean(0))
        assert_close(state["1.running_var"], hidden.var(0))


def test_frozen_and_tied_parameters():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].requires_grad_(False).running_mean.fill_(5)
    model[2].weight = model[1].weight
    post = jittered_posterior(model, (X, Y), "categorical", SpikeSlab())
    assert torch.equal(post.draws["2.weight"], post.draws["1.weight"])
    assert (post.draws["0.weight"] == 1).all() and not post.std()["0.weight"].any()
    sparse = post.sparse_model()
    assert sparse[2].weight is sparse[1].weight and (sparse[0].running_mean == 5).all()
    model.load_state_dict(post.mean())
    assert_close(model[2].weight, post.draws["1.weight"][post.best_chain].mean(0))


def test_what_is_handed_out_is_a_copy():
    post = jittered_posterior(
        normalised_net(), (X, Y), "categorical", SpikeSlab(), chains=1, draws=1
    )
    before = post.predict(X).mean, post.sparse_model()(X)
    for tensors in (post.draws, post.mean(), post.sparse_model().state_dict()):
        for tensor in tensors.values():
            tensor.zero_()
    assert_close((post.predict(X).mean, post.sparse_model()(X)), before)


def test_sparse_model_says_what_to_pass():
    with pytest.raises(ValueError, match=r"sparsity=0\.9 or prior=SpikeSlab"):
        jittered_posterior(nn.Linear(4, 2), (X, Y), "categorical").sparse_model()


def regression(interrupted=False, **choices):
    problem = prepare(nn.Linear(4, 1), (X, X[:, 0]), "gaussian", prior=SpikeSlab())
    run = jittered_run(problem, **{"draws": 300, "zeros": 0.0, **choices})
    return finished(problem, run, interrupted=interrupted)


def test_summary_of_independent_draws():
    summary = regression(acceptance=[0.8, 0.9], divergences=[0, 1]).summary()
    assert summary.rhat < 1.03 and summary.ess > 300 and not summary.warnings
    assert "0.80, 0.90" in str(summary) and "approximate" not in str(summary)


def test_summary_of_a_minibatch_run():
    summary = regression(method="minibatch", temperature=0.1, zeros=0.5, draws=5).summary()
    assert summary.zeros == {"weight": 0.5, "bias": 0}
    assert "approximate" in str(summary) and "0.1 (cold" in str(summary)


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"acceptance": [0.8, 0.0]}, "Chains [1] accepted under"),
        ({"divergences": [40, 0]}, "40 transitions diverged"),
        ({"interrupted": True}, "interrupted"),
        ({"draws": 3}, "no telling"),
        ({"zeros": 0.5, "chains": 8}, "chains disagree"),
        ({"method": "minibatch", "zeros": 0.5, "chains": 8}, "may understate"),
        ({"method": "minibatch", "spread": 9.0, "draws": 2}, "no better than a constant"),
    ],
)
def test_summary_warns_in_plain_words(choices, words):
    assert words in " ".join(regression(**choices).summary().warnings)


def test_to_arviz():
    post = regression()
    tree = post.to_arviz()
    assert (tree.posterior["weight"].values == post.draws["weight"].numpy()).all()
    assert tree.posterior["noise"].dims == ("chain", "draw")
    assert tree.predictions["prediction"].shape[:2] == (2, 300)


def test_plot_shows_the_posteriors_own_figures(tmp_path):
    post = regression(zeros=0.5, traces={"nll": torch.arange(10.0).view(2, 5)})
    loss, _, zeros, reliability = post.plot((X, X[:, 0]), path=tmp_path / "plot.png").axes
    assert loss.lines[1].get_ydata().tolist() == [5, 6, 7, 8, 9]
    assert [bar.get_width() for bar in zeros.patches] == [50]
    assert (
        reliability.collections[0].get_offsets()[-1, 1] == post.evaluate((X, X[:, 0]))["coverage"]
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_posterior_lets_go_of_the_training_data_and_can_pass_between_processes():
    problem = prepare(normalised_net(), (X, Y), "categorical", prior=SpikeSlab())
    post, watched = finished(problem, jittered_run(problem)), weakref.ref(problem)
    del problem
    gc.collect()
    assert watched() is None
    assert_close(pickle.loads(pickle.dumps(post)).predict(X).std, post.predict(X).std)
