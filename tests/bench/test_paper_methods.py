import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.paper.data import Split, Splits
from bench.paper.job import CURVE_POINTS, Job, Monitor
from bench.paper.methods import METHODS, trainer
from bench.paper.methods.metropolis import metropolis_chain, mmse_estimate
from bench.paper.methods.objective import FORWARD_PASSES_PER_GRADIENT, Objective
from bench.paper.networks import cnn_1
from bench.paper.runs import Run, execute


def job_for(splits, epochs, model=None):
    torch.manual_seed(0)
    model = model or torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    return Job(model, splits.train, epochs, 16, 0, Monitor(model, splits))


def require_packages(method):
    if METHODS[method][0] == "swarm":
        pytest.importorskip("mealpy")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_spends_the_same_budget(stripes, method):
    require_packages(method)
    job, passes = job_for(stripes, epochs=100), []

    def count(_, inputs):
        passes.append(
            len(inputs[0]) / (1 if torch.is_grad_enabled() else FORWARD_PASSES_PER_GRADIENT)
        )

    job.model.register_forward_pre_hook(count)
    trainer(method)(job)
    # Curves and final BatchNorm statistics take a few evaluations more.
    assert sum(passes) / len(stripes.train.labels) == pytest.approx(job.epochs, rel=0.1)
    assert len(job.monitor.curve) >= 4
    assert job.monitor.curve[-1]["progress"] == 1


@pytest.mark.parametrize(
    "method",
    ["adam", "adam-cosine", "adamax", "sgd", "ihl-adam", "fit", "whale", "dragonfly", "salp-swarm"],
)
def test_methods_learn_a_small_easy_problem(stripes, method):
    require_packages(method)
    trained = trainer(method)(job_for(stripes, epochs=100))
    guesses = trained.probabilities(stripes.test.images).argmax(1)
    assert (guesses == stripes.test.labels).float().mean() >= 0.9


@pytest.mark.parametrize("random_walk", [False, True])
def test_metropolis_samples_its_target(random_walk):
    torch.manual_seed(0)
    chain = metropolis_chain(
        lambda w: float((w - 2).square() / 2), torch.zeros(1), 2.5, random_walk
    )
    draws = np.array([float(draw) for draw, _ in itertools.islice(chain, 100, 8100)])
    for values, expected in ((draws, 2), ((draws - 2) ** 2, 1)):
        batches = values.reshape(40, -1).mean(1)
        assert abs(batches.mean() - expected) < 4 * batches.std(ddof=1) / math.sqrt(len(batches))


def test_the_estimate_is_the_mean_after_burn_in(stripes):
    objective = Objective(job_for(stripes, epochs=1))
    chain = ((torch.full((130,), float(index)), index % 3 == 0) for index in itertools.count())
    trained = mmse_estimate(objective, chain, length=8)
    assert objective.weights().unique().tolist() == [5.5]
    assert trained.notes["acceptance"] == 0.25


def test_a_candidate_predicts_as_it_was_scored(stripes):
    """Its BatchNorm statistics must be its own, and not the last candidate's."""
    objective = Objective(job_for(stripes, epochs=1, model=cnn_1((1, 8, 8), 2)))
    weights = objective.weights()
    score = objective(weights)
    objective(5 * weights + 1)
    trained = objective.finish(weights)
    assert torch.equal(objective.weights(), weights)
    errors = trained.probabilities(stripes.train.images) - torch.eye(2)[stripes.train.labels]
    assert float(errors.square().sum() / 2) == pytest.approx(score, rel=0.01)


def test_the_decay_control_decays_only_when_the_order_falls(stripes):
    control = trainer("adam-implied-decay")
    adam = trainer("adam")(job_for(stripes, epochs=20))
    level = control(job_for(stripes, epochs=20), order=1.0)
    torch.testing.assert_close(level.model.state_dict(), adam.model.state_dict())
    assert control(job_for(stripes, epochs=20), order="cost").notes["final_lr_share"] < 0.9


def test_a_stronger_penalty_gives_a_smaller_norm(stripes):
    runs = [Run("mlp", "adam", 0, 4, 16, {"scale": scale}) for scale in (0.1, 1000)]
    strong, weak = (execute(run, stripes).record["l1"] for run in runs)
    assert strong < 0.8 * weak


def test_recording_the_curve_does_not_change_the_training(stripes, monkeypatch):
    run = Run("cnn_1", "adam", 0, 4, 16)
    watched = execute(run, stripes)
    monkeypatch.setattr(Monitor, "record", lambda *_: None)
    assert torch.equal(execute(run, stripes).probabilities, watched.probabilities)
    assert len(watched.record["curve"]) == CURVE_POINTS


def test_the_literal_sampler_loses_nothing_by_skipping_gradients(stripes, monkeypatch):
    thrifty = trainer("ns-hmc-literal")(job_for(stripes, epochs=10))
    always = SimpleNamespace(set_grad_enabled=lambda _: torch.enable_grad(), Tensor=torch.Tensor)
    monkeypatch.setattr("bench.paper.methods.literal.torch", always)
    lavish = trainer("ns-hmc-literal")(job_for(stripes, epochs=10))
    assert thrifty.notes["acceptance"] > 0
    assert torch.equal(thrifty.model[1].weight, lavish.model[1].weight)


def test_the_curve_of_a_model_that_keeps_no_batch_norm_statistics(stripes):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(64, 2))
    shifted = Splits(*(Split(100 + 50 * images, labels) for images, labels in stripes))
    job = job_for(shifted, epochs=1, model=model)
    model[0].track_running_stats = False  # as while `fit` trains
    job.monitor.record(model, 1.0)
    assert job.monitor.curve[0]["held_out_loss"] < 2
