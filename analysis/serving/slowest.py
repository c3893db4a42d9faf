"""Which latency made each request slow, and why: in sum for those that missed the SLO, and in words for the worst."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base import numbers
from harness.analysis.powerlog.model import Floats
from harness.analysis.schema.serving import Misses, Slo, SlowRequest
from harness.analysis.serving import causes
from harness.analysis.serving.client import SloOutcome
from harness.analysis.serving.front_end import front_end_ms
from harness.analysis.serving.replicas import ReplicaSteps, ServedSteps
from harness.analysis.serving.requests import TimedRequests, in_parts
from harness.analysis.serving.slo import over_limits
from harness.analysis.serving.steps import JoinedSteps

_SHOWN = 10
_LATENCIES = ("ttft", "tpot", "e2e")
_TTFT, _TPOT, _E2E = range(3)
_STRETCHES = (" before its first token", " after its first token", "")  # that each latency covers
NO_CAUSE = -1


@dataclass(frozen=True)
class ReplicaSplits:
    """`causes.split_ms` of the requests' stays in one replica: up to each one's first token, and up to its last."""

    served: ReplicaSteps
    steady: JoinedSteps  # its steps without their stalls
    ttft_ms: Floats
    e2e_ms: Floats

    @classmethod
    def of(cls, served: ReplicaSteps) -> Self:
        timed, joined = served.requests, served.joined
        planned_s = np.where(timed.completed, timed.seconds("planned"), np.nan)
        steady = joined.without_stalls()
        ttft_ms = causes.split_ms(joined, steady, planned_s, timed.seconds("first"), first_token=True)
        e2e_ms = causes.split_ms(joined, steady, planned_s, timed.seconds("last"), first_token=False)
        return cls(served, steady, ttft_ms, e2e_ms)


@dataclass(frozen=True)
class Splits:
    """The same of a load's requests, over all of their stays."""

    replicas: Sequence[ReplicaSplits]
    ttft_ms: Floats
    e2e_ms: Floats
    front_end_ms: Floats  # a part of each one's time outside

    @classmethod
    def of_load(cls, served: ServedSteps) -> Self:
        replicas = list(map(ReplicaSplits.of, served.replicas))
        return cls(
            replicas=replicas,
            ttft_ms=served.over_stays([one.ttft_ms for one in replicas]),
            e2e_ms=served.over_stays([one.e2e_ms for one in replicas]),
            front_end_ms=served.over_stays([front_end_ms(one.requests, one.joined) for one in served.replicas]),
        )

    def longest_stay(self, at: int, latency: int, cause: int) -> tuple[ReplicaSplits, int]:
        """The replica in which a cause added most to a request's latency, and the request's place there."""
        stays = [(one, int(own)) for one in self.replicas for own in np.flatnonzero(one.served.places == at)]

        def added_ms(stay: tuple[ReplicaSplits, int]) -> float:
            first_ms, whole_ms = stay[0].ttft_ms[stay[1], cause], stay[0].e2e_ms[stay[1], cause]
            return float((first_ms, whole_ms - first_ms, whole_ms)[latency])

        return max(stays, key=added_ms)

    def streaming_ms(self, at: NDArray[np.intp]) -> Floats:
        """Of these requests, from the first token to the last.

        What the engine did while the first token travelled was no part of that time, so the parts are cut to fit it.
        """
        added_ms = self.e2e_ms[at] - self.ttft_ms[at]
        parts_ms, whole_ms = np.maximum(added_ms, 0), np.maximum(added_ms.sum(axis=1), 0)
        return np.asarray(parts_ms * (whole_ms / np.maximum(parts_ms.sum(axis=1), 1e-12))[:, None])

    def parts_ms(self, latency: NDArray[np.int8], at: NDArray[np.intp]) -> Floats:
        """Of these requests, over the time that each one's latency covers."""
        return np.asarray(np.choose(latency[at, None], [self.ttft_ms[at], self.streaming_ms(at), self.e2e_ms[at]]))

    def main_causes(self, latency: NDArray[np.int8], at: NDArray[np.intp], excess_ms: Floats) -> NDArray[np.intp]:
        """Time outside is named for the front end where that is most of it."""
        parts_ms = self.parts_ms(latency, at)
        cause = causes.main_causes(parts_ms, excess_ms)
        in_front_end = (latency[at] != _TPOT) & (self.front_end_ms[at] >= parts_ms[:, causes.OUTSIDE] / 2)
        return np.where((cause == causes.OUTSIDE) & in_front_end, causes.FRONT_END, cause)


@dataclass(frozen=True)
class Slowness:
    latency: NDArray[np.int8]  # of `_LATENCIES`, the one that is furthest over its limit, or nearest to it
    score: Floats  # that latency over its limit; with no SLO, TTFT
    cause: NDArray[np.int8]  # of SLOW_CAUSES, or NO_CAUSE


