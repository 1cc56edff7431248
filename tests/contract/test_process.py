"""What softleap does to the process around it: imports, threads, forks and memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from contract.subjects import MOVING, WITH_LR

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and getrusage")


@pytest.fixture(scope="module")
def report():
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "contract.probe"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_import_loads_nothing_beyond_torch_and_numpy(report):
    assert set(report["packages"]) - {"numpy"} == {"softleap"}


def test_the_import_reseeds_and_resets_nothing(report):
    assert report["undisturbed"]


def test_the_only_openmp_runtime_is_torchs(report):
    with_torch, after_the_import, after_steps = report["openmp"]
    assert len(with_torch) == 1 and with_torch == after_the_import == after_steps


@pytest.mark.parametrize("name", MOVING)
def test_a_forked_child_steps_as_its_parent_does(report, name):
    assert report["fork"][name]


@pytest.mark.parametrize("name", WITH_LR)
def test_peak_memory_is_the_state(report, name):
    assert abs(report["peak"][name]) < 0.25  # one full-size temporary would make it 1


@pytest.mark.parametrize("name", ["ihl", "minibatch", "exact"])
def test_nothing_grows_over_100_000_steps(report, name):
    blocks, resident_bytes = report["growth"][name]
    assert blocks < 500 and resident_bytes < 2**20  # a 16-byte leak per step would make 1.6 MB
