"""Machines other than this one, under qemu-user. Run by ``make cross``."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rule_cases import CASES, EDGE_SIZES, Case, assert_matches_reference
from softleap.kernels.reference.noise import mix

pytestmark = pytest.mark.cross

FORMATS = [None, torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def runner():
    command = os.environ["SOFTLEAP_RUNNER"].split()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().decode().strip() == os.environ["SOFTLEAP_RUNNER_ISA"]
        yield process


@pytest.fixture
def native_is_emulated(runner, monkeypatch):
    run_here = Case.run

    def run(case, operands, backend):
        seed, step, key = 11, 3, 5
        if backend == "reference":
            return run_here(case, operands, backend, seed=seed, step=step, keys=[key])
        rule, present = case.rule, [t for t in operands if t is not None]
        formats = [FORMATS.index(getattr(t, "dtype", None)) for t in operands]
        keys = mix(seed, *rule.name.encode(), 0, key), mix(key, step)
        header = [rule.index, len(operands[0]), step, *keys, *formats] + [0] * (6 - len(formats))
        runner.stdin.write(struct.pack("11Q", *header))
        runner.stdin.write(np.array([case.settings[name] for name in rule.settings], "d").tobytes())
        sums = torch.empty(len(rule.sums), dtype=torch.float64)
        memory = [t.view(torch.uint8).numpy() for t in (*present, sums) if t.numel()]
        runner.stdin.writelines(memory[:-1] if rule.sums else memory)
        runner.stdin.flush()
        for buffer in memory:
            assert runner.stdout.readinto(buffer) == len(buffer)
        return sums

    monkeypatch.setattr(Case, "run", run)


@pytest.mark.parametrize("case", CASES, ids=repr)
@pytest.mark.parametrize("dtype", FORMATS[1:], ids=str)
def test_parity(case, dtype, native_is_emulated):
    for size in EDGE_SIZES[::3] + EDGE_SIZES[-1:]:
        assert_matches_reference(case, case.operands(size, size, dtype))


def test_the_extension_runs_on_a_processor_without_avx():
    script = Path(__file__).with_name("every_rule.py")
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, script]
    # NumPy's BLAS would crash first if the caller's settings force a newer processor on it.
    environment = os.environ | {
        "PYTHONPATH": str(script.parents[1]),
        "OPENBLAS_CORETYPE": "Nehalem",
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["baseline"]
