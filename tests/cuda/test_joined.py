"""The reference back end as an accelerator runs it."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rule_cases import CASES, assert_matches_reference, copies
from softleap.kernels import launch, launcher, rules
from softleap.kernels.reference import joined
from softleap.kernels.reference.driver import Segment

each_case = pytest.mark.parametrize("case", CASES, ids=repr)
SIZES = [5, 0, 300, 1, 64, 257, 1000]


class CountWork(TorchDispatchMode):
    """Counts the operations that would each be a launch."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def settings_of(case):
    return np.array([case.settings[name] for name in case.rule.settings], dtype=np.float64)


def run(case, rows, settings, **options):
    sums = rows[0][0].new_full((len(rows), len(case.rule.sums)), torch.nan, dtype=torch.float64)
    columns = [list(column) for column in zip(*rows, strict=True)]
    launch(case.rule, columns, settings, seed=11, sums=sums, backend="reference", **options)
    return sums


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_joined_rows_get_what_each_gets_alone(accelerator, case, dtype, monkeypatch):
    monkeypatch.setattr(joined, "_SMALL", 1000)
    monkeypatch.setattr(joined, "CHUNK", 400)
    rows = [copies(case.operands(size, size, dtype), accelerator) for size in SIZES]
    alone = [copies(row) for row in rows]
    steps, settings = [3, 3, 3, 4, 3, 3, 3], np.tile(settings_of(case), (len(SIZES), 1))
    if case.rule.settings and case.rule.settings[0] != "force":
        settings[2::2, 0] *= 0.5

    wanted = [run(case, [row], settings[i], step=steps[i], keys=[i]) for i, row in enumerate(alone)]
    torch.testing.assert_close(run(case, rows, settings, step=steps), torch.cat(wanted))
    # Far below one place of bfloat16, so the dither is the same too.
    torch.testing.assert_close(rows, alone, rtol=1e-5, atol=1e-6)


@each_case
def test_one_row_matches_float64(accelerator, case):
    assert_matches_reference(case, copies(case.operands(777, 0), accelerator), "reference")


@pytest.mark.parametrize("name", ["ihl", "stochastic-pruning"])
def test_more_tensors_take_no_more_launches_or_checks_in_python(accelerator, name, monkeypatch):
    monkeypatch.delattr(launcher, "admit")
    (case,) = (case for case in CASES if case.name == name)
    counts = []
    for count in (2, 40):
        rows = [copies(case.operands(9, row, torch.bfloat16), accelerator) for row in range(count)]
        with CountWork() as work:
            run(case, rows, settings_of(case), step=3)
        counts.append(work.count)
    assert counts[0] == counts[1]


def test_rows_that_share_memory_run_in_turn(accelerator):
    values = torch.full((20,), 5.0, device=accelerator)
    launch(rules.SOFT_THRESHOLD, [[values, values[10:], values]], np.ones(1), backend="reference")
    assert values.tolist() == [3] * 10 + [2] * 10


@each_case
@pytest.mark.parametrize("sizes", [[9], [9, 6]], ids=["alone", "joined"])
def test_no_value_is_read_or_sent_by_the_host(case, sizes):
    """The meta device has no values to read, and refuses tensors from another device."""

    class OnlyMeta(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor)), func
            return func(*args, **(kwargs or {}))

    segments = []
    for key, size in enumerate(sizes):
        operands = copies(case.operands(size, 0, torch.bfloat16), "meta")
        sums = torch.zeros(len(case.rule.sums), dtype=torch.float64, device="meta")
        segments.append(Segment(operands, tuple(settings_of(case).tolist()), 0, key, 3, sums))
    with OnlyMeta():
        joined.run_segments(case.rule, segments, seed=11)
