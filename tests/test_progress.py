"""The progress display, in a log and on a real terminal."""

import itertools
import os
import pty
import subprocess
import sys

from harness.progress import ProgressDisplay

UNTIL_DRAWN = """
import threading
from harness.progress import ProgressDisplay
drawn = threading.Event()
with ProgressDisplay(log_each=True, gauges=lambda: drawn.set() or "250 W") as display:
    display.update("Timing [red]a bs=1", 0.5)
    drawn.wait()
    display.say("[b]out of memory")
"""


def test_a_log_gets_each_update_only_if_asked(capsys):
    for log_each in (False, True):
        with ProgressDisplay(log_each=log_each) as display:
            display.update("Timing \x1b[2J", 0.5)
    assert capsys.readouterr() == ("", "Timing \\x1b[2J\n")


def test_a_log_repeats_the_same_work_ever_more_seldom(capsys):
    display, ticks, said = ProgressDisplay(), itertools.count(1), []

    def wait(_):
        tick = next(ticks)
        said.extend([tick - 1] * capsys.readouterr().err.count("\n"))
        display.update("Starting" if tick <= 30 else "Loading", 0)
        return tick > 32

    display._done.wait = wait
    with display:
        display._thread.join()
    assert said == [1, 2, 4, 8, 16, 28, 31, 32]


def test_a_terminal_gets_a_bar_with_the_readings_and_names_stay_text():
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb") as terminal:
        env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
        subprocess.run([sys.executable, "-P", "-c", UNTIL_DRAWN], stderr=terminal, env=env, check=True)
        shown = screen.read(2**16).decode()
    assert all(part in shown for part in ("Timing [red]a bs=1 50%", "250 W", "[b]out of memory"))
