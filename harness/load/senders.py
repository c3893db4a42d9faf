"""The processes that send a run's requests, as their parent sees them."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Self

from harness.analysis.base.errors import HarnessError
from harness.launch.workload import python_module
from harness.load.sender import Order, Report, Start, Stop

_LEAD_NS = 20_000_000  # for each process to learn of the start before it comes


class Senders:
    """They stay from one load to the next, and end with the block, or when this process dies."""

    def __init__(self) -> None:
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._busy: list[Connection] = []

    def __enter__(self) -> Self:
        self._add()  # it imports while the server starts
        return self

    def __exit__(self, *_: object) -> None:
        for link, process in self._processes.items():
            link.close()
            process.kill()
            process.wait()

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    def begin(self, order: Order, processes: int) -> Start:
        parts = order.traffic.split(processes)
        while len(self._processes) < len(parts):
            self._add()
        links = list(self._processes)[: len(parts)]
        with _alive():
            for link, part in zip(links, parts, strict=True):
                link.send(replace(order, traffic=part))
            for link in links:
                link.recv()
            start = Start(time.monotonic_ns() + _LEAD_NS, time.time_ns() + _LEAD_NS)
            for link in links:
                link.send(start)
        self._busy = links
        return start

    def reports(self, timeout_s: float) -> list[Report]:
        found, ready = [], wait(self._busy, timeout_s)
        for link in [link for link in self._busy if link in ready]:
            self._busy.remove(link)  # and stays out if an interruption leaves half a message in it
            with _alive():
                report: Report = link.recv()
            found.append(report)
            if not report.health:
                self._busy.append(link)
        return found

    def stop(self, how: Stop) -> None:
        for link in self._busy:
            with contextlib.suppress(OSError):
                link.send(how)

    def _add(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._processes[Connection(ours.detach())] = subprocess.Popen(
                [*python_module("harness.load.sender"), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches it only through us
            )


@contextlib.contextmanager
def _alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise HarnessError("A process that sends requests has died.", "Check this machine's free memory.") from error
