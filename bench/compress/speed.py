"""Compressed modules beside the dense runtimes, and beside the modules that they came from."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

import softleap as sl
from bench.compress import trained
from bench.compress.cases import FLOOR, GOALS, OTHERS, Case
from bench.compress.peers import Call, all_peers
from bench.compress.timing import Contest

LEVELS = (0.9, 0.98)
FLOOR_LEVELS = (0.0, 0.5, 0.62, 0.75)  # at 0.62, a large layer is just sparse enough to be swapped


def _checked(call: Call, expected: Tensor) -> Call:
    tolerance = 1e-4 * expected.abs().max().item()
    torch.testing.assert_close(torch.as_tensor(call()), expected, rtol=0, atol=tolerance)
    return call


def _compressed(module: nn.Module, x: Tensor) -> Call:
    fast = sl.compress(module, x)
    return _checked(lambda: fast(x), module(x))


def _file_share(module: nn.Module, x: Tensor) -> float:
    dense = save({name: t.contiguous() for name, t in module.state_dict().items()})
    with tempfile.TemporaryDirectory() as folder:
        sl.compress(module, x[:1]).save(path := Path(folder, "fast"))
        return path.stat().st_size / len(dense)


def _against_peers(name: str, case: Case, compiled: bool) -> Contest:
    x, modules = case.input(), {zeros: case.build(zeros) for zeros in LEVELS}
    dense = modules[LEVELS[0]]  # a dense runtime takes as long whatever the weights are
    calls = {peer: _checked(call, dense(x)) for peer, call in all_peers(dense, x, compiled).items()}
    calls |= {f"softleap {zeros}": _compressed(module, x) for zeros, module in modules.items()}
    shares = [_file_share(module, x) for module in modules.values()]
    return Contest(name, calls, {"goals": case.goals, "file_shares": shares})


def goals() -> Iterator[Contest]:
    return (_against_peers(name, case, compiled=True) for name, case in GOALS.items())


def uncompiled_goals() -> Iterator[Contest]:
    """Without torch.compile, which takes minutes to get ready."""
    return (_against_peers(name, case, compiled=False) for name, case in GOALS.items())


def others() -> Iterator[Contest]:
    return (_against_peers(name, case, compiled=False) for name, case in OTHERS.items())


def floor() -> Iterator[Contest]:
    for name, case in FLOOR.items():
        x, dense = case.input(), case.build(0.0)
        calls = {"PyTorch": lambda dense=dense, x=x: dense(x)}
        calls |= {f"softleap {zeros}": _compressed(case.build(zeros), x) for zeros in FLOOR_LEVELS}
        yield Contest(name, calls, {})


def draws() -> Iterator[Contest]:
    """``predict``, with all that it does besides the passes, against one dense pass."""
    for network, title in (("cnn_1", "CNN_1"), ("mlp", "MLP")):
        posterior = trained.posterior(network, 0.9)
        dense = posterior.sparse_model().eval()
        for rows in (1, 64, 256, 2048):
            x = trained.splits().test.images[:rows]
            calls = {
                "PyTorch": lambda dense=dense, x=x: dense(x),
                "softleap 0.9": lambda posterior=posterior, x=x: posterior.predict(x),
            }
            count = posterior.outputs(x[:1]).shape[:2].numel()
            yield Contest(f"{title}, {count} draws, batch {rows:,}", calls, {})
