"""Prints each benchmark group as ratios to softleap's time, beside the goal if there is one.

A goal is the least peer time / softleap time that we aim for.
"""

import statistics
import time
from collections import defaultdict

import pytest


def _seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@pytest.fixture
def enter(benchmark):
    """``enter(group, contender, function, goal=None)`` times one contender of a group. Ratios
    are to the contender named "softleap"."""

    def run(group, contender, function, goal=None):
        benchmark.group = group
        benchmark.extra_info.update(contender=contender, goal=goal)
        for _ in range(2):  # creates state, and compiles where that applies
            function()
        return benchmark(function)

    return run


@pytest.fixture
def versus(benchmark):
    """``versus(group, contender, ours, theirs, goal=None)`` times the two in alternation, so that
    a change in the machine's speed, which is common for memory, falls on both alike."""

    def run(group, contender, ours, theirs, goal=None):
        for function in (ours, theirs) * 2:
            function()
        cost = _seconds(ours) + _seconds(theirs)
        our_times = []

        def before_each_round():
            # A short call is timed after an untimed one, so that each side has the cache.
            warm = cost < 0.005
            if warm:
                ours()
            our_times.append(_seconds(ours))
            if warm:
                theirs()

        benchmark.group = group
        benchmark.pedantic(
            theirs, setup=before_each_round, rounds=max(15, min(1000, int(0.6 / cost)))
        )
        benchmark.extra_info.update(
            contender=contender, goal=goal, ours=statistics.median(our_times)
        )

    return run


def pytest_terminal_summary(terminalreporter, config):
    groups = defaultdict(dict)
    for result in config._benchmarksession.benchmarks:
        if "contender" in result.extra_info and result.stats.data:
            groups[result.group][result.extra_info["contender"]] = result
    terminalreporter.section("median time: the peer's, softleap's, and their ratio")
    for group, results in groups.items():
        terminalreporter.write_line(group)
        shared = results["softleap"].stats.median if "softleap" in results else None
        for name, result in results.items():
            line = f"  {name:<26}{result.stats.median * 1e6:>14,.1f} us"
            ours = result.extra_info.get("ours", shared)
            if ours and name != "softleap":
                ratio = result.stats.median / ours
                line += f"{ours * 1e6:>14,.1f} us{ratio:>10.2f}x"
                if goal := result.extra_info.get("goal"):
                    line += f"   goal {goal:.2f}x: {'met' if ratio >= goal else 'MISSED'}"
            terminalreporter.write_line(line)
