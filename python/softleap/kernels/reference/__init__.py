"""The rules in plain PyTorch: the oracle for csrc/rules, and the back end of other devices.

A rule updates flat tensors of one type in place, and returns the terms of its sums.
"""
