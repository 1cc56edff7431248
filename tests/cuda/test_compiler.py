"""NVRTC compiles every kernel, with no GPU."""

import re

import numpy as np
import pytest
import torch

from rule_cases import CASES
from softleap import _native

RULES = list({case.rule.name: case.rule for case in CASES}.values())


def variant_of(rule, dtypes, rows=1):
    per_operand = (dtypes[k % len(dtypes)] for k in range(len(rule.operands)))
    columns = [[torch.ones(1, dtype=dtype) for _ in range(rows)] for dtype in per_operand]
    plan = _native.GpuPlan(rule.index, columns, np.ones(len(rule.settings)), 1, 99, 0, 1, None)
    return plan.launches()[0][0]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.parametrize(
    ("dtypes", "rows", "target"),
    [
        ([torch.float32], 200, "sm_90"),  # so many rows take the long argument
        ([torch.float64], 200, "sm_120"),
        ([torch.bfloat16, torch.float16], 1, "sm_75"),
    ],
    ids=["float32", "float64", "16 bits"],
)
def test_every_rule_compiles_to_machine_code(compiler, rule, dtypes, rows, target):
    image = compiler.image_of(variant_of(rule, dtypes, rows), target)
    assert image.startswith(b"\x7fELF") and b"softleap_run_tiles" in image


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_accesses_are_wide_and_nothing_is_in_local_memory(compiler, rule):
    ptx = compiler.image_of(variant_of(rule, [torch.float32]), "compute_90").decode()
    assert re.search(r"ld\.global\S*\.v4\.[bfu]32", ptx)
    assert len(re.findall(r"st\.global\S*\.v4\.[bfu]32", ptx)) == len(rule.written)
    assert ".local" not in ptx
    assert rule.sums or not re.search(r"\w\.f64", ptx)  # most GPUs are 64 times slower at it


def test_an_error_comes_with_its_cause(compiler):
    with pytest.raises(RuntimeError, match="the host packed another layout"):
        compiler.image_of("SoftThreshold, float, 8, 1, Format::kFloat32", "sm_90")


def test_the_target_follows_the_card(compiler):
    assert compiler.target_for(86) == "sm_86"
    assert compiler.target_for(85) == "compute_80"
    assert compiler.target_for(990).startswith("compute_")
    with pytest.raises(RuntimeError, match=r"compute capability .* has 6\.1"):
        compiler.target_for(61)


def test_the_cache_tells_apart_all_that_changes_a_kernel(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("SOFTLEAP_CACHE", str(tmp_path))
    built = []
    monkeypatch.setattr(compiler, "_compile", lambda *given: built.append(given) or b"image")

    def builds(variant="one", target="sm_90"):
        built.clear()
        compiler.image_of(variant, target)
        return bool(built)

    assert builds() and not builds()
    assert builds(variant="another") and builds(target="sm_80")
    for owner, name, value in (
        (compiler, "_headers", lambda: {b"rules/rule.hpp": b"edited"}),
        (compiler, "_OPTIONS", ("--ftz=false",)),
        (compiler.nvrtc, "nvrtcVersion", lambda: (0, 99, 0)),
    ):
        monkeypatch.setattr(owner, name, value)
        assert builds() and not builds()
