"""The CUDA kernels against the float64 reference and the CPU's kernels."""

import numpy as np
import pytest
import torch

from rule_cases import CASES, assert_matches_reference, copies
from softleap.kernels import launch, rules

SIZES = [0, 1, 3, 4, 5, 1023, 1024, 1025, 4095, 4096, 4097, 9001]  # quads, blocks and tiles
BY_NAME = {case.name: case for case in CASES}
ADAM, ENERGY = BY_NAME["ihl"], BY_NAME["energy-LAPLACE"]
# Each is a compilation, so the wider sweeps take one case of each rule.
ONE_OF_EACH = list({case.rule.name: case for case in CASES if not case.absent}.values())

each_case = pytest.mark.parametrize("case", CASES, ids=repr)
each_rule = pytest.mark.parametrize("case", ONE_OF_EACH, ids=repr)
NARROW = [torch.bfloat16, torch.float16]


def assert_same_bits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


def run_table(case, rows, backend, **options):
    settings = np.array([case.settings[name] for name in case.rule.settings], dtype=np.float64)
    sums = rows[0][0].new_full((len(rows), len(case.rule.sums)), torch.nan, dtype=torch.float64)
    columns = [list(column) for column in zip(*rows, strict=True)]
    launch(case.rule, columns, settings, seed=11, step=3, sums=sums, backend=backend, **options)
    return sums


def assert_rows_run_as_if_alone(case, rows):
    alone = [copies(row) for row in rows]
    wanted = [case.run(row, "native", keys=[key]) for key, row in enumerate(alone)]
    assert_same_bits(run_table(case, rows, "native"), torch.stack(wanted))
    assert_same_bits(rows, alone)


def test_the_sweeps_cover_every_rule():
    assert {case.rule.name for case in ONE_OF_EACH} == {case.rule.name for case in CASES}


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sizes_around_quad_block_and_tile_edges(gpu, case, dtype):
    for size in SIZES:
        assert_matches_reference(case, copies(case.operands(size, size, dtype), gpu))


@each_case
def test_any_magnitude(gpu, case):
    for scale in (1e-9, 1e-4, 1e4, 1e9):
        operands = case.operands(301, 0, scale=scale)
        assert_matches_reference(case.at_scale(scale), copies(operands, gpu))


@each_rule
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_16_bit_storage_rounds_as_on_the_cpu(gpu, case, dtype):
    on_cpu = case.operands(4999, 0, dtype)
    on_gpu = copies(on_cpu, gpu)
    assert_matches_reference(case, on_gpu)
    case.run(on_cpu, "auto")
    for got, wanted in zip(on_gpu, on_cpu, strict=True):
        # The last bits of float32 seldom tip a rounding. Another dither would tip a third.
        assert (got.cpu() != wanted).float().mean() < 0.01


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16, torch.float32, torch.float32),
        (torch.bfloat16, torch.float32, torch.float64, torch.float64),
    ],
    ids=["narrow state", "narrow weights", "wide state"],
)
def test_operands_of_different_formats(gpu, dtypes):
    operands = [t.to(gpu, dtype) for t, dtype in zip(ADAM.operands(777, 0), dtypes, strict=False)]
    assert_matches_reference(ADAM, [*operands, None])


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_any_alignment_gives_the_same_bits_and_spares_the_neighbours(gpu, case, dtype):
    size = 1030
    given = copies(case.operands(size, 0, dtype), gpu)
    aligned = copies(given)
    wanted = case.run(aligned, "native")
    for offset in (1, 2, 3):
        for shifted in {0, len(given) - 1}:
            homes = [t.new_full((size + 16,), 7.0) for t in given]
            starts = [8 + offset * (k == shifted) for k in range(len(given))]
            views = [h[s : s + size].copy_(t) for h, s, t in zip(homes, starts, given, strict=True)]
            assert_same_bits([case.run(views, "native"), views], [wanted, aligned])
            for home, start in zip(homes, starts, strict=True):
                assert (home[:start] == 7).all() and (home[start + size :] == 7).all()


