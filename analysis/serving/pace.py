"""Whether a server kept pace with a load's arrivals, and the time that the load's rates are taken over.

A rising latency alone does not show an overload: a burst or a hiccup near the end makes one too. But a server that is
behind works as fast as it can. So the queue grows only if, while it was behind, it made tokens more slowly than the
load asks for them.

A server that takes every request into its batch queues none, and slows all of them instead. It does so too while it
merely fills. Its steps then grow no faster than the square root of the time, and under an overload they grow faster.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.analysis.powerlog.model import Floats, RowNumbers
from harness.analysis.schema.serving import STRETCHES
from harness.analysis.serving.conversation_pace import beginning_s, steady_part, turns_each
from harness.analysis.serving.requests import TimedRequests

FEWEST_LIVES = 2  # a load tells whether it is sustained only if it lasts for this many requests' times
SETTLED_LIVES = 5  # and after this many, the time that the server takes to fill hardly shows
_FEWEST_REQUESTS = 2 * STRETCHES  # for a trend
_EARLY = slice(2, 4)  # of the stretches; those before them only fill the server
_TOLERANCE = 0.01  # the smallest overload that counts
_LEAST_DELAY_S, _LEAST_QUEUE = 0.1, 3  # seconds and requests; less is jitter
_SLOWED_BY_FILLING = 1.7  # at most: the root of the last stretch's time over the early ones'
_SHORTEST_BACKLOG = 0.2  # of the load's time
_BACKLOG_PARTS = 5  # their median pace is not moved by a hiccup
_CATCHING_UP = 1.25  # times the load's pace
BATCH_LIVES = 1 / 3  # requests that all arrive within this part of one's time are a batch, with no rate of their own


class Pace(NamedTuple):
    sustained: bool | None  # None for a closed loop, and for a load that is too short to tell
    requests_s: float | None  # the time that its requests a second are over
    tokens_s: float | None


def pace_of(timed: TimedRequests) -> Pace:
    whole_s = timed.duration_s or None
    if timed.entry["concurrency"] or len(timed) < 2 or not timed.completed.any():
        return Pace(None, whole_s, whole_s)
    return _of_conversations(timed) if turns_each(timed) > 1 else _of_arrivals(timed)


def _of_conversations(timed: TimedRequests) -> Pace:
    """Their turns go on after the last has begun, so only a sustained load is taken over the time of its arrivals."""
    steady = steady_part(timed)
    sustained = _of_arrivals(steady).sustained if steady else None
    over_s = beginning_s(timed) if sustained else timed.duration_s
    return Pace(sustained, over_s, over_s)


def _of_arrivals(timed: TimedRequests) -> Pace:
    whole_s, flow = timed.duration_s or None, _Flow(timed)
    if flow.queued_tokens_per_s:
        queued_s = max(flow.arrivals_s, flow.until_drain_s(), flow.tokens / flow.queued_tokens_per_s)
        return Pace(False, queued_s, queued_s)
    sustained = flow.sustained_without_queue()
    is_batch = flow.arrivals_s <= BATCH_LIVES * flow.life_s
    if is_batch:
        return Pace(sustained, whole_s, whole_s)
    requests_s = flow.arrivals_s if sustained else max(flow.arrivals_s, flow.until_drain_s())
    return Pace(sustained, requests_s, max(requests_s, flow.life_s))  # no answer's tokens come sooner than it ends


def tokens_by(timed: TimedRequests, times_s: Floats) -> Floats:
    """How many had come by each time. A request's are taken to come evenly, from its first to its last."""
    first_s, tokens = timed.seconds("first"), timed.numbers("output_tokens")
    stream_s = np.maximum(timed.seconds("last") - first_s, 1e-9)
    return np.array([np.nansum(tokens * np.clip((time_s - first_s) / stream_s, 0, 1)) for time_s in times_s])


def request_life_s(timed: TimedRequests) -> float:
    """How long a request takes with no queue: a short wait for its first token, and the mean time after that."""
    done = timed.completed
    if not done.any():
        return 0.0
    sent_s, first_s, last_s = (timed.seconds(name)[done] for name in ("sent", "first", "last"))
    return float(np.quantile(first_s - sent_s, 0.1) + np.mean(last_s - first_s))


