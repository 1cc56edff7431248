"""Turns Ctrl-C, and a request to terminate, into a pause at the next safe point."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred(catch_termination: bool) -> Iterator[set[int]]:
    """Yields the signals received so far. A second of the same kind acts at once, as usual.
    A request to terminate is passed on when the body ends."""
    received: set[int] = set()
    usual: dict[int, Any] = {}

    def note(number: int, frame: object) -> None:
        received.add(number)
        signal.signal(number, usual[number])

    if threading.current_thread() is threading.main_thread():
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            usual[signal.SIGINT] = signal.default_int_handler
        if catch_termination and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            usual[signal.SIGTERM] = signal.getsignal(signal.SIGTERM)
    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)
