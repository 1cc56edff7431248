"""What the first release stored opens whole, for ever. Never regenerate these files."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import softleap as sl
from stored.fits import EXACT, FOLDER, MINIBATCH, STOPS, normalised

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

TESTS = Path(__file__).parents[1]
UNFINISHED = [(fit, step) for fit in MINIBATCH for step in STOPS[fit.name]]


def name_of(value):
    return getattr(value, "name", None)


def assert_whole(post, fit):
    x, y = fit.data()
    prediction = post.predict(x[:8])
    found = {"mean": prediction.mean, "std": prediction.std}
    found |= {"interval": torch.stack(prediction.interval())}
    found |= {"rhat": torch.tensor(post.summary().rhat)}
    found |= {f"draws/{name}": draws for name, draws in post.draws.items()}
    found |= {f"weights/{name}": mean for name, mean in post.mean().items()}
    found |= {f"metrics/{name}": torch.tensor(v) for name, v in post.evaluate((x, y)).items()}
    if post.noise is not None:
        found["noise"] = post.noise
    if fit.options.keys() & {"prior", "sparsity"}:
        found |= {f"sparse/{name}": w for name, w in post.sparse_model().state_dict().items()}
    assert_close(found, fit.tensors(f"answers/{fit.name}"), rtol=1e-3, atol=1e-3, equal_nan=True)


def test_no_stored_file_has_changed():
    sums = dict(line.split()[::-1] for line in (FOLDER / "SHA256SUMS").read_text().splitlines())
    assert len(sums) > 20
    assert {name: hashlib.sha256((TESTS / name).read_bytes()).hexdigest() for name in sums} == sums


@pytest.mark.parametrize("fit", EXACT + MINIBATCH, ids=name_of)
def test_a_posterior_opens_whole_and_can_be_saved_again(fit, tmp_path):
    function = fit.likelihood if callable(fit.likelihood) else None
    post = sl.load(FOLDER / f"{fit.name}.posterior", fit.network(fit.outputs), likelihood=function)
    assert_whole(post, fit)
    post.save(tmp_path / "again")
    assert_whole(sl.load(tmp_path / "again", fit.model(), likelihood=function), fit)


def test_the_first_posterior_opens_whole():
    post = sl.load(FOLDER / "first.posterior", normalised(1))
    x = torch.tensor([[1.0, 0.0, 0.0, 0.0], [-1.0, 0.5, 0.0, 2.0]])
    p = post.predict(x)
    assert p.mean.flatten().tolist() == pytest.approx([111.807, 74.1889], rel=1e-4)
    assert p.std.flatten().tolist() == pytest.approx([8.5615, 8.63103], rel=1e-4)
    assert post.sparse_model()(x).flatten().tolist() == pytest.approx([112.273, 73.2541], rel=1e-4)
    assert post.mean()["2.running_var"].sum().item() == pytest.approx(0.250406, rel=1e-4)
    assert post.draws["1.weight"].shape == (2, 4, 8, 4)
    assert (post.summary().method, post.summary().sparsity) == ("minibatch", 0.5)


@pytest.mark.parametrize("fit", MINIBATCH, ids=name_of)
def test_a_finished_checkpoint_gives_its_whole_result(fit, tmp_path):
    path = shutil.copy(FOLDER / f"{fit.name}.finished.checkpoint", tmp_path)
    assert_whole(fit.run(checkpoint=path, seed=None), fit)


@pytest.mark.parametrize("fit", MINIBATCH, ids=name_of)
def test_a_checkpoint_refuses_other_data_and_opens_by_load_once_it_has_gone_on(fit, tmp_path):
    path = shutil.copy(FOLDER / f"{fit.name}.step{STOPS[fit.name][-1]}.checkpoint", tmp_path)
    x, y = fit.data()
    with pytest.raises(ValueError, match="another fit"):
        sl.fit(fit.model(), (x, y.flip(0)), fit.likelihood, checkpoint=path, **fit.options)
    with pytest.raises(ValueError, match="Repeat its call of fit"):
        sl.load(path, fit.model())
    part = fit.run(checkpoint=path, callback=sl.Progress.stop)
    assert_close(sl.load(path, fit.model()).predict(x).mean, part.predict(x).mean)
    assert fit.run(checkpoint=path).summary().ending is None


@pytest.mark.parametrize(("fit", "step"), UNFINISHED, ids=name_of)
def test_an_unfinished_checkpoint_goes_on_from_its_weights_state_and_draws(fit, step, tmp_path):
    path = shutil.copy(FOLDER / f"{fit.name}.step{step}.checkpoint", tmp_path)
    counts = load_file(path)["store/counts"].tolist()
    post, whole = fit.run(checkpoint=path, seed=None), fit.tensors(f"answers/{fit.name}")
    for name in dict(fit.model().named_parameters()):
        assert post.draws[name].shape == whole[f"draws/{name}"].shape
        for chain, count in enumerate(counts):
            assert torch.equal(
                post.draws[name][chain, :count], whole[f"draws/{name}"][chain, :count]
            )
    assert post.evaluate(fit.data())["nll"] < whole["metrics/nll"] + 0.15
