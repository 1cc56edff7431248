"""Every compiled rule against its float64 reference, on every instruction set."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rule_cases import CASES, EDGE_SIZES, assert_matches_reference, copies
from softleap import _native, kernels

each_case = pytest.mark.parametrize("case", CASES, ids=repr)
each_width = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def test_every_compiled_rule_has_a_case():
    assert {case.rule.name for case in CASES} == {name for name, *_ in _native.signatures()}


@each_case
@each_width
def test_sizes_around_vector_and_block_edges(case, dtype, isa):
    for size in EDGE_SIZES:
        assert_matches_reference(case, case.operands(size, size, dtype))


@each_case
@settings(max_examples=12)
@given(
    size=st.integers(30, 700),
    seed=st.integers(0, 2**32),
    exponent=st.integers(-9, 9),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_size_and_magnitude(case, isa, size, seed, exponent, dtype):
    scale = 10.0**exponent
    assert_matches_reference(case.at_scale(scale), case.operands(size, seed, dtype, scale))


@each_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_storage_is_within_one_place(case, dtype, isa):
    assert_matches_reference(case, case.operands(777, 0, dtype))


@each_width
@given(
    params=st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=40),
    alpha=st.floats(0.01, 1),
)
def test_power_is_accurate_element_by_element(isa, dtype, params, alpha):
    param = torch.tensor(params, dtype=dtype)
    wanted = (param.double().abs() + 1e-8) ** (1 - alpha) / alpha
    moments = torch.zeros(2, len(params), dtype=dtype)
    kernels.ihl_adam_(param, torch.ones_like(param), *moments, step=1, alpha=alpha, betas=(0, 0))
    # The exponent's own rounding grows with log2|param|, up to 100 here.
    rtol = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(moments[0].double(), wanted, rtol=rtol, atol=0)


@each_case
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_bad_gradient_spoils_what_the_reference_spoils(case, bad, dtype, isa):
    native = case.operands(40, 1, dtype)
    native[min(1, len(native) - 1) if "grad" in case.rule.operands else 0][::3] = bad
    reference = copies(native)
    sums = case.run(native, "native"), case.run(reference, "reference")
    for got, wanted in [*zip(native, reference, strict=True), sums]:
        assert got is None or torch.equal(got.isfinite(), wanted.isfinite())


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_same_bits_at_any_thread_count(case, dtype, isa, threads):
    results = []
    for count in (1, 2, 3):
        threads(count)
        operands = case.operands(20_011, 0, dtype)
        results.append([case.run(operands, "native"), *operands])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[2], results[0], rtol=0, atol=0)