@dataclass(frozen=True)
class _Flow:
    """The arrivals of an open load in which some request completed, and the tokens that came back."""

    timed: TimedRequests

    @cached_property
    def life_s(self) -> float:
        return request_life_s(self.timed)

    @cached_property
    def arrivals_s(self) -> float:
        timed = self.timed
        last_s = float(timed.seconds("planned").max())
        if timed.entry["arrivals_end_ns"] and timed.entry["status"] == "done":
            return max(last_s, (timed.entry["arrivals_end_ns"] - timed.origin_ns) / 1e9)
        return last_s * len(timed) / (len(timed) - 1)  # each request stands for the gap after it

    def until_drain_s(self) -> float:
        """When the last request ended, less what it would have taken at the server's quickest."""
        done = self.timed.completed
        tokens, token_s = self.timed.numbers("output_tokens")[done], self._token_s[done]
        of_long_answers_s = token_s[np.isfinite(token_s) & (2 * tokens >= self._mean_tokens)]
        quickest_token_s = of_long_answers_s.min() if len(of_long_answers_s) else 0.0
        unhindered_s = self._wait_s[done].min() + quickest_token_s * (tokens - 1)
        return float(np.max(self.timed.seconds("last")[done] - unhindered_s))

    @cached_property
    def queued_tokens_per_s(self) -> float | None:
        """The server's pace while requests waited ever longer for their first tokens. None if they did not."""
        if not self._stretches:
            return None
        waits_s = np.array([np.median(self._wait_s[stretch]) for stretch in self._stretches])
        return self._pace_behind(waits_s - waits_s.min())

    def sustained_without_queue(self) -> bool | None:
        is_long_enough = self.arrivals_s >= FEWEST_LIVES * self.life_s
        if not self._stretches:
            return True if is_long_enough and self._ended_with_no_backlog() else None
        streams_s = self._streams_s()
        early_stream_s = streams_s[_EARLY].mean()
        if self._pace_behind(streams_s - early_stream_s):
            is_still_filling = streams_s[-1] <= _SLOWED_BY_FILLING * early_stream_s
            return None if is_still_filling else False
        return True if is_long_enough else None

    @cached_property
    def _stretches(self) -> list[RowNumbers]:
        """Of the requests that were not turned away. Too few for a trend have none."""
        answered = np.flatnonzero(np.isfinite(self._wait_s))
        return np.array_split(answered, STRETCHES) if len(answered) >= _FEWEST_REQUESTS else []

    def _ended_with_no_backlog(self) -> bool:
        return self.until_drain_s() <= self.arrivals_s + max(self.life_s, _LEAST_DELAY_S)

    def _streams_s(self) -> Floats:
        """A mean answer's time in each. Those that end after the arrivals are left out, as the drain speeds them."""
        in_time_s = np.where(self.timed.seconds("last") <= self.arrivals_s, self._token_s, np.nan)
        each_s, token_s = [], 0.0
        for stretch in self._stretches:
            known_s = in_time_s[stretch][np.isfinite(in_time_s[stretch])]
            if len(known_s):
                token_s = float(np.median(known_s))
            each_s.append(token_s)
        return np.asarray(np.array(each_s) * (self._mean_tokens - 1))

    def _pace_behind(self, delays_s: Floats) -> float | None:
        """In tokens a second, since the delay was half of the last requests'. None unless it is too slow for the load.

        A server that stood still and then caught up at speed has shown that it can do more.
        """
        of_overload_s = _TOLERANCE * max(self.arrivals_s, SETTLED_LIVES * self.life_s)
        if delays_s[-1] <= max(of_overload_s, _LEAST_DELAY_S, _LEAST_QUEUE / self._rate):
            return None
        last_on_time = np.flatnonzero(delays_s <= delays_s[-1] / 2)[-1]
        start_s = self.timed.seconds("sent")[self._stretches[last_on_time + 1][0]]
        end_s = max(self.arrivals_s, np.nanmax(self.timed.seconds("first")))
        if end_s - start_s < max(_SHORTEST_BACKLOG * self.arrivals_s, self.life_s / 2):
            return None
        edges_s = np.linspace(start_s, end_s, _BACKLOG_PARTS + 1)
        tokens_per_s = np.diff(tokens_by(self.timed, edges_s)) / np.diff(edges_s)
        asked_per_s = self._asked_tokens_per_s()
        if np.median(tokens_per_s) >= (1 - _TOLERANCE) * asked_per_s or tokens_per_s.max() > _CATCHING_UP * asked_per_s:
            return None
        return float(tokens_per_s.mean())

    def _asked_tokens_per_s(self) -> float:
        """A request that the server turned away asks nothing of it."""
        return float(self._rate * np.isfinite(self._wait_s).mean() * self._mean_tokens)

    @property
    def _rate(self) -> float:
        return self.timed.entry["rate"] or len(self.timed) / max(self.arrivals_s, 1e-9)

    @property
    def tokens(self) -> float:
        return self._mean_tokens * int(self.timed.completed.sum())

    @cached_property
    def _mean_tokens(self) -> float:
        return float(self.timed.numbers("output_tokens")[self.timed.completed].mean())

    @cached_property
    def _wait_s(self) -> Floats:
        """For the first token. One that timed out without any waited at least that long."""
        first_s = self.timed.seconds("first")
        unanswered = np.isnan(first_s) & self.timed.failed_as("timeout")
        return np.asarray(np.where(unanswered, self.timed.seconds("end"), first_s) - self.timed.seconds("sent"))

    @cached_property
    def _token_s(self) -> Floats:
        tokens = self.timed.numbers("output_tokens")
        stream_s = self.timed.seconds("last") - self.timed.seconds("first")
        return np.asarray(stream_s / np.where(tokens > 1, tokens - 1, np.nan))