def slowness(timed: TimedRequests, slo: Slo | None, splits: Splits | None) -> Slowness:
    limits_ms = slo.limits_ms if slo else {"ttft": 1.0}
    latency, score = np.full(len(timed), _TTFT, np.int8), np.full(len(timed), -np.inf)
    for name, limit_ms in limits_ms.items():
        ratio = getattr(timed.latencies, f"{name}_ms") / limit_ms
        latency[ratio > score] = _LATENCIES.index(name)
        score = np.fmax(score, ratio)
    cause = np.full(len(timed), NO_CAUSE, np.int8)
    if splits:
        known = np.flatnonzero(np.isfinite(splits.e2e_ms[:, 0]) & (score > 0))
        for part in in_parts(len(known)):
            at = known[part]
            excess_ms = _excess_ms(timed, at, latency[at], score[at]) if slo else np.zeros(len(at))
            cause[at] = splits.main_causes(latency, at, excess_ms)
    return Slowness(latency, score, cause)


def _excess_ms(timed: TimedRequests, at: NDArray[np.intp], latency: NDArray[np.int8], score: Floats) -> Floats:
    """How much sooner each request would have had to be, to meet its limit."""
    whole_ms, first_ms = timed.latencies.e2e_ms[at], timed.latencies.ttft_ms[at]
    time_ms = np.choose(latency, [first_ms, whole_ms - first_ms, whole_ms])
    return np.asarray(time_ms * (1 - 1 / score))


def misses(timed: TimedRequests, slo: Slo, outcome: SloOutcome, slow: Slowness) -> Misses:
    missed = outcome.counted & ~outcome.within
    over = {name: int(requests.sum()) for name, requests in over_limits(slo, timed.latencies).items()}
    counts = np.bincount(slow.cause[missed & (slow.cause != NO_CAUSE)], minlength=1)
    prompts = timed.numbers("prompt_tokens")[missed & timed.completed]
    return Misses(
        requests=int(missed.sum()),
        failed=int((missed & ~timed.completed).sum()),
        ttft=over.get("ttft", 0),
        tpot=over.get("tpot", 0),
        e2e=over.get("e2e", 0),
        cause=causes.SLOW_CAUSES[counts.argmax()] if counts.any() else None,
        with_cause=int(counts.max()) or None,
        median_prompt_tokens=float(np.nanmedian(prompts)) if np.isfinite(prompts).any() else None,
    )


def slowest(timed: TimedRequests, slow: Slowness, splits: Splits | None, energy_j: Floats | None) -> list[SlowRequest]:
    worst = np.argsort(-slow.score, kind="stable")[:_SHOWN]
    return [_describe(timed, int(at), slow, splits, energy_j) for at in worst if np.isfinite(slow.score[at])]


class _Explanation(NamedTuple):
    words: str
    behind: int | None = None  # the request whose prompt held it up the longest
    detail: str = ""  # follows the words


def _describe(
    timed: TimedRequests, at: int, slow: Slowness, splits: Splits | None, energy_j: Floats | None
) -> SlowRequest:
    one, cause = timed.only(at), int(slow.cause[at])
    [prompt], [tpot_ms] = one.numbers("prompt_tokens"), one.latencies.tpot_ms
    if splits and cause != NO_CAUSE:
        explanation = _from_steps(timed, at, slow, splits)
    else:
        explanation = _Explanation(_from_client(one, int(slow.latency[at])))
    return SlowRequest(
        request=int(one.numbers("request")[0]),
        id=str(one.column("id").iloc[0]),
        prompt_tokens=int(prompt) if np.isfinite(prompt) else None,
        output_tokens=int(one.numbers("output_tokens")[0]),
        ttft_ms=float(one.latencies.ttft_ms[0]),
        tpot_ms=float(tpot_ms) if np.isfinite(tpot_ms) else None,
        e2e_ms=float(one.latencies.e2e_ms[0]),
        latency=_LATENCIES[slow.latency[at]],
        cause=None if cause == NO_CAUSE else causes.SLOW_CAUSES[cause],
        behind=explanation.behind,
        explanation=explanation.words + explanation.detail,
        split=causes.as_split(splits.e2e_ms[[at]]) if splits else None,
        ttft_split=causes.as_split(splits.ttft_ms[[at]]) if splits else None,
        streaming_split=causes.as_split(splits.streaming_ms(np.array([at]))) if splits else None,
        energy_j=None if energy_j is None else float(energy_j[at]),
    )


