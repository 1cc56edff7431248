"""The public kernels: their results, and their refusals."""

import math

import numpy as np
import pytest
import torch

import softleap as sl
from softleap import kernels

each_backend = pytest.mark.parametrize("backend", ["native", "reference"])
PRIORS = [
    sl.Flat(),
    sl.Normal(0.7),
    sl.Laplace(0.7),
    sl.SpikeSlab(0.7, 0.6),
    sl.DoublePareto(0.7, 2.0),
]


@each_backend
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_soft_threshold(make, backend):
    values = make([-2.0, -0.5, 0.0, 0.25, 0.5, 3.0])
    kernels.soft_threshold_(values, 0.5, backend=backend)
    assert values.tolist() == [-1.5, 0, 0, 0, 0, 2.5]


@each_backend
def test_ihl_adam_is_the_papers_rule(backend):
    param, grad, m, v = np.array([[-0.25], [3.0], [0.5], [2.0]])
    kernels.ihl_adam_(param, grad, m, v, step=2, alpha=0.5, lr=0.1, backend=backend)
    fractional = 3.0 * math.sqrt(0.25 + 1e-8) / 0.5
    mean = (0.9 * 0.5 + 0.1 * fractional) / (1 - 0.9**2)
    square = (0.999 * 2.0 + 0.001 * fractional**2) / (1 - 0.999**2)
    assert param[0] == pytest.approx(-0.25 - 0.1 * mean / (math.sqrt(square) + 1e-8), rel=1e-12)


@each_backend
def test_the_force_is_the_proximal_one(backend):
    weight, grad = np.random.default_rng(0).normal(size=(2, 100))
    moved = weight - 0.3 * grad
    wanted = (weight - np.sign(moved) * np.maximum(np.abs(moved) - 0.3 / 0.7, 0)) / 0.3
    momentum = np.zeros(100)
    prior = sl.Laplace(0.7)
    kernels.leapfrog_(
        weight, grad, momentum, kick=1, drift=0, prior=prior, gamma=0.3, backend=backend
    )
    np.testing.assert_allclose(-momentum, wanted, atol=1e-12)


@each_backend
@pytest.mark.parametrize(
    ("prior", "wanted"),
    list(zip(PRIORS, [0, 5 / 0.98, 3 / 0.7, 3 / 0.7, 3 * math.log(2.4 * 3.4 / 1.96)], strict=True)),
)
def test_energy(prior, wanted, backend):
    weight, momentum, inv_mass = np.array([[1.0, -2, 0], [1, 2, -3], [2, 1, 0.5]])
    got = kernels.energy(weight, momentum, inv_mass, prior=prior, backend=backend)
    assert got == pytest.approx(wanted + 5.25)


def test_momentum_has_the_mass_and_its_kinetic_energy():
    size = 100_000
    momentum, inv_mass = np.empty(size), np.full(size, 0.25)
    kinetic = kernels.draw_momentum_(momentum, inv_mass, seed=3)
    assert kinetic == pytest.approx(0.5 * np.sum(momentum**2 * inv_mass))
    assert momentum.var() == pytest.approx(4, rel=5 * math.sqrt(2 / size))


class Particle:
    """A quartic likelihood, to run trajectories on."""

    def __init__(self, prior, backend):
        rng = np.random.default_rng(1)
        self.weight, self.momentum = rng.normal(size=(2, 50))
        self.inv_mass = rng.uniform(0.5, 2, 50)
        self.options = {"prior": prior, "backend": backend}
        self.latent = np.empty(50) if isinstance(prior, sl.SpikeSlab) else None
        if self.latent is not None:
            self.weight[::4] = 0
            kernels.lift_(self.latent, self.weight, prior, seed=0)

    def fly(self, h, steps):
        for kick, drift in [(h / 2, h), *[(h, h)] * (steps - 1), (h / 2, 0)]:
            buffers = self.weight, self.weight**3, self.momentum, self.inv_mass, self.latent
            kernels.leapfrog_(*buffers, kick=kick, drift=drift, gamma=h * h / 2, **self.options)

    def energy(self):
        rest = kernels.energy(self.weight, self.momentum, self.inv_mass, **self.options)
        return np.sum(self.weight**4) / 4 + rest


