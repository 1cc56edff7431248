"""Results as Markdown tables."""

from typing import Any


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def table(results: list[dict[str, Any]]) -> str:
    """How many times as fast as the fastest peer softleap is, at each share of zeros."""
    ours = [name for name in results[0]["seconds"] if name.startswith("softleap")]
    heads = ["Model", "Fastest peer", "Its us", *(f"{float(n.split()[1]):.0%} zeros" for n in ours)]
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for result in results:
        seconds = result["seconds"]
        best, peer = min((time, name) for name, time in seconds.items() if name not in ours)
        cells = [result["name"], peer, _microseconds(best)]
        for name, goal in zip(ours, result.get("goals") or [0] * len(ours), strict=True):
            ratio = best / seconds[name]
            cells.append(f"{ratio:.2f}" + (f" (missed {goal})" if ratio < goal else ""))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
