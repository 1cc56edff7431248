"""Tables of several rows and chains, in any layout, give what each row gives alone."""

import numpy as np
import pytest
import torch

from rule_cases import CASES
from softleap import _native
from softleap.kernels import launch, rules

each_backend = pytest.mark.parametrize("backend", ["native", "reference"])


@each_backend
@pytest.mark.parametrize("case", CASES[::3], ids=repr)
def test_a_row_does_not_depend_on_its_place_in_the_table(case, backend, threads):
    threads(2)
    sizes = [5, 0, 9000, 1, 300, 4097]
    together = [case.operands(size, size) for size in sizes]
    settings = np.array([case.settings[name] for name in case.rule.settings], dtype=np.float64)
    sums = torch.zeros(len(sizes), 1, len(case.rule.sums), dtype=torch.float64)
    columns = [list(column) for column in zip(*together, strict=True)]
    launch(case.rule, columns, settings, seed=11, step=3, keys=sizes, sums=sums, backend=backend)
    for size, row, row_sums in zip(sizes, together, sums, strict=True):
        alone = case.operands(size, size)
        alone_sums = case.run(alone, backend, keys=[size])
        torch.testing.assert_close([*row, row_sums[0]], [*alone, alone_sums], rtol=0, atol=0)


@each_backend
@pytest.mark.parametrize("step", [1, 2], ids=["gapless", "strided"])
def test_each_chain_has_its_own_settings_and_sums(backend, step):
    flat = torch.arange(24.0).reshape(2, 12)
    wanted = flat.clone()
    thresholds = np.array([[[1.0], [2.0]], [[3.0], [4.0]]])
    for row, cut in enumerate([slice(0, 4, step), slice(4, 10, step)]):
        wanted[:, cut] = (wanted[:, cut] - torch.tensor(thresholds[row])).clamp(min=0)
    views = [flat[:, :4:step], flat[:, 4:10:step]]
    launch(rules.SOFT_THRESHOLD, [views], thresholds, chains=2, backend=backend)
    assert torch.equal(flat, wanted)

    sums = torch.empty(2, 2, 3, dtype=torch.float64)
    laplace = np.array([rules.Force.LAPLACE, 1.0, 1.0])
    columns = (views, [None, None], [None, None])
    launch(rules.ENERGY, columns, laplace, chains=2, sums=sums, backend=backend)
    assert sums[..., 1].tolist() == [view.sum(1).tolist() for view in views]


@each_backend
def test_rows_that_share_memory_run_in_turn(backend, threads):
    threads(2)
    values = torch.full((50_000,), 5.0)
    launch(rules.SOFT_THRESHOLD, [[values, values[10:], values]], np.ones(1), backend=backend)
    assert (values[:10] == 3).all() and (values[10:] == 2).all()


@each_backend
def test_a_bad_last_row_leaves_the_first_alone(backend):
    good, counter = torch.ones(3), torch.zeros((), dtype=torch.float64)
    column = [good, torch.ones(3, dtype=torch.int64)]
    with pytest.raises(TypeError, match=r"tensor 1 is torch\.int64"):
        launch(rules.SOFT_THRESHOLD, [column], np.ones(1), step=[counter, 0], backend=backend)
    assert (good == 1).all() and counter == 0


def test_settings_and_sums_of_the_wrong_size_are_refused():
    values = torch.ones(3)
    with pytest.raises(ValueError, match="settings"):
        launch(rules.SOFT_THRESHOLD, [[values]], np.ones(2))
    with pytest.raises(ValueError, match="sums"):
        launch(rules.DRAW_MOMENTUM, [[values], [None]], np.empty(0), sums=torch.empty(2).double())
    assert (values == 1).all()


def test_an_instruction_set_that_the_machine_lacks_is_refused():
    before = _native.selected_isa()
    with pytest.raises(ValueError, match=f"SOFTLEAP_ISA: this machine runs .*{before}"):
        _native.select_isa("mmx")
    assert _native.selected_isa() == before
