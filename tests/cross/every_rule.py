"""Checks every rule in each type and some sparse networks, and prints the instruction sets."""

import torch

from rule_cases import CASES, assert_matches_reference
from softleap import _native
from sparse_cases import assert_equal_to_rounding, random_network, run_natively, runner_of

for case in CASES:
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        assert_matches_reference(case, case.operands(600, 0, dtype))
for seed in range(12):
    network, shape = random_network(seed)
    x = torch.randn(17, *shape)
    assert_equal_to_rounding(run_natively(runner_of(network, x), x), network, x)
print(*_native.available_isas())
