"""Reads the parts of step logs that a watch has kept, for a stretch of its time, as one log for each replica."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.courses import courses_of
from harness.analysis.runfolder.files import SERVER_FILES, WATCHED_STEPS
from harness.analysis.runfolder.steplog import ChangeRow, RequestRow, StepRow
from harness.analysis.runfolder.steplog_parts import (
    PART_INFO,
    LogPart,
    PartPlace,
    disk_use,
    lead_in,
    read_server,
    servers_in,
)
from harness.analysis.runfolder.steplog_reader import StepLog, followed_by, read_columns, step_log_from

STRETCH_BYTES = 64 * 10**6  # of the files, that are analyzed at once: about half a million steps
_Columns = dict[str, Any]


class TimeWindow(NamedTuple):
    start_ns: int
    end_ns: int

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


class WatchedLog(NamedTuple):
    """One replica's steps in a stretch, with those around it that its requests need."""

    log: StepLog
    ended: NDArray[np.bool_]  # the requests that ended in the stretch, and whose beginnings the log has
    has_gap: bool  # some of the stretch's steps are lost

    def then(self, later: "WatchedLog") -> "WatchedLog":
        ended = np.append(self.ended, later.ended)
        return WatchedLog(followed_by(self.log, later.log), ended, self.has_gap or later.has_gap)


@dataclass(frozen=True)
class KeptSteps:
    """Making one reads no step. It and its methods raise HarnessError for a damaged file."""

    places: dict[LogPart, PartPlace]  # in order

    @classmethod
    def of(cls, folder: Path) -> Self:
        """`folder` is the run's."""
        parts = [part for server in servers_in(folder / WATCHED_STEPS) for part in LogPart.all_of(server)]
        return cls({part: _place(part) for part in parts if (part.path / PART_INFO).exists()})

    def requests(self) -> int:
        """About how many there are."""
        return sum(self.places[lane[-1]].first_request - self.places[lane[0]].first_request for lane in self._lanes())

    def begins_after(self, time_ns: int) -> bool:
        """Whether some replica's steps up to a later time have been dropped."""
        return any(self.places[lane[0]].first_step and lane[0].began_ns > time_ns for lane in self._lanes())

    def stretches(self, whole: TimeWindow) -> list[TimeWindow]:
        """The time in pieces that are small enough to analyze, and each of one command's server."""
        parts = sorted(self.places, key=lambda part: part.began_ns)
        sums_bytes = np.cumsum([0, *(disk_use(part.path).disk_bytes for part in parts)])
        count = math.ceil(sums_bytes[-1] / STRETCH_BYTES)
        firsts = np.searchsorted(sums_bytes, np.linspace(0, sums_bytes[-1], count + 1)[1:-1])
        cuts_ns = {parts[at].began_ns for at in firsts if at < len(parts)} | set(self._new_commands_ns())
        inside_ns = sorted(cut_ns for cut_ns in cuts_ns if whole.start_ns < cut_ns < whole.end_ns)
        return [TimeWindow(*ends) for ends in pairwise([whole.start_ns, *inside_ns, whole.end_ns])]

    def busiest(self, stretches: Sequence[TimeWindow]) -> TimeWindow:
        """That with the most requests under way, since the server last started with another command."""

        def under_way(stretch: TimeWindow) -> float:
            within = (part for part in self.places if stretch.start_ns <= part.began_ns < stretch.end_ns)
            return fmean([len(self.places[part].carried) for part in within] or [-1])

        since_ns = max(self._new_commands_ns(), default=0)
        return max([one for one in stretches if one.start_ns >= since_ns] or stretches[-1:], key=under_way)

    def during(self, stretch: TimeWindow) -> dict[int, WatchedLog]:
        """By replica. A restarted server's steps follow those of the one before."""
        logs: dict[int, WatchedLog] = {}
        for lane in self._lanes():
            for unbroken in self._unbroken(_parts_for(lane, stretch)):
                if not (found := _watched(unbroken, stretch)):
                    continue
                replica, began_ns = lane[0].replica, found.log.steps.end_ns[0]
                while replica in logs and logs[replica].log.steps.end_ns[-1] > began_ns:  # two servers at once
                    replica += 1
                logs[replica] = logs[replica].then(found) if replica in logs else found
        return logs

    def _lanes(self) -> list[list[LogPart]]:
        """The parts of each replica of each server."""
        return [list(parts) for _, parts in groupby(self.places, lambda part: (part.server, part.replica))]

    def _new_commands_ns(self) -> Iterator[int]:
        """When a server started with other settings than the one before it."""
        firsts = [next(parts) for _, parts in groupby(self.places, lambda part: part.server)]
        for before, part in pairwise(firsts):
            earlier, later = read_server(before.path), read_server(part.path)
            if earlier and later and earlier.command != later.command:
                yield later.started_ns

    def _unbroken(self, parts: Sequence[LogPart]) -> Iterator[list["_PartRows"]]:
        run: list[_PartRows] = []
        for part in parts:
            rows = _PartRows.of(part, self.places[part])
            if run and not rows.follows(run[-1]):
                yield run
                run = []
            run.append(rows)
        if run:
            yield run