@each_backend
@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_leapfrog_is_reversible(prior, backend, isa):
    particle = Particle(prior, backend)
    weight, momentum = particle.weight.copy(), particle.momentum.copy()
    particle.fly(0.05, 30)
    assert np.abs(particle.weight - weight).max() > 0.5
    particle.momentum *= -1
    particle.fly(0.05, 30)
    np.testing.assert_allclose(particle.weight, weight, atol=1e-9)
    np.testing.assert_allclose(-particle.momentum, momentum, atol=1e-9)


@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_small_steps_conserve_the_energy(prior):
    particle = Particle(prior, "native")
    start = particle.energy()
    particle.fly(0.001, 1000)
    # Each kink that a weight crosses costs about the step size times the jump in slope.
    assert abs(particle.energy() - start) < 0.05


@each_backend
@pytest.mark.parametrize(
    ("loss", "uniform", "kept"),
    [
        (0, 0.999, True),
        (2, 0.36, True),
        (2, 0.37, False),
        (math.nan, 0, False),
        (-math.inf, 0, False),
    ],
)
def test_metropolis(loss, uniform, kept, backend):
    weight, saved, momentum = np.array([[1.0], [1e-310], [2.0]])
    decision = {"loss": loss, "start_energy": 4.0, "uniform": uniform, "prior": sl.Laplace(1.0)}
    assert kernels.metropolis_(weight, saved, momentum, backend=backend, **decision) is kept
    assert weight[0] == saved[0] == (1.0 if kept else 1e-310)


def read_only(values):
    values.flags.writeable = False
    return values


def freed():
    tensor = torch.ones(16)[8:]
    tensor.untyped_storage().resize_(0)
    return tensor


@each_backend
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: np.ones(8), "float64"),
        (lambda _: np.ones(8, dtype=np.int32), "int32"),
        (lambda _: np.ones(8, dtype=">f4"), "float32 or float64"),
        (lambda _: torch.ones(8, dtype=torch.bfloat16), "bfloat16"),
        (lambda _: [1.0] * 8, "list"),
        (lambda _: None, "NoneType"),
        (lambda _: np.ones(9, dtype=np.float32), "shape"),
        (lambda _: np.ones(16, dtype=np.float32)[::2], "contiguous"),
        (lambda _: np.ones(8, dtype=np.float32)[::-1], "contiguous"),
        (lambda _: torch.ones(1).expand(8), "contiguous"),
        (lambda _: torch.ones(8).to_sparse(), "contiguous"),
        (lambda _: torch.ones(8, device="meta"), "meta"),
        (lambda _: read_only(np.ones(8, dtype=np.float32)), "read-only"),
        (lambda _: freed(), "freed"),
        (lambda memory: memory[:8], "overlap"),
        (lambda memory: torch.from_numpy(memory)[23:31], "overlap"),
    ],
)
def test_a_bad_buffer_is_refused_with_nothing_written(make, cause, backend):
    memory = np.ones(32, dtype=np.float32)
    good = memory[:24].reshape(3, 8)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause) as raised:
        kernels.ihl_adam_(*good, make(memory), step=1, alpha=0.5, backend=backend)
    assert "exp_avg_sq" in str(raised.value)
    assert (memory == 1).all()


@pytest.mark.parametrize(
    "bad",
    [{"step": 0}, {"alpha": 0}, {"lr": math.nan}, {"betas": (1, 0)}, {"backend": "gpu"}],
    ids=str,
)
def test_a_bad_setting_is_refused(bad):
    buffers = np.ones((4, 3))
    with pytest.raises(ValueError, match=next(iter(bad)).removesuffix("s")):
        kernels.ihl_adam_(*buffers, **{"step": 1, "alpha": 0.5, **bad})
    assert (buffers == 1).all()


def test_a_prior_must_be_complete_and_have_its_latent():
    with pytest.raises(ValueError, match="infers no"):
        kernels.energy(np.ones(3), prior=sl.Laplace())
    with pytest.raises(ValueError, match="latent"):
        kernels.leapfrog_(*np.ones((3, 3)), kick=1, drift=1, prior=sl.SpikeSlab(1, 0.5))


@pytest.mark.filterwarnings("error")
def test_what_is_only_read_may_be_read_only():
    assert kernels.energy(read_only(np.array([1.0, -2.0])), prior=sl.Laplace(1.0)) == 3


def test_autograd_sees_every_write():
    weight, grad, momentum = torch.ones(3), torch.ones(3), torch.ones(3, requires_grad=True)
    loss = momentum.square().sum()
    kernels.leapfrog_(weight, grad, momentum, kick=1, drift=1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
