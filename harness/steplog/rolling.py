"""The step log of a server that was started with `HARNESS_STEP_LOG`: in parts, under a cap, and through a full disk.

An engine's plugin calls `adopt_step_log` before it reads the environment, and needs nothing else. All other work here
is done by the writer's thread. `harness.analysis.runfolder.steplog_parts` has the layout.
"""

import contextlib
import json
import math
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.secrets import mask_command
from harness.analysis.runfolder.files import ENGINE_INFO, SERVER_FILES
from harness.analysis.runfolder.steplog import UNKNOWN, ChangeRow, RequestRow
from harness.analysis.runfolder.steplog_parts import (
    PART_INFO,
    SERVER_INFO,
    LoggingServer,
    LogPart,
    PartPlace,
    server_name,
)
from harness.environment import RECORD_STEPS, RUN_DIR, STEP_LOG, STEP_LOG_MB
from harness.steplog.cap import DiskCap
from harness.steplog.faults import complain, or_go_on
from harness.steplog.rows import HEADERS, LogText, NewRows, as_text

USUAL_CAP_MB, LEAST_CAP_MB = 1000, 1
_PARTS = 16  # to a cap, at least
_LARGEST_PART_BYTES = 4_000_000
_RETRY_S = 1.0
_EMPTY_PART_BYTES = 7 * 4096  # the disk's blocks for its folder and its files


def adopt_step_log() -> None:
    """Make a folder for this start of the server, and tell it and its children to record there, as in a run's.

    Inside a run of ours, that run's own log is kept instead, whole.
    """
    if not os.environ.get(STEP_LOG) or RUN_DIR in os.environ:
        return
    with or_go_on(f"{STEP_LOG} gets no steps"):
        root = Path(os.environ[STEP_LOG]).expanduser().absolute()
        server = LoggingServer(time.time_ns(), _own_command())
        folder = root / server_name(server.started_ns, os.getpid())
        folder.mkdir(parents=True)
        (folder / SERVER_INFO).write_text(json.dumps(server._asdict()))
        cap_mb = _asked_cap_mb()
        os.environ.update({STEP_LOG: str(root), STEP_LOG_MB: str(cap_mb), RUN_DIR: str(folder), RECORD_STEPS: "1"})


def is_rolling(folder: Path) -> bool:
    return str(folder.parent) == os.environ.get(STEP_LOG)


def _own_command() -> list[str]:
    is_module = sys.orig_argv[1:2] == ["-m"]
    return mask_command(["python", *sys.orig_argv[1:]] if is_module else [Path(sys.argv[0]).name, *sys.argv[1:]])


def _asked_cap_mb() -> float:
    given = os.environ.get(STEP_LOG_MB) or USUAL_CAP_MB
    with contextlib.suppress(ValueError):
        if LEAST_CAP_MB <= float(given) < math.inf:
            return float(given)
    complain(f"{STEP_LOG_MB} is {given!r}, and must be a number from {LEAST_CAP_MB}. The cap is {USUAL_CAP_MB:,} MB.")
    return USUAL_CAP_MB


@dataclass(slots=True)
class _Unfinished:
    row: RequestRow
    number: int  # in the open part
    change: ChangeRow | None = None  # its latest, with the step's number from the server's start


