"""Which latency made each request slow, and why: in sum for those that missed the SLO, and in words for the worst."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base import numbers
from harness.analysis.powerlog.model import Floats
from harness.analysis.schema.serving import TIME_CAUSES, Misses, Slo, SlowRequest
from harness.analysis.serving import causes
from harness.analysis.serving.client import SloOutcome
from harness.analysis.serving.requests import TimedRequests, in_parts
from harness.analysis.serving.slo import over_limits
from harness.analysis.serving.steps import JoinedSteps

_SHOWN = 10
_LATENCIES = ("ttft", "tpot", "e2e")
_TTFT, _TPOT, _E2E = range(3)
NO_CAUSE = -1


@dataclass(frozen=True)
class Splits:
    """`causes.split_ms` up to each request's first token, and up to its last."""

    load: JoinedSteps
    ttft_ms: Floats
    e2e_ms: Floats

    def of(self, latency: NDArray[np.intp], at: NDArray[np.intp]) -> Floats:
        """These requests' parts, over the time that each one's latency covers."""
        first_ms, whole_ms, which = self.ttft_ms[at], self.e2e_ms[at], latency[at, None]
        return np.where(which == _TTFT, first_ms, np.maximum(whole_ms - first_ms * (which == _TPOT), 0))


@dataclass(frozen=True)
class Slowness:
    latency: NDArray[np.intp]  # of `_LATENCIES`, the one that is furthest over its limit, or nearest to it
    score: Floats  # that latency over its limit; with no SLO, TTFT
    cause: NDArray[np.intp]  # of TIME_CAUSES, or NO_CAUSE


def slowness(timed: TimedRequests, slo: Slo | None, splits: Splits | None) -> Slowness:
    limits_ms = slo.limits_ms if slo else {"ttft": 1.0}
    latency, score = np.full(len(timed), _TTFT), np.full(len(timed), -np.inf)
    for name, limit_ms in limits_ms.items():
        ratio = getattr(timed.latencies, f"{name}_ms") / limit_ms
        latency[ratio > score] = _LATENCIES.index(name)
        score = np.fmax(score, ratio)
    cause = np.full(len(timed), NO_CAUSE)
    if splits:
        known = np.flatnonzero(np.isfinite(splits.e2e_ms[:, 0]) & (score > 0))
        for at in (known[part] for part in in_parts(len(known))):
            whole_ms, first_ms = timed.latencies.e2e_ms[at], timed.latencies.ttft_ms[at]
            time_ms = np.choose(latency[at], [first_ms, whole_ms - first_ms, whole_ms])
            cause[at] = causes.main_causes(splits.of(latency, at), time_ms * (1 - 1 / score[at]) * bool(slo))
    return Slowness(latency, score, cause)


def misses(timed: TimedRequests, slo: Slo, judged: SloOutcome, slow: Slowness) -> Misses:
    missed = judged.counted & ~judged.within
    over = {name: int(requests.sum()) for name, requests in over_limits(slo, timed.latencies).items()}
    counts = np.bincount(slow.cause[missed & (slow.cause != NO_CAUSE)], minlength=1)
    prompts = timed.numbers("prompt_tokens")[missed & timed.completed]
    return Misses(
        requests=int(missed.sum()),
        failed=int((missed & ~timed.completed).sum()),
        ttft=over.get("ttft", 0),
        tpot=over.get("tpot", 0),
        e2e=over.get("e2e", 0),
        cause=TIME_CAUSES[counts.argmax()] if counts.any() else None,
        with_cause=int(counts.max()) or None,
        median_prompt_tokens=float(np.nanmedian(prompts)) if np.isfinite(prompts).any() else None,
    )


def slowest(timed: TimedRequests, slow: Slowness, splits: Splits | None, energy_j: Floats | None) -> list[SlowRequest]:
    worst = np.argsort(-slow.score, kind="stable")[:_SHOWN]
    return [_describe(timed, int(at), slow, splits, energy_j) for at in worst if np.isfinite(slow.score[at])]


