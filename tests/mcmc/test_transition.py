"""The transition engine on batched chains: its mechanics, and its exactness for every prior."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

import softleap as sl
from oracles import assert_means_agree, quadrature
from softleap.kernels.network import Dense, Network, Rows
from softleap.mcmc.geometry import Block, initial_state
from softleap.mcmc.hyperparameters import draw_noise
from softleap.mcmc.native import NativeTarget, NativeTrajectory
from softleap.mcmc.trajectory import Leap, Readout
from softleap.mcmc.transition import Chains, Settings


class Regression:
    """Each chain has its own linear regression: x is (chains, rows, d), y is (chains, rows)."""

    grad_scale = 1.0

    def __init__(self, x, y):
        self.x, self.y = torch.as_tensor(x), torch.as_tensor(y)
        self.weight = torch.zeros(len(x), x.shape[2], dtype=torch.float64)
        self.term_weights = np.full((len(x), 1), 0.5)

    def evaluate(self):
        residuals = (self.x @ self.weight[..., None])[..., 0] - self.y
        pull = 2 * torch.from_numpy(self.term_weights) * residuals
        return residuals.square().sum(1, keepdim=True), [(pull[:, None] @ self.x)[:, 0]]

    def gradient(self):
        return self.evaluate()[1]

    def chains(self, prior, **settings):
        state = {**initial_state(self.weight), "anchor": torch.zeros_like(self.weight)}
        block = Block("weight", self.weight, prior, 1.0, state)
        return Chains([block], Settings(**settings), seed=0, count=len(self.x))


CENTRES, SPREADS = np.array([0.0, 0.8, -2.0]), np.array([2.0, 0.5, 0.3])


def separable(chains):
    """Three independent weights with Gaussian likelihoods."""
    x = np.tile(np.diag(1 / SPREADS), (chains, 1, 1))
    return Regression(x, np.tile(CENTRES / SPREADS, (chains, 1)))


class NativeSeparable(NativeTarget):
    def __init__(self, chains):
        self.weight, plain = torch.zeros(chains, 3), separable(1)
        rows = Rows("gaussian", plain.x[0], plain.y.T)
        super().__init__(Network([Dense(3, 1, 0)]), rows, [self.weight])
        self.term_weights[...] = 0.5

    def chains(self, prior, **settings):
        blocks = [Block("weight", self.weight, prior, 1.0, initial_state(self.weight))]
        trajectory = NativeTrajectory(self, blocks)
        return Chains(blocks, Settings(**settings), 0, len(self.weight), trajectory=trajectory)


def draws_of(target, chains, count):
    draws = []
    while len(draws) < count:
        if not chains.transition(target).warming_up:
            draws.append(target.weight.numpy().copy())
    return np.stack(draws, 1)


# A prior, its energy, and the mass of its spike in units of its slab's density at zero.
PRIORS = {
    "flat": (sl.Flat(), lambda w: 0 * w, 0),
    "normal": (sl.Normal(0.7), lambda w: w**2 / (2 * 0.7**2), 0),
    "laplace": (sl.Laplace(0.4), lambda w: abs(w) / 0.4, 0),
    "pareto": (sl.DoublePareto(0.3, 1.5), lambda w: 2.5 * np.log1p(abs(w) / 0.45), 0),
    "spike": (sl.SpikeSlab(0.6, 0.3), lambda w: abs(w) / 0.6, 2 * 0.6 * 0.7 / 0.3),
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in PRIORS]
    + [(name, {"temperature": 0.3}) for name in ("normal", "pareto", "spike")],
)
@pytest.mark.parametrize("make", [separable, NativeSeparable], ids=["plain", "native"])
def test_moments_and_zeros_match_quadrature(make, name, settings):
    prior, prior_energy, spike = PRIORS[name]
    temperature = settings.get("temperature", 1.0)
    expected = []
    for centre, spread in zip(CENTRES, SPREADS, strict=True):

        def energy(w, centre=centre, spread=spread):
            return (((w - centre) / spread) ** 2 / 2 + prior_energy(w)) / temperature

        expected.append(quadrature(energy, atom=spike * np.exp(-energy(0.0))))
    expected = np.array(expected)
    target = make(64)
    draws = draws_of(target, target.chains(prior, warmup=100, **settings), 300)
    assert_means_agree(np.concatenate([draws, draws**2], -1), expected[:, :2].T.ravel())
    if spike:
        assert_means_agree(draws[..., :2] != 0, expected[:2, 2])
    else:
        assert draws.all()


def test_the_frozen_force_is_exact_and_takes_no_gradient_on_the_way():
    target = Regression(np.ones((64, 1, 1)), np.full((64, 1), 0.8))
    target.gradient = None
    chains = target.chains(sl.Laplace(2.0), warmup=100, force="frozen", leapfrog_steps=3)
    draws = draws_of(target, chains, 600)
    expected = quadrature(lambda w: (w - 0.8) ** 2 / 2 + abs(w) / 2)[:2]
    assert_means_agree(np.concatenate([draws, draws**2], -1), expected)
    # From W0 = 0 with gradient -0.8, P0 = soft(0.8, 1 / 2).
    assert chains.blocks[0].state["anchor"].numpy() == pytest.approx(0.3)


@pytest.mark.parametrize("prior", [sl.Laplace(), sl.Normal(), sl.SpikeSlab()], ids=str)
def test_simulation_based_calibration_with_inferred_hyperparameters(prior):
    """If data come from the model, the truth's rank among the draws is uniform."""
    rng, count, rows, size = np.random.default_rng(1), 400, 8, 4
    scale, noise = 1 / rng.gamma(2, size=(count, 1)), np.sqrt(1 / rng.gamma(3, size=(count, 1)))
    sparse = isinstance(prior, sl.SpikeSlab)
    inclusion = rng.random((count, 1)) if sparse else np.ones((count, 1))
    if isinstance(prior, sl.Normal):
        scale = np.sqrt(scale)
        weight = rng.normal(0, scale, (count, size))
    else:
        weight = rng.laplace(0, scale, (count, size)) * (rng.random((count, size)) < inclusion)
    x = rng.normal(size=(count, rows, size))
    y = (x @ weight[..., None])[..., 0] + rng.normal(0, noise, (count, rows))

    def quantities(weight, scale, noise, inclusion):
        errors = np.square((x @ weight[..., None])[..., 0] - y).sum(1, keepdims=True)
        return np.hstack([weight, scale, noise, inclusion, errors])

    target, draws = Regression(x, y), []
    chains = target.chains(prior, warmup=150, max_leapfrog_steps=24)
    for done in range(150 + 19 * 20):
        outcome = chains.transition(target)
        sigma = draw_noise(outcome.rng, outcome.terms, rows, (3.0, 1.0))
        target.term_weights = 0.5 / sigma**2
        if done >= 150 and done % 20 == 9:
            hyper = chains.hyper
            draws.append(quantities(target.weight.numpy(), hyper.scale.T, sigma, hyper.inclusion.T))
    truth = quantities(weight, scale, noise, inclusion)
    ranks = (draws < truth).sum(0) + rng.integers((draws == truth).sum(0) + 1)  # ties at random
    for column in ranks.T:
        assert stats.chisquare(np.bincount(column // 2, minlength=10)).pvalue > 1e-5
        assert abs(column.mean() - 9.5) < 4.5 * np.arange(20).std() / count**0.5


@pytest.mark.parametrize("name", PRIORS)
def test_a_trajectory_is_reversible(name):
    target = separable(4)
    chains = target.chains(PRIORS[name][0], warmup=30)
    draws_of(target, chains, 1)
    space, start = chains._space, target.weight.clone()
    leap = Leap(seed=0, attempt=99, steps=15, step_size=chains.step_size / 2, temperature=1.0)
    space.begin(chains.hyper, leap)
    for leg in ("out", "back"):
        space.integrate(target.gradient(), target.gradient, leap, 1.0)
        space.finish(target.gradient())
        assert torch.allclose(target.weight, start, atol=1e-8) == (leg == "back")
        space._momenta[0].neg_()


def test_a_stuck_chain_leaves_the_others_alone():
    healthy, mixed = separable(3), separable(3)
    mixed.y[1] = torch.nan
    draws = [
        draws_of(target, target.chains(sl.Laplace(), warmup=20, leapfrog_steps=5), 20)
        for target in (healthy, mixed)
    ]
    assert np.array_equal(draws[0][::2], draws[1][::2])
    assert not draws[1][1].any()


@pytest.mark.parametrize("pause", [0, 17, 45])
def test_chains_resume_to_the_same_bits(pause):
    whole, resumed = separable(3), separable(3)
    first, second = (target.chains(sl.SpikeSlab(), warmup=40) for target in (whole, resumed))
    for _ in range(pause):
        first.transition(whole)
    tensors, plain = first.state_dict()
    second.load_state_dict(tensors, json.loads(json.dumps(plain)))
    assert np.array_equal(draws_of(whole, first, 5), draws_of(resumed, second, 5))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_the_leapfrog_loop_runs_no_torch_operation_so_allocates_no_tensor():
    counts = []
    for steps in (1, 50):
        target = separable(2)
        fixed = target.evaluate()
        target.evaluate = lambda fixed=fixed: fixed
        chains = target.chains(sl.SpikeSlab(), warmup=0, step_size=0.1, leapfrog_steps=steps)
        with Operations() as operations:
            chains.transition(target)
        counts.append(len(operations.seen))
    assert counts[0] == counts[1]


def test_the_host_reads_from_the_device_once_per_decision(monkeypatch):
    target, reads = separable(2), []
    chains = target.chains(sl.SpikeSlab(), warmup=30)
    monkeypatch.setattr(Readout, "fetch", lambda self: reads.append("fetch"))
    for method in ("item", "cpu", "numpy", "tolist", "__bool__", "__float__"):
        monkeypatch.setattr(torch.Tensor, method, lambda self, method=method: reads.append(method))
    for _ in range(40):
        chains.transition(target, verify=True)
    assert reads == ["fetch"] * 40
