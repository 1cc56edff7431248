"""The three optimizers and ``fit`` on a GPU, against themselves on the CPU."""

import copy
import io

import pytest
import torch
from torch import nn

import softleap as sl

MAKERS = {
    "IHLAdam": lambda params, **more: sl.IHLAdam(params, lr=0.01, alpha=0.7, **more),
    "NSHMC": lambda params, **more: sl.NSHMC(
        params, sl.SpikeSlab(), step_size=0.01, leapfrog_steps=3, seed=1, **more
    ),
    "StochasticNSHMC": lambda params, **more: sl.StochasticNSHMC(
        params, num_data=40, sparsity=0.5, ramp=(0, 0), seed=1, **more
    ),
}
each_optimizer = pytest.mark.parametrize("name", MAKERS)
each_backend = pytest.mark.parametrize("backend", ["native", "reference"])


def problem():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).double()
        x = torch.randn(40, 5, dtype=torch.float64)
        return model, x, x[:, :1] + 0.3 * torch.randn(40, 1, dtype=torch.float64)


class Training:
    def __init__(self, name, device, backend):
        self.model, self.x, self.y = (part.to(device) for part in problem())
        self.optimizer = MAKERS[name](self.model.parameters(), backend=backend)

    def closure(self):
        self.optimizer.zero_grad()
        loss = (self.model(self.x) - self.y).square().sum()
        loss.backward()
        return loss

    def run(self, steps):
        for _ in range(steps):
            self.optimizer.step(self.closure)
        return copy.deepcopy(self.model.state_dict())

    def take_over(self, other):
        file = io.BytesIO()
        torch.save((other.model.state_dict(), other.optimizer.state_dict()), file)
        file.seek(0)
        weights, state = torch.load(file, weights_only=True)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        return self


def assert_near(got, wanted):
    """Noise is float32, and each device rounds it in its own way."""
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, check_device=False)


@each_optimizer
@each_backend
def test_a_run_moves_between_cpu_and_gpu_and_back(gpu, name, backend):
    steady = Training(name, "cpu", "auto")
    steady.run(6)
    on_gpu = Training(name, gpu, backend).take_over(steady)
    assert_near(on_gpu.run(12), steady.run(12))
    back = Training(name, "cpu", "auto").take_over(on_gpu)
    assert_near(back.run(2), steady.run(2))


@each_optimizer
@each_backend
def test_resuming_on_the_gpu_gives_the_same_bits(gpu, name, backend):
    steady = Training(name, gpu, backend)
    steady.run(3)
    resumed = Training(name, gpu, backend).take_over(steady)
    torch.testing.assert_close(resumed.run(3), steady.run(3), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    "options",
    [{"method": "exact", "draws": 20}, {"sparsity": 0.5, "epochs": 100, "lr": 0.03}],
    ids=str,
)
def test_fit_takes_a_gpu_model_and_data_on_the_host(gpu, backend, options, request, tmp_path):
    emulated = gpu.type == "cpu"
    if emulated and (backend == "reference" or "draws" in options):
        pytest.skip("needs a GPU")
    launches = request.getfixturevalue("emulator").variable("launches") if emulated else None
    before = launches and launches.value
    model, x, y = problem()
    model.to(gpu)
    posterior = sl.fit(
        model, (x, y), "gaussian", chains=1, seed=0, progress=False, backend=backend, **options
    )
    assert not emulated or launches.value > before
    assert posterior.evaluate((x, y))["rmse"] < 0.6 * y.std()
    posterior.save(tmp_path / "posterior")
    on_cpu = sl.load(tmp_path / "posterior", model.cpu())
    assert_near(on_cpu.predict(x).mean, posterior.predict(x).mean)
