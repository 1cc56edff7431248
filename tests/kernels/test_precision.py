"""16-bit storage: exact where it can be, and unbiased where it cannot."""

import numpy as np
import pytest
import torch

from softleap.kernels import launch, rules

pytestmark = [
    pytest.mark.parametrize("backend", ["native", "reference"]),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]


def copy_into(stored, values, backend, step=0):
    rows = len(stored)
    restore = np.zeros(1)
    columns = [stored, values]
    launch(rules.KEEP_OR_RESTORE, columns, restore, step=step, keys=[0] * rows, backend=backend)


def test_every_bit_pattern_survives_a_round_trip(dtype, backend, isa):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide, back = torch.empty(2**16), torch.empty_like(values)
    copy_into([wide], [values.clone()], backend)
    copy_into([back], [wide], backend)
    torch.testing.assert_close(wide, values.float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(back, values, rtol=0, atol=0, equal_nan=True)


def test_any_nan_stays_a_nan(dtype, backend, isa):
    payloads = torch.tensor([0x7FFFFFFF, -1, 0x7F800001] * 20, dtype=torch.int32)
    stored = torch.zeros(60, dtype=dtype)
    copy_into([stored], [payloads.view(torch.float32)], backend)
    assert stored.isnan().all()


def test_one_element_rounds_without_bias_over_steps(dtype, backend):
    steps = 1000
    values = torch.tensor([1.0002, -0.3, 1234.5678, 1e-7, -3e-5])
    stored = [torch.empty(5, dtype=dtype) for _ in range(steps)]
    copy_into(stored, [values.clone() for _ in stored], backend, step=list(range(steps)))
    rounded = torch.stack(stored).double()
    place = rounded.amax(0) - rounded.amin(0)
    assert all(len(column.unique()) == 2 for column in rounded.T)
    # A choice between two neighbours has a standard deviation of at most half their distance.
    assert ((rounded.mean(0) - values).abs() < 5 * 0.5 * place / steps**0.5).all()
