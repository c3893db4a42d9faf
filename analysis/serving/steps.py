"""The server's steps during one load, on that load's clock, and which of its requests each one served."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats, RowNumbers
from harness.analysis.runfolder.steplog import ID_BYTES
from harness.analysis.runfolder.steplog_reader import Counts, LoggedSteps, Spans, StepLog
from harness.analysis.serving.requests import TimedRequests, in_parts

_DELIVERY_S = 1.0  # from a step to the client, with the tenth of a second that a kill loses


@dataclass(frozen=True)
class RunningSum:
    """A quantity that each step brings evenly over its own time, summed up to any moment."""

    begin_s: Floats
    end_s: Floats
    sums: Floats  # before each step, and after the last

    def until(self, time_s: Floats) -> Floats:
        step = np.minimum(np.searchsorted(self.end_s, time_s), len(self.end_s) - 1)
        begin_s = self.begin_s[step]
        done = np.clip((time_s - begin_s) / np.maximum(self.end_s[step] - begin_s, 1e-12), 0, 1)
        return np.asarray(self.sums[step] + done * (self.sums[step + 1] - self.sums[step]))

    def between(self, start_s: Floats, end_s: Floats) -> Floats:
        return self.until(end_s) - self.until(start_s)

    def total(self, start_s: Floats, end_s: Floats) -> float:
        """The sum of `between`, with little memory."""
        return sum(float(self.between(start_s[at], end_s[at]).sum()) for at in in_parts(len(start_s)))


@dataclass(frozen=True)
class JoinedSteps:
    steps: LoggedSteps
    origin_ns: int
    begin_s: Floats  # the end of the step before, while any request is under way; else the step's own start
    end_s: Floats
    spans: Spans  # cut to these steps. `request` is a place in the load, or its length for a request of another's
    queued_s: Floats  # when each of the load's requests reached the engine; NaN if it is in no step
    cached_tokens: Floats

    def running(self, amounts: NDArray[np.number]) -> RunningSum:
        return RunningSum(self.begin_s, self.end_s, np.append(0, np.cumsum(amounts, dtype=float)))

    @property
    def time_s(self) -> Floats:
        return self.end_s - self.begin_s

    @cached_property
    def prefill_s(self) -> Floats:
        """What its prompts added to each step: its time beyond the load's median step of as many decodes alone."""
        prefill, decode, time_s = self.steps.prefill_tokens, self.steps.decode_tokens, self.time_s
        pure = prefill == 0
        if not pure.any():
            return time_s * prefill / (prefill + decode)
        order = np.lexsort((time_s[pure], decode[pure]))
        sizes, starts, counts = np.unique(decode[pure][order], return_index=True, return_counts=True)
        alone_s = np.interp(decode, sizes, time_s[pure][order][starts + (counts - 1) // 2])
        return np.where(pure, 0, np.where(decode == 0, time_s, np.maximum(time_s - alone_s, 0)))


def covers(step_log: StepLog, timed: TimedRequests) -> bool:
    """Whether the record goes on to the load's last token. Half a load's steps would skew its causes and joules."""
    last_s = timed.seconds("last")[timed.completed].max(initial=0)
    return bool((step_log.steps.end_ns[-1] - timed.origin_ns) / 1e9 > last_s - _DELIVERY_S)


def join_steps(timed: TimedRequests, step_log: StepLog) -> JoinedSteps | None:
    """None if no step served any of the load's requests."""
    first = int(np.searchsorted(step_log.steps.end_ns, timed.origin_ns, side="right"))
    last = int(np.searchsorted(step_log.steps.start_ns, timed.origin_ns + int(timed.duration_s * 1e9)))
    place = _places(timed, step_log)
    spans = _within(step_log.spans, first, last, place)
    if not (spans.request < len(timed)).any():
        return None
    steps = LoggedSteps(**{name: column[first:last] for name, column in vars(step_log.steps).items()})
    end_s = np.maximum.accumulate((steps.end_ns - timed.origin_ns) / 1e9)
    before_s = np.append(-np.inf, end_s[:-1])
    own_start_s = np.clip((steps.start_ns - timed.origin_ns) / 1e9, before_s, end_s)
    begin_s = np.where(_carried_into(spans, len(end_s)), before_s, own_start_s)

    ours = np.flatnonzero(place < len(timed))
    reached_ns = np.maximum(step_log.requests.queued_ns[ours], step_log.requests.received_ns[ours])
    queued_s, cached = np.full((2, len(timed)), np.nan)
    queued_s[place[ours]] = np.maximum((reached_ns - timed.origin_ns) / 1e9, timed.seconds("sent")[place[ours]])
    cached[place[ours]] = step_log.requests.cached_tokens[ours]
    return JoinedSteps(steps, timed.origin_ns, begin_s, end_s, spans, queued_s, cached)


def _places(timed: TimedRequests, step_log: StepLog) -> Counts:
    """For each of the server's requests, its place in the load."""
    place = np.full(len(step_log.requests.request_id), len(timed), np.int32)
    near = np.unique(step_log.spans.request[step_log.steps.end_ns[step_log.spans.end_step - 1] > timed.origin_ns])
    if len(timed) and len(near):
        ids = timed.column("id").to_numpy().astype(f"S{ID_BYTES}")
        order = np.argsort(ids)
        for part in (near[at] for at in in_parts(len(near))):
            theirs = step_log.requests.request_id[part]
            found = order[np.minimum(np.searchsorted(ids, theirs, sorter=order), len(ids) - 1)]
            place[part] = np.where(ids[found] == theirs, found, len(timed))
    return place


def _within(spans: Spans, first: int, last: int, place: Counts) -> Spans:
    kept: RowNumbers = np.flatnonzero((spans.end_step > first) & (spans.first_step < last))
    kept = kept[np.argsort(place[spans.request[kept]], kind="stable")]
    cut = np.maximum(first - spans.first_step[kept], 0)
    return Spans(
        request=place[spans.request[kept]],
        first_step=np.maximum(spans.first_step[kept], first) - first,
        end_step=np.minimum(spans.end_step[kept], last) - first,
        prefill_tokens=spans.prefill_tokens[kept],
        decode_tokens=spans.decode_tokens[kept],
        context_tokens=spans.context_tokens[kept] + cut * (spans.prefill_tokens[kept] + spans.decode_tokens[kept]),
        preempted=spans.preempted[kept],
    )


def _carried_into(spans: Spans, steps: int) -> NDArray[np.bool_]:
    """The steps that go on with a request of the step before."""
    carried = np.cumsum(
        np.bincount(spans.first_step + 1, minlength=steps + 1) - np.bincount(spans.end_step, minlength=steps + 1)
    )[:steps].astype(bool)
    goes_on = (spans.request[1:] == spans.request[:-1]) & (spans.first_step[1:] == spans.end_step[:-1])
    carried[spans.first_step[1:][goes_on]] = True
    return carried
