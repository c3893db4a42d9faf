"""Writes a server's steps into the run folder as they finish on the device."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any, Protocol

from harness.analysis.base.files import append_whole
from harness.analysis.runfolder.files import SERVER_BATCHES, SERVER_REQUESTS, SERVER_STEPS
from harness.analysis.runfolder.steplog import WRITE_EVERY_S, ChangeRow, RequestRow, StepRow
from harness.engines.vllm.inside.batches import BatchTracker
from harness.engines.vllm.inside.hook import complain
from harness.engines.vllm.inside.schedule import StepTokens

_MOST_UNWRITTEN = 100_000  # steps; only a disk that hangs lets them pile up


class DeviceClock(Protocol):
    def mark(self) -> Any: ...

    def read_ns(self, event: Any) -> int | None: ...


class ServerLog:
    """Listens to the hook, and leaves the writing to a thread. A fault of its own ends the log, and nothing else.

    A step starts when the host begins it, or when the step before it ends on the device if that is later.
    """

    def __init__(self, folder: Path, clock: DeviceClock | None) -> None:
        """Without a `clock` the times are the host's. Raises FileExistsError if another engine logs here."""
        self._folder, self._clock = folder, clock
        self._batches = BatchTracker()
        self._launched: deque[tuple[StepTokens, int, int, Any]] = deque()
        self._began: tuple[StepTokens, int] | None = None
        self._device_free_ns = 0
        self._stopped = False
        for name, row in (SERVER_STEPS, StepRow), (SERVER_REQUESTS, RequestRow), (SERVER_BATCHES, ChangeRow):
            (folder / name).touch(0o644, exist_ok=False)  # `nsys launch` clears the umask
            append_whole(folder / name, _lines([row._fields]))

    def start(self) -> None:
        threading.Thread(target=self._keep_writing, name="harness-steps", daemon=True).start()

    def scheduled(self, schedule: Any, prefilling: Set[str]) -> None:
        if self._stopped:
            return
        try:
            self._batches.update(schedule, prefilling)
        except Exception as error:  # the steps' ranges need none of this
            self._stop(repr(error))

    def step_began(self, tokens: StepTokens, began_ns: int) -> None:
        self._began = tokens, began_ns

    def step_ended(self) -> None:
        if self._stopped or not self._began:
            return
        try:
            self._launched.append((*self._began, time.time_ns(), self._clock and self._clock.mark()))
        except RuntimeError as error:  # CUDA's, which vLLM will meet and tell of by itself
            self._stop(error)
        if len(self._launched) > _MOST_UNWRITTEN:
            self._stop("the disk does not keep up")

    def write(self) -> None:
        """Steps go last, so that a kill leaves none without its requests."""
        steps = []
        while self._launched:
            tokens, began_ns, launched_ns, event = self._launched[0]
            end_ns = self._clock.read_ns(event) if self._clock else launched_ns
            if end_ns is None:
                break
            self._launched.popleft()
            start_ns = max(began_ns, self._device_free_ns)
            self._device_free_ns = max(start_ns, end_ns)
            steps.append((began_ns, launched_ns, start_ns, self._device_free_ns, *tokens))
        requests, changes = _take(self._batches.requests), _take(self._batches.changes)
        for name, rows in (SERVER_REQUESTS, requests), (SERVER_BATCHES, changes), (SERVER_STEPS, steps):
            if rows:
                append_whole(self._folder / name, _lines(rows))

    def _keep_writing(self) -> None:
        try:
            while not self._stopped:
                time.sleep(WRITE_EVERY_S)
                self.write()
        except Exception as error:
            self._stop(error)

    def _stop(self, cause: object) -> None:
        self._stopped = True
        complain(f"The server's steps are no longer recorded: {cause}.")


def _take(rows: list[Any]) -> list[Any]:
    """The other thread may append meanwhile."""
    taken = rows[:]
    del rows[: len(taken)]
    return taken


def _lines(rows: Iterable[tuple[object, ...]]) -> str:
    return "".join(f"{','.join(map(str, row))}\n" for row in rows)
