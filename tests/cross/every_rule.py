"""Checks every rule once in each type, and prints the instruction sets that were on offer."""

import torch

from rule_cases import CASES, assert_matches_reference
from softleap import _native

for case in CASES:
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        assert_matches_reference(case, case.operands(600, 0, dtype))
print(*_native.available_isas())
