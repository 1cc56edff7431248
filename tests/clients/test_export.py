"""``as_module()`` through torch.export and ONNX Runtime."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from known_draws import jittered_posterior

X = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
CASES = {
    "categorical": (3, X[:, :3].argmax(1), {"chains": 1, "draws": 3, "sparsity": 0.5}),
    "bernoulli": (1, X[:, 0] > 0, {"chains": 2, "draws": 2}),
    "gaussian": (2, 100 * X[:, :2] + 7, {"chains": 4, "draws": 250}),
}
ANY_ROWS = (({0: torch.export.Dim.DYNAMIC},),)


@pytest.fixture(scope="module", params=CASES)
def post(request):
    outputs, y, options = CASES[request.param]
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))
    return jittered_posterior(model, (X, y), request.param, **options)


def test_it_predicts_the_pooled_mean_in_any_mode(post):
    assert_close(post.as_module().train()(X), post.predict(X).mean, rtol=1e-4, atol=1e-4)
    assert len(post.as_module(draws=2).draws_0) == 2


def test_torch_export(post):
    program = torch.export.export(post.as_module(), (X[:5],), dynamic_shapes=ANY_ROWS)
    assert_close(program.module()(X), post.predict(X).mean, rtol=1e-4, atol=1e-4)
    assert len(program.graph.nodes) < 200


def test_onnx_runtime(post, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    path = tmp_path / "pooled.onnx"
    torch.onnx.export(post.as_module(), (X[:5],), path, input_names=["x"], dynamic_shapes=ANY_ROWS)
    (found,) = runtime.InferenceSession(path).run(None, {"x": X.numpy()})
    assert_close(torch.from_numpy(found), post.predict(X).mean, rtol=1e-4, atol=1e-4)