def _describe(
    timed: TimedRequests, at: int, slow: Slowness, splits: Splits | None, energy_j: Floats | None
) -> SlowRequest:
    one = timed.only(at)
    [prompt], [tpot_ms] = one.numbers("prompt_tokens"), one.latencies.tpot_ms
    cause, behind = int(slow.cause[at]), None
    if splits and cause != NO_CAUSE:
        parts_ms = splits.of(slow.latency, np.array([at]))[0]
        explanation, behind = _from_steps(timed, one, at, int(slow.latency[at]), cause, parts_ms, splits)
    else:
        explanation = _from_client(one, int(slow.latency[at]))
    return SlowRequest(
        request=int(one.numbers("request")[0]),
        id=str(one.column("id").iloc[0]),
        prompt_tokens=int(prompt) if np.isfinite(prompt) else None,
        output_tokens=int(one.numbers("output_tokens")[0]),
        ttft_ms=float(one.latencies.ttft_ms[0]),
        tpot_ms=float(tpot_ms) if np.isfinite(tpot_ms) else None,
        e2e_ms=float(one.latencies.e2e_ms[0]),
        latency=_LATENCIES[slow.latency[at]],
        cause=None if cause == NO_CAUSE else TIME_CAUSES[cause],
        behind=behind,
        explanation=explanation,
        split=causes.as_split(splits.e2e_ms[[at]]) if splits else None,
        energy_j=None if energy_j is None else float(energy_j[at]),
    )


def _from_steps(
    timed: TimedRequests, one: TimedRequests, at: int, latency: int, cause: int, parts_ms: Floats, splits: Splits
) -> tuple[str, int | None]:
    time = _ms(parts_ms[cause])
    if cause in (causes.WAITING, causes.OTHERS_PREFILL):
        start_s = one.seconds("first")[0] if latency == _TPOT else splits.load.queued_s[at]
        end_s = one.seconds("first" if latency == _TTFT else "last")[0]
        if cause == causes.WAITING and latency != _TPOT:
            end_s = start_s + splits.ttft_ms[at, causes.WAITING] / 1e3
        waited = cause == causes.WAITING
        lost = f"waited {time} behind" if waited else f"lost {time} to"
        ahead = causes.prompts_ahead(splits.load, at, start_s, end_s)
        if not ahead or ahead.time_ms < parts_ms[cause] / 2:
            return f"waited {time} in the queue" if waited else f"{lost} other requests' prompts", None
        theirs = timed.only(ahead.longest)
        number = int(theirs.numbers("request")[0])
        whose = f"request {number}'s {_prompt(theirs)}"
        if ahead.requests == 1 or ahead.longest_ms > parts_ms[cause] / 2:
            return f"{lost} {whose}", number
        return f"{lost} {ahead.requests:,} other prompts, {_ms(ahead.longest_ms)} of it for {whose}", number
    if cause == causes.OUTSIDE:
        return _sent_late(one, latency, parts_ms[cause]) or f"spent {time} outside the engine", None
    return {
        causes.OWN_PREFILL: f"spent {time} on its own {_prompt(one)}",
        causes.DECODE: f"spent {time} decoding {one.numbers('output_tokens')[0]:,.0f} tokens",
        causes.PREEMPTION: f"lost {time} to preemption, when the KV cache was full",
    }[cause], None


def _from_client(one: TimedRequests, latency: int) -> str:
    ttft_ms, e2e_ms = one.latencies.ttft_ms[0], one.latencies.e2e_ms[0]
    if late := _sent_late(one, latency, ttft_ms if latency == _TTFT else e2e_ms):
        return late
    if latency == _TTFT or (latency == _E2E and ttft_ms > e2e_ms / 2):
        return f"took {_ms(ttft_ms)} to the first token of its {_prompt(one)}"
    return f"took {_ms(e2e_ms - ttft_ms)} to stream {one.numbers('output_tokens')[0]:,.0f} tokens"


def _sent_late(one: TimedRequests, latency: int, of_ms: float) -> str | None:
    lag_ms = 1e3 * (one.seconds("sent")[0] - one.seconds("planned")[0])
    return f"was sent {_ms(lag_ms)} late by the client" if latency != _TPOT and lag_ms > of_ms / 2 else None


def _prompt(one: TimedRequests) -> str:
    [tokens] = one.numbers("prompt_tokens")
    return f"{tokens:,.0f}-token prompt" if np.isfinite(tokens) else "prompt"


def _ms(value_ms: float) -> str:
    return numbers.milliseconds(float(value_ms)).text
