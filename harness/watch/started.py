"""A server that a watch starts. It has its own session and needs nothing of the watcher, so it outlives a crash."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import psutil

from harness.analysis.base.errors import HarnessError
from harness.environment import RECORD_STEPS, RUN_DIR, STEP_LOG
from harness.launch.processes import describe_exit
from harness.launch.workload import python_module
from harness.load.address import ServerAddress
from harness.load.metrics import plain_client
from harness.load.server import ServerPlan, is_ready

_POLL_S, _STOP_S = 0.2, 30
_LAST_LINES = 8


class StartedServer:
    def __init__(self, plan: ServerPlan, log: Path, steps: Path) -> None:
        self.address, self._log = ServerAddress.parse(plan.url), log
        own = {name: value for name, value in os.environ.items() if name not in (RUN_DIR, RECORD_STEPS)}
        self._keeper = subprocess.Popen(
            [*python_module("harness.watch.keeper"), str(log.absolute()), *plan.command],
            env={**own, STEP_LOG: str(steps.absolute()), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def runs(self) -> bool:
        return self._keeper.poll() is None

    @property
    def how_to_stop(self) -> str:
        return f"`kill -- -{self._keeper.pid}` stops it"

    def wait_until_ready(self) -> None:
        with plain_client(self.address, 2) as client:
            while not is_ready(client, self.address):
                self.check("Before it answered, the server")
                time.sleep(_POLL_S)

    def check(self, what: str) -> None:
        """Raises if it has ended."""
        if self.runs:
            return
        with self._log.open(errors="replace") as lines:
            output = "".join(f"\n  {line.rstrip()[:300]}" for line in deque(lines, _LAST_LINES))
        ending = f"{what} {describe_exit(self._keeper.returncode)}."
        raise HarnessError(f"{ending} Its last output:{output}\n" if output else ending, f"See {self._log}.")

    def stop(self) -> None:
        """Politely first, then by force, with all that it started."""
        family: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._keeper.pid).children(recursive=True) if self.runs else []
        try:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(_STOP_S)
        finally:
            self._signal(signal.SIGKILL)
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._keeper.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._keeper.pid, number)


@contextlib.contextmanager
def noting_hangup() -> Iterator[threading.Event]:
    """The event is set if the terminal closes. That ends the watch, but nobody asked for the server to stop."""
    hung_up, handler = threading.Event(), signal.getsignal(signal.SIGHUP)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield hung_up
        return

    def noted(number: int, frame: FrameType | None) -> None:
        hung_up.set()
        handler(number, frame)

    signal.signal(signal.SIGHUP, noted)
    try:
        yield hung_up
    finally:
        signal.signal(signal.SIGHUP, handler)
