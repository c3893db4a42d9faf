"""A load's requests joined to the steps of every replica. What one replica served is a small load of its own.

A request that several served in turn, as a prefill server and a decode server do, has a stay in each. Its stays follow
one another without a gap, so their parts add up to what the client saw.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats, RowNumbers
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.steps import JoinedSteps, MatchedLog, covers, join_steps

NO_REPLICA = -1
_MOST_UNLOGGED = 0.02  # of the requests that completed. Any more were served by a replica whose steps we lack


@dataclass(frozen=True, kw_only=True)
class _Stays(TimedRequests):
    """Some of a load's requests, with each one's times cut to its stay in one replica."""

    from_s: Floats
    until_s: Floats
    load_s: float

    def part(self, places: slice | RowNumbers) -> Self:
        return replace(super().part(places), from_s=self.from_s[places], until_s=self.until_s[places])

    def seconds(self, name: str) -> Floats:
        return np.clip(super().seconds(name), self.from_s, self.until_s)

    @cached_property
    def duration_s(self) -> float:
        return self.load_s


@dataclass(frozen=True)
class ReplicaSteps:
    replica: int
    places: RowNumbers  # of its requests in the load, in order
    requests: TimedRequests
    joined: JoinedSteps


@dataclass(frozen=True)
class ServedSteps:
    """The arrays have an entry for each of the load's requests."""

    replicas: Sequence[ReplicaSteps]  # those that ran a step during the load
    replica: NDArray[np.int16]  # the last to serve it, which made its answer; NO_REPLICA if it is in no step
    prefill_replica: NDArray[np.int16]  # the first

    @cached_property
    def hands_over(self) -> bool:
        """Whether, as a rule, one server computes a request's prompt and another its answer."""
        return bool(2 * np.count_nonzero(self.replica != self.prefill_replica) > (self.replica != NO_REPLICA).sum())

    @cached_property
    def cached_tokens(self) -> Floats:
        """In the cache of the replica that got it first. NaN if it is in no step."""
        tokens = np.full(len(self.replica), np.nan)
        for one in self.replicas:
            is_first = self.prefill_replica[one.places] == one.replica
            tokens[one.places[is_first]] = one.joined.cached_tokens[is_first]
        return tokens

    def by_bin(self, of_steps: Callable[[JoinedSteps], NDArray[np.number]], edges_s: Floats) -> Floats:
        """What all replicas' steps bring between these times."""
        sums = (one.joined.running_sum(of_steps(one.joined)).until(edges_s) for one in self.replicas)
        return np.diff(sum(sums, np.zeros(len(edges_s))))

    def by_request(self, of_replicas: Iterable[Floats]) -> Floats:
        """Adds up rows for each replica's requests. In those and in the result, a last row is of other clients'."""
        rows = list(of_replicas)
        summed = np.zeros((len(self.replica) + 1, *rows[0].shape[1:]))
        for one, own in zip(self.replicas, rows, strict=True):
            summed[one.places] += own[:-1]
            summed[-1] += own[-1]
        return summed

    def over_stays(self, of_replicas: Sequence[Floats]) -> Floats:
        """Adds up each request's figures in its replicas. NaN where it is in no step."""
        if len(self.replicas[0].places) == len(self.replica) and len(self.replicas) == 1:
            return of_replicas[0]  # a million requests' are not copied
        summed = np.zeros((len(self.replica), *of_replicas[0].shape[1:]))
        for one, own in zip(self.replicas, of_replicas, strict=True):
            summed[one.places] += own
        summed[self.replica == NO_REPLICA] = np.nan
        return summed


def join_replicas(timed: TimedRequests, logs: Mapping[int, MatchedLog], replicas: int = 1) -> ServedSteps | None:
    """None if the logs lack a part of the load. The server has at least this many `replicas`."""
    if not any(covers(matched, timed) for matched in logs.values()):
        return None
    is_alone = max(replicas, len(logs)) == 1
    shares = {number: (np.arange(len(timed)), timed) for number in logs} if is_alone else _shares(timed, logs)
    found = [
        ReplicaSteps(number, places, requests, joined)
        for number, (places, requests) in shares.items()
        if (joined := join_steps(requests, logs[number]))
    ]
    first, last = _first_and_last(found, len(timed))
    unlogged = np.count_nonzero(timed.completed & (last == NO_REPLICA))
    if (last == NO_REPLICA).all() or (not is_alone and unlogged > _MOST_UNLOGGED * timed.completed.sum()):
        return None
    return ServedSteps(found, last, first)


def _shares(timed: TimedRequests, logs: Mapping[int, MatchedLog]) -> dict[int, tuple[RowNumbers, TimedRequests]]:
    """Each replica's places and requests. One hands a request over when it is done with it and the next has it."""
    visits = [matched.visits(timed) for matched in logs.values()]
    place, arrived_s, began_s, ended_s = map(np.concatenate, zip(*visits, strict=True))
    order = np.lexsort((began_s, place))
    handed_over = place[order[1:]] == place[order[:-1]]
    before, after = order[:-1][handed_over], order[1:][handed_over]
    from_s, until_s = np.full(len(place), -np.inf), np.full(len(place), np.inf)
    from_s[after] = until_s[before] = np.minimum(np.maximum(arrived_s[after], ended_s[before]), began_s[after])

    shares: dict[int, tuple[RowNumbers, TimedRequests]] = {}
    edges = np.cumsum([0, *(len(visit.places) for visit in visits)])
    for number, own in zip(logs, map(slice, edges[:-1], edges[1:]), strict=True):
        part = timed.part(place[own])
        known = (getattr(part, one.name) for one in fields(TimedRequests))
        shares[number] = place[own], _Stays(*known, from_s=from_s[own], until_s=until_s[own], load_s=timed.duration_s)
    return shares


def _first_and_last(replicas: Sequence[ReplicaSteps], requests: int) -> NDArray[np.int16]:
    ends = np.full((2, requests), NO_REPLICA, np.int16)
    for one in replicas:
        is_first = is_last = np.isfinite(one.joined.queued_s)
        if isinstance(one.requests, _Stays):
            is_first, is_last = is_first & np.isinf(one.requests.from_s), is_last & np.isinf(one.requests.until_s)
        ends[0, one.places[is_first]], ends[1, one.places[is_last]] = one.replica, one.replica
    return ends