def _from_steps(timed: TimedRequests, at: int, slow: Slowness, splits: Splits) -> _Explanation:
    """Its figure is of the stretch that its latency covers. It says so where that of its whole life differs."""
    latency, cause = int(slow.latency[at]), int(slow.cause[at])
    part = causes.OUTSIDE if cause == causes.FRONT_END else cause
    time_ms = splits.parts_ms(slow.latency, np.array([at]))[0, part]
    explanation = _of_cause(timed, at, latency, cause, time_ms, splits)
    if _ms(time_ms) == _ms(splits.e2e_ms[at, part]):
        return explanation
    return explanation._replace(words=explanation.words + _STRETCHES[latency])


def _of_cause(timed: TimedRequests, at: int, latency: int, cause: int, time_ms: float, splits: Splits) -> _Explanation:
    one, time = timed.only(at), _ms(time_ms)
    if cause in (causes.WAITING, causes.OTHERS_PREFILL):
        stay, own = splits.longest_stay(at, latency, cause)
        ahead = causes.prompts_ahead(stay.steady, own, *_held_up_s(stay, own, latency, cause))
        return _held_up(stay.served.requests, ahead, cause, time_ms)
    if cause == causes.OWN_PREFILL:
        return _Explanation(f"spent {time} on its own {_prompt(one)}")
    if cause == causes.DECODE:
        return _Explanation(f"spent {time} decoding {one.numbers('output_tokens')[0]:,.0f} tokens")
    if cause == causes.PREEMPTION:
        return _Explanation(f"lost {time} to preemption", detail=", when the KV cache was full")
    if cause == causes.KV_TRANSFER:
        return _Explanation(f"spent {time} on the transfer of its KV cache")
    if cause == causes.STALL:
        return _Explanation(f"lost {time} while the engine stalled")
    if cause == causes.FRONT_END:
        detail = f", {_ms(splits.front_end_ms[at])} of it in the server's front end"
        return _Explanation(f"spent {time} outside the engine", detail=detail)
    return _Explanation(_sent_late(one, latency, time_ms) or f"spent {time} outside the engine")


def _held_up_s(splits: ReplicaSplits, at: int, latency: int, cause: int) -> tuple[float, float]:
    """The stretch of a request's life in which other prompts can have added to its latency, less the stalls."""
    one, joined = splits.served.requests.only(at), splits.served.joined
    [first_s], [last_s] = (joined.unstalled_s(one.seconds(name)) for name in ("first", "last"))
    if latency == _TPOT:
        return first_s, last_s
    queued_s = splits.steady.queued_s[at]
    if cause == causes.WAITING:
        return queued_s, queued_s + splits.ttft_ms[at, causes.WAITING] / 1e3
    return queued_s, first_s if latency == _TTFT else last_s


def _held_up(timed: TimedRequests, ahead: causes.Ahead | None, cause: int, time_ms: float) -> _Explanation:
    """It names another request only if prompts explain half of the time."""
    waited, time = cause == causes.WAITING, _ms(time_ms)
    if not ahead or ahead.time_ms < time_ms / 2:
        return _Explanation(f"waited {time} in the queue" if waited else f"lost {time} to other requests' prompts")
    lost = f"waited {time} behind" if waited else f"lost {time} to"
    theirs = timed.only(ahead.longest)
    number = int(theirs.numbers("request")[0])
    whose = f"request {number}'s {_prompt(theirs)}"
    if ahead.requests == 1 or ahead.longest_ms > time_ms / 2:
        return _Explanation(f"{lost} {whose}", number)
    return _Explanation(
        f"{lost} {ahead.requests:,} other prompts", number, f", {_ms(ahead.longest_ms)} of it for {whose}"
    )


def _from_client(one: TimedRequests, latency: int) -> str:
    ttft_ms, e2e_ms = one.latencies.ttft_ms[0], one.latencies.e2e_ms[0]
    if late := _sent_late(one, latency, ttft_ms if latency == _TTFT else e2e_ms):
        return late
    if latency == _TTFT or (latency == _E2E and ttft_ms > e2e_ms / 2):
        return f"took {_ms(ttft_ms)} to the first token of its {_prompt(one)}"
    return f"took {_ms(e2e_ms - ttft_ms)} to stream {one.numbers('output_tokens')[0]:,.0f} tokens"


def _sent_late(one: TimedRequests, latency: int, of_ms: float) -> str | None:
    [lag_ms] = one.send_lag_ms()
    if latency == _TPOT or lag_ms <= of_ms / 2:
        return None
    return f"was sent {_ms(lag_ms)} late by the client"


def _prompt(one: TimedRequests) -> str:
    [tokens] = one.numbers("prompt_tokens")
    return f"{tokens:,.0f}-token prompt" if np.isfinite(tokens) else "prompt"


def _ms(value_ms: float) -> str:
    return numbers.milliseconds(float(value_ms)).text
