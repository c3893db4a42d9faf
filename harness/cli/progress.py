"""Shows long work on stderr: one line that redraws on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.analysis.base.text import printable

_QUIET_S = 1.0  # work that ends sooner shows nothing
_REDRAW_S = 0.2
_LOG_EVERY_S = 5.0


@contextmanager
def progress_on_stderr() -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes what is being done and the fraction done.

    A thread draws, so the seconds go on while nsys converts a report and nothing calls that function.
    """
    state = "Reading"
    began_s, done, on_terminal = time.monotonic(), threading.Event(), sys.stderr.isatty()

    def update(what: str, fraction: float) -> None:
        nonlocal state
        state = printable(what)[:60] + (f" {fraction:.0%}" if fraction > 0 else "")

    def draw() -> None:
        width, wait_s = 0, _QUIET_S if on_terminal else _LOG_EVERY_S
        while not done.wait(wait_s):
            line = f"{state} ({time.monotonic() - began_s:.0f} s)"
            width, wait_s = max(width, len(line)), _REDRAW_S if on_terminal else _LOG_EVERY_S
            print(f"\r{line:{width}}" if on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
        if on_terminal and width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield update
    finally:
        done.set()
        thread.join()
