"""Shows long work on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Self

from harness.analysis.base.text import printable, shortened

_QUIET_S = 1.0  # work that ends sooner shows nothing, and does not pay for importing rich
_REDRAW_S = 0.2
_LOG_EVERY_S = 5.0
_MOST_QUIET_TICKS = 12


class ProgressDisplay:
    """A thread draws within the `with` block, so the seconds go on while nothing calls `update`.

    A log gets a line now and then, or with `log_each` one per update. `gauges` gives live readings to show by the bar.
    """

    def __init__(self, *, log_each: bool = False, gauges: Callable[[], str] = str) -> None:
        on_terminal = sys.stderr.isatty()
        self._log_each, self._gauges = log_each and not on_terminal, gauges
        self._what, self._fraction, self._began_s = "Reading", 0.0, time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw if on_terminal else self._log, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def update(self, what: str, fraction: float) -> None:
        self._what, self._fraction = what, fraction
        if self._log_each:
            self.say(what)

    def say(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)  # while the bar shows, rich puts this above it

    def _state(self) -> str:
        share = f" {self._fraction:.0%}" if self._fraction > 0 else ""
        return f"{shortened(printable(self._what), 60)}{share} ({time.monotonic() - self._began_s:.0f} s)"

    def _log(self) -> None:
        """New work gets a line at once, and the same work at ever longer intervals."""
        what, ticks, due = None, 0, 1
        while not self._log_each and not self._done.wait(_LOG_EVERY_S):
            if self._what != what:
                what, ticks, due = self._what, 0, 1
            ticks += 1
            if ticks == due:
                self.say(self._state())
                due += min(due, _MOST_QUIET_TICKS)

    def _draw(self) -> None:
        if self._done.wait(_QUIET_S):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=1)
            while not self._done.wait(_REDRAW_S):
                text = f"{self._state()}  {self._gauges()}"
                bar.update(task, description=text, completed=self._fraction, refresh=True)