@each_rule
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, *NARROW], ids=str)
def test_a_bad_value_spoils_what_it_spoils_on_the_cpu(gpu, case, bad, dtype):
    on_cpu = case.operands(41, 1, dtype)
    on_cpu[1 if "grad" in case.rule.operands else 0][::3] = bad
    on_gpu = copies(on_cpu, gpu)
    sums = case.run(on_gpu, "native"), case.run(on_cpu, "auto")
    for got, wanted in [*zip(on_gpu, on_cpu, strict=True), sums]:
        assert torch.equal(got.isfinite().cpu(), wanted.isfinite())


@each_rule
def test_a_row_does_not_depend_on_its_place_in_the_table(gpu, case):
    sizes = [0, 5, 0, 0, 9000, 1, 4096, 4097, 0]
    assert_rows_run_as_if_alone(case, [copies(case.operands(n, n), gpu) for n in sizes])


@pytest.mark.parametrize("case", [ADAM, ENERGY], ids=repr)
def test_more_rows_than_one_launch_holds(gpu, case):
    on_cpu = [case.operands(1 + row % 7, row) for row in range(450)]
    on_gpu = [copies(row, gpu) for row in on_cpu]
    got, wanted = run_table(case, on_gpu, "native"), run_table(case, on_cpu, "auto")
    torch.testing.assert_close([got, on_gpu], [wanted, on_cpu], check_device=False)


@pytest.mark.parametrize("case", [BY_NAME["stochastic-SPIKE_SLAB"], ENERGY], ids=repr)
def test_rows_that_differ_in_format_or_lack_an_operand(gpu, case):
    dtypes = [torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.float64]
    rows = [copies(case.operands(4100 + i, i, dtype), gpu) for i, dtype in enumerate(dtypes)]
    rows[0][-1] = None
    assert_rows_run_as_if_alone(case, rows)


def test_a_sum_over_more_tiles_than_a_block_has_threads(gpu):
    assert_matches_reference(ENERGY, copies(ENERGY.operands(257 * 4096 + 1, 0), gpu))


def test_each_chain_has_its_own_noise_settings_and_sums(gpu):
    results = []
    for device, backend in ((gpu, "native"), ("cpu", "auto")):
        momenta = [torch.zeros(3, size, device=device) for size in (7, 4099)]  # unaligned chains
        sums = torch.zeros(2, 3, 1, dtype=torch.float64, device=device)
        common = {"chains": 3, "backend": backend}
        columns = [momenta, [None, None]]
        launch(rules.DRAW_MOMENTUM, columns, np.empty(0), step=2**40, sums=sums, **common)
        launch(rules.SOFT_THRESHOLD, [momenta], np.linspace(0, 1, 6), **common)
        results.append([sums, *momenta])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4, check_device=False)


def test_strided_and_overlapping_rows(gpu):
    values = torch.full((9000,), 5.0, device=gpu)
    rows = [values, values[10:], values[::2]]
    launch(rules.SOFT_THRESHOLD, [rows], np.ones(1), backend="native")
    assert values[:4].tolist() == [3, 4, 3, 4] and values[-4:].tolist() == [2, 3, 2, 3]

    sums = values.new_empty((2, 3), dtype=torch.float64)
    columns = [values[-4::2], values[:4]], [None, None], [None, None]
    launch(rules.ENERGY, columns, np.array([2.0, 1, 1]), sums=sums, backend="native")
    assert sums.tolist() == [[0, 4, 2], [0, 14, 4]]


def test_a_bad_last_row_leaves_the_first_alone(gpu):
    good, counter = torch.ones(3, device=gpu), torch.zeros((), dtype=torch.float64)
    column = [good, good.long()]
    with pytest.raises(TypeError, match=r"tensor 1 is torch\.int64"):
        launch(rules.SOFT_THRESHOLD, [column], np.ones(1), step=[counter, 0], backend="native")
    assert (good == 1).all() and counter == 0