def _place(part: LogPart) -> PartPlace:
    try:
        place = part.read_place()
        np.array([place.first_step, place.first_request, place.carried_changes, *place.carried], np.int64)
    except (OSError, ValueError, TypeError) as error:
        raise HarnessError(f"Cannot read {part.path / PART_INFO}: {error}.", "Restore or delete its folder.") from error
    return place


def _parts_for(lane: list[LogPart], stretch: TimeWindow) -> list[LogPart]:
    """A part is named a moment after its first step, so one more is taken at the end."""
    first = max(sum(part.began_ns <= stretch.start_ns for part in lane) - 1, 0)
    last = sum(part.began_ns <= stretch.end_ns for part in lane)
    return lead_in(lane, lane[first]) + lane[first : last + 1]


class _PartRows(NamedTuple):
    place: PartPlace
    steps: _Columns
    requests: _Columns
    changes: _Columns

    @classmethod
    def of(cls, part: LogPart, place: PartPlace) -> Self:
        kinds = zip(SERVER_FILES, (StepRow, RequestRow, ChangeRow), strict=True)
        return cls(place, *(read_columns(part.path / name, kind) for name, kind in kinds))

    @property
    def new_requests(self) -> int:
        return len(self.requests["request_id"]) - len(self.place.carried)

    def follows(self, before: "_PartRows") -> bool:
        next_step = before.place.first_step + len(before.steps["end_ns"])
        next_request = before.place.first_request + before.new_requests
        return self.place.follows and (self.place.first_step, self.place.first_request) == (next_step, next_request)


def _joined(parts: Sequence[_PartRows]) -> tuple[_Columns, _Columns, _Columns]:
    """As if they had been written as one, which is numbered as the first is."""
    first = parts[0].place
    requests, changes = [parts[0].requests], [parts[0].changes]
    for part in parts[1:]:
        place = part.place
        requests.append({name: column[len(place.carried) :] for name, column in part.requests.items()})
        own = {name: column[place.carried_changes :] for name, column in part.changes.items()}
        since_start = np.append(place.carried, place.first_request + np.arange(part.new_requests + 1)).astype(np.int64)
        among_carried = np.searchsorted(first.carried, since_start)
        numbers = among_carried + np.maximum(since_start - first.first_request, 0)
        own["request"] = numbers[np.minimum(own["request"], len(numbers) - 1)].astype(np.int32)
        own["step"] = own["step"] + (place.first_step - first.first_step)
        changes.append(own)
    return _stacked([part.steps for part in parts]), _stacked(requests), _stacked(changes)


def _stacked(tables: Sequence[_Columns]) -> _Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _watched(parts: Sequence[_PartRows], stretch: TimeWindow) -> WatchedLog | None:
    """None if none of its steps is in the stretch."""
    steps, requests, changes = _joined(parts)
    has_left = _has_left(changes, len(requests["request_id"]), len(steps["end_ns"]))
    log = step_log_from(steps, requests, changes)
    if not log or log.steps.end_ns[-1] <= stretch.start_ns or log.steps.end_ns[0] > stretch.end_ns:
        return None
    courses = courses_of(log)
    ended_ns = log.steps.end_ns[courses.last_step]
    ended = has_left & courses.in_a_step & (stretch.start_ns < ended_ns) & (ended_ns <= stretch.end_ns)
    ended[: len(parts[0].place.carried)] = False
    begins_late = parts[0].place.first_step > 0 and log.steps.end_ns[0] > stretch.start_ns
    return WatchedLog(log, ended, bool(begins_late))


def _has_left(changes: _Columns, requests: int, steps: int) -> NDArray[np.bool_]:
    """For each request, whether its last change took it out of the batch, and not by a preemption."""
    known = np.flatnonzero((changes["request"] < requests) & (changes["step"] <= steps))
    is_leaving = (changes["prefill_tokens"] + changes["decode_tokens"] == 0) & (changes["preempted"] == 0)
    last = np.full(requests, -1)
    np.maximum.at(last, changes["request"][known], known)
    return np.asarray(np.append(is_leaving, False)[last])
