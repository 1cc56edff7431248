"""Files whose checksum is right, or absent, but whose header lies. Fuzzing found many of these."""

import multiprocessing
import os
import time

import psutil
import pytest
import torch

import softleap as sl
from softleap._support import files
from stored.fits import FOLDER, MINIBATCH

pytestmark = pytest.mark.filterwarnings("ignore::softleap.SamplingWarning")

FIT = MINIBATCH[0]
FILES = {"posterior": f"{FIT.name}.posterior", "checkpoint": f"{FIT.name}.step352.checkpoint"}


def opening(tmp_path, kind, place, value):
    """A function that opens the stored file, with one value changed."""
    tensors, header = files.read(FOLDER / FILES[kind], kind, 1)
    part = tensors if isinstance(value, torch.Tensor) else header
    for key in place[:-1]:
        part = part[key]
    part[place[-1]] = value
    path = tmp_path / kind
    files.write(path, kind, 1, tensors, header)
    if kind == "posterior":
        return lambda: sl.load(path, FIT.model())
    return lambda: FIT.run(checkpoint=path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("kind", "place", "value"),
    [
        ("posterior", ("slots", "1.weight", "shape"), [10**5, 10**5]),
        ("posterior", ("slots", "1.bias", "shape"), [10**8]),
        ("posterior", ("slots", "1.bias", "shape"), [0, 10**12]),
        ("posterior", ("draws/counts",), torch.tensor([10**7])),
        ("posterior", ("mean_statistics/counts",), torch.tensor([10**12])),
        ("posterior", ("record", "input_shapes"), [[10**9, 10**9]]),
        ("checkpoint", ("plan", "chains"), 10**9),
        ("checkpoint", ("plan", "draws"), 10**12),
        ("checkpoint", ("chain",), 10**10),
        ("checkpoint", ("store/counts",), torch.tensor([10**12])),
    ],
)
def test_absurd_sizes_are_refused_quickly_under_a_cap_on_memory(
    tmp_path, threads, kind, place, value
):
    import resource

    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, -1))
        began = time.process_time()
        with pytest.raises((ValueError, MemoryError), match=r"damaged|would take"):
            attempt()
        assert time.process_time() - began < 20

    threads(1)
    attempt = opening(tmp_path, kind, place, value)
    child = multiprocessing.get_context("fork").Process(target=capped)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("kind", "place", "value"),
    [
        ("posterior", ("record", "best_chain"), 3),
        ("posterior", ("record", "temperature"), "x"),
        ("posterior", ("record", "priors"), {}),
        ("posterior", ("predictions",), torch.zeros(3)),
        ("checkpoint", ("groups", 0, "cutoffs"), {}),
        ("checkpoint", ("groups", 0, "steps"), None),
        ("checkpoint", ("groups", 0, "seed"), "x"),
        ("checkpoint", ("groups", 1, "inferred"), 0),
        ("checkpoint", ("plan", "batch_size"), "x"),
        ("checkpoint", ("misfit",), "x"),
        ("checkpoint", ("sigma",), [{}]),
        ("checkpoint", ("job", "seed"), None),
    ],
)
def test_a_value_of_the_wrong_kind_is_called_damage_and_the_file_left(tmp_path, kind, place, value):
    attempt = opening(tmp_path, kind, place, value)
    before = (tmp_path / kind).read_bytes()
    with pytest.raises(ValueError, match="damaged"):
        attempt()
    assert (tmp_path / kind).read_bytes() == before
