"""Writes one replica's steps into the run folder as they finish on the device.

An adapter calls `claim_replica` as its engine starts, and makes the writer in the thread that runs the steps. Then it
calls `scheduled` for each decision of the scheduler, and `step_began` and `step_ended` around each that has tokens.
If it knows why the scheduler admitted no more, it sets `held_by` before the step ends.
"""

import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness.analysis.runfolder.files import replica_files
from harness.analysis.runfolder.steplog import UNKNOWN, WRITE_EVERY_S, HeldBy, StepRow
from harness.steplog.clock import ClockMark, DeviceClock, DeviceSpan, device_span
from harness.steplog.faults import complain
from harness.steplog.rolling import RollingFiles, is_rolling
from harness.steplog.rows import HEADERS, NewRows, as_text
from harness.steplog.step import ScheduledBatch, ScheduledTokens
from harness.steplog.tracker import BatchTracker

_MOST_UNWRITTEN = 100_000  # steps; only a disk that hangs lets them pile up
_Row = TypeVar("_Row")


class StepDrafts(NamedTuple):
    """A step's columns of speculation."""

    decode_positions: int
    drafts: int
    drafted_tokens: int
    accepted_tokens: int
    start: ClockMark | None


# A plain tuple costs the engine's thread least: its tokens, its limit, the host's two times, its mark, its drafts and
# its discarded tokens.
LaunchedStep = tuple[ScheduledTokens, int, int, int, ClockMark, StepDrafts | None, int]


def claim_replica(folder: Path, local_rank: int = 0) -> int:
    """Begin the files of the first replica that has none, and return its number. So a lone engine is always 0.

    The search starts at its data-parallel rank on this machine, so that one server's replicas keep their own numbers.
    """
    replica = local_rank
    while not _is_ours(folder / replica_files(replica).steps):
        replica += 1
    for name in replica_files(replica):
        (folder / name).touch(0o644)
    HEADERS.append_to(folder, replica_files(replica))
    return replica


def _is_ours(path: Path) -> bool:
    """Of engines that start at once, only one can make the file."""
    try:
        path.touch(0o644, exist_ok=False)  # `nsys launch` clears the umask
    except FileExistsError:
        return False
    return True


class _WholeFiles(NamedTuple):
    """A run's own log, which only grows."""

    folder: Path
    replica: int

    def append(self, rows: NewRows) -> None:
        as_text(rows.steps, rows.requests, rows.changes).append_to(self.folder, replica_files(self.replica))


class StepLogWriter:
    """Leaves the writing to a thread. A fault of its own ends the log, and nothing else.

    Most steps decode just what the one before did. An adapter may leave out `scheduled` for a batch in which nothing
    prefills, finishes or is preempted, if `decoded_the_same` says so of its tokens.
    """

    def __init__(self, folder: Path, replica: int, clock: DeviceClock) -> None:
        self._files = RollingFiles(folder, replica) if is_rolling(folder) else _WholeFiles(folder, replica)
        self._clock = clock
        self._tracker = BatchTracker()
        self.decoded_the_same = self._tracker.decoded_the_same
        self._steps = 0
        self._began: tuple[ScheduledTokens, int] | None = None
        self._launched: deque[LaunchedStep] = deque()
        self.held_by = HeldBy.UNKNOWN.value
        self._device_free_ns = 0
        self.stopped = False

    def start(self) -> None:
        threading.Thread(target=self._keep_writing, name="harness-steps", daemon=True).start()

    def scheduled(self, batch: ScheduledBatch) -> None:
        if self.stopped:
            return
        try:
            self._tracker.update(self._steps, batch)
        except Exception as error:
            self.stop(repr(error))

    def step_began(self, tokens: ScheduledTokens, began_ns: int) -> None:
        self._began = tokens, began_ns

    def step_ended(self) -> None:
        """All of its work has been launched."""
        if self.stopped or not self._began:
            return
        tokens, began_ns = self._began
        launched_ns = time.time_ns()
        try:
            self._note_launched((tokens, self.held_by, began_ns, launched_ns, self._clock.mark(launched_ns), None, 0))
        except RuntimeError as error:  # CUDA's, which the engine will meet and tell of by itself
            self.stop(error)

    def add_step(self, step: LaunchedStep) -> None:
        """In place of those two, for an adapter that marks its steps itself and tells them once they are over."""
        if not self.stopped:
            self._note_launched(step)

    def _note_launched(self, step: LaunchedStep) -> None:
        self._steps += 1
        self._launched.append(step)
        if len(self._launched) > _MOST_UNWRITTEN:
            self.stop("the disk does not keep up")

    def write(self) -> None:
        """In this order, no step is taken without its changes, and no change without its request."""
        unfinished = self._tracker.unfinished()
        steps = self._take_finished_steps()
        changes = _take(self._tracker.changes)
        self._files.append(NewRows(_take(self._tracker.requests), changes, steps, unfinished))

    def stop(self, cause: object) -> None:
        self.stopped = True
        complain(f"The server's steps are no longer recorded: {cause}.")

    def _take_finished_steps(self) -> list[StepRow]:
        steps = []
        while self._launched:
            tokens, held_by, began_ns, launched_ns, mark, drafts, discarded = self._launched[0]
            marked_ns = self._clock.read_ns(mark)
            if marked_ns is None:
                break
            self._launched.popleft()
            span = device_span(began_ns, marked_ns, self._device_free_ns)
            self._device_free_ns = span.end_ns
            columns = began_ns, launched_ns, *span, *tokens, held_by, *self._draft_columns(drafts, span), discarded
            steps.append(StepRow._make(columns))
        return steps

    def _draft_columns(self, drafts: StepDrafts | None, span: DeviceSpan) -> tuple[int, ...]:
        if not drafts:
            return UNKNOWN, 0, 0, 0, 0
        marked_ns = None if drafts.start is None else self._clock.read_ns(drafts.start)
        start_ns = 0 if marked_ns is None else min(max(marked_ns, span.start_ns), span.end_ns)
        return (*drafts[:-1], start_ns)

    def _keep_writing(self) -> None:
        try:
            while not self.stopped:
                time.sleep(WRITE_EVERY_S)
                self.write()
        except Exception as error:
            self.stop(error)


def _take(rows: list[_Row]) -> list[_Row]:
    """The other thread may append meanwhile."""
    taken = rows[:]
    del rows[: len(taken)]
    return taken