class RollingFiles:
    """One replica's parts. While none can be written its rows are lost, but it keeps track of what is under way."""

    def __init__(self, server: Path, replica: int) -> None:
        cap_bytes = int(_asked_cap_mb() * 1e6)
        self._server, self._replica = server, replica
        self._cap = DiskCap(server.parent, cap_bytes)
        self._full_bytes = min(cap_bytes // _PARTS, _LARGEST_PART_BYTES)
        self._descriptions: dict[str, bytes] = {}
        self._part: LogPart | None = None
        self._part_bytes = self._part_first_step = self._part_requests = 0
        self._steps = self._requests = 0  # since the server's start
        self._unfinished: dict[int, _Unfinished] = {}
        self._ahead: list[ChangeRow] = []  # of steps that the device has not reached
        self._failed_s: float | None = None

    def append(self, rows: NewRows) -> None:
        if not (rows.steps or rows.changes or rows.requests):
            return
        if self._needs_part():
            self._begin_part()
        requests_before = self._requests
        text = as_text(rows.steps, rows.requests, self._follow(rows))
        self._write(text)
        kept = {*rows.unfinished, *range(requests_before, self._requests), *(row.request for row in self._ahead)}
        for number in self._unfinished.keys() - kept:
            del self._unfinished[number]

    def _needs_part(self) -> bool:
        if self._failed_s is not None:
            return time.monotonic() - self._failed_s >= _RETRY_S
        if not self._part or self._part_bytes >= self._full_bytes:
            return True
        return not (self._part.path / SERVER_FILES.steps).exists()  # it was dropped while this replica was idle

    def _follow(self, rows: NewRows) -> list[ChangeRow]:
        """Take note of the rows. Returns the changes that are due, in the open part's numbers."""
        for row in rows.requests:
            self._unfinished[self._requests] = _Unfinished(row, self._part_requests)
            self._requests += 1
            self._part_requests += 1
        self._steps += len(rows.steps)
        changes, self._ahead, due = self._ahead + rows.changes, [], []
        for change in changes:
            if change.step > self._steps:
                self._ahead.append(change)
                continue
            request = self._unfinished[change.request]
            request.change = change
            due.append(ChangeRow(change.step - self._part_first_step, request.number, *change[2:]))
        return due

    def _begin_part(self) -> None:
        self._part_bytes, self._part_first_step, self._part_requests = 0, self._steps, len(self._unfinished)
        carried = list(self._unfinished.values())
        for number, request in enumerate(carried):
            request.number = number
        changes = [self._as_of_now(one.change, one.number) for one in carried if one.change and _has_tokens(one.change)]
        follows = self._part is not None
        place = PartPlace(self._steps, self._requests, list(self._unfinished), len(changes), follows)
        opening = as_text([], [request.row for request in carried], changes)
        part = LogPart(self._server, self._replica, time.time_ns())
        try:
            self._make(part, place, opening)
        except OSError as error:
            shutil.rmtree(part.path, ignore_errors=True)
            self._fail(error)
        else:
            self._part, self._failed_s = part, None

    def _as_of_now(self, change: ChangeRow, number: int) -> ChangeRow:
        """What drafts have added to its sequence since the change is not known yet."""
        grown = (self._steps - change.step) * (change.prefill_tokens + change.decode_tokens)
        decoded = UNKNOWN if grown else change.decoded_tokens
        context = change.context_tokens + grown
        return change._replace(step=0, request=number, context_tokens=context, decoded_tokens=decoded)

    def _make(self, part: LogPart, place: PartPlace, opening: LogText) -> None:
        """Its place goes last: a part that has one is whole."""
        for name in (SERVER_INFO, ENGINE_INFO):  # they are kept, since the folder may be emptied
            with contextlib.suppress(FileNotFoundError):
                self._descriptions[name] = (self._server / name).read_bytes()
        files = self._descriptions | {PART_INFO: json.dumps(place._asdict()).encode()}
        self._cap.make_room(_EMPTY_PART_BYTES + sum(map(len, [*opening, *files.values()])), part)
        part.path.mkdir(parents=True)
        HEADERS.append_to(part.path, SERVER_FILES)
        opening.append_to(part.path, SERVER_FILES)
        for name, content in files.items():
            (part.path / name).write_bytes(content)

    def _write(self, text: LogText) -> None:
        if not self._part:
            return
        size_bytes = sum(map(len, text))
        try:
            self._cap.make_room(size_bytes, self._part)
            text.append_to(self._part.path, SERVER_FILES)
        except OSError as error:
            self._fail(error)
        self._part_bytes += size_bytes

    def _fail(self, error: OSError) -> None:
        if self._failed_s is None:
            complain(f"The server's steps are not recorded until {self._server.parent} can be written again: {error}.")
        self._part, self._failed_s = None, time.monotonic()


def _has_tokens(change: ChangeRow) -> bool:
    return change.prefill_tokens + change.decode_tokens > 0
