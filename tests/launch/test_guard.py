"""Nothing that a command started outlives us."""

import os
import subprocess
import sys
import time

import psutil

from harness.launch.processes import Child

# A plain child, one that ignores SIGTERM, a daemon, and an orphan with no environment.
FAMILY = "sleep 300 & (trap '' TERM; sleep 300) & (setsid sleep 300 &); (env -i sleep 300 &); echo ready; wait"
OWNER = f"""
from harness.launch.processes import Child
Child(["sh", "-c", {FAMILY!r}], on_line=lambda line: print(line, flush=True)).process.wait()
"""


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sigkill_ends_the_command_and_all_that_it_started():
    with subprocess.Popen([sys.executable, "-Pc", OWNER], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(family) >= 6
    deadline = time.monotonic() + 60
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(filter(alive, family)) == []


def test_an_ordinary_end_leaves_no_guard_and_no_descriptor():
    before = psutil.Process().children(), os.listdir("/proc/self/fd")  # noqa: PTH208
    child = Child(["sleep", "300"])
    child.kill_all()
    child.kill_all()
    assert (psutil.Process().children(), os.listdir("/proc/self/fd")) == before  # noqa: PTH208
