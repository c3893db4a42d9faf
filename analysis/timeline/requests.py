"""A load run's requests in time: how many were in flight, each one's TTFT, and the lives of a few."""

from collections.abc import Collection, Iterator, Sequence
from typing import cast

import numpy as np

from harness.analysis.base.errors import UsageError
from harness.analysis.evidence.reading import Evidence
from harness.analysis.schema.serving import TIME_CAUSES, Load, TimeSplit
from harness.analysis.schema.timeline import Life, Story
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.timeline.passes import SensorSeries

MOST_STORIES = 120
_MOST_NEIGHBOURS = 14
_COUNT_EVERY_S = 0.02
_MOST_COUNTS = 200_000


def request_series(evidence: Evidence, zero_ns: int) -> Iterator[SensorSeries]:
    """Of the timed requests. A request's TTFT stands at its planned time."""
    table, results = evidence.load_requests, evidence.request_results
    if table is None or not (timed := (table["stage"] == "timed").to_numpy()).any():
        return
    planned_s, end_s = ((table[name].to_numpy()[timed] - zero_ns) / 1e9 for name in ("planned_ns", "end_ns"))
    order = np.argsort(planned_s, kind="stable")
    planned_s, end_s = planned_s[order], np.sort(end_s)
    time_s = np.linspace(planned_s[0], end_s[-1], min(_MOST_COUNTS, 2 + int(end_s[-1] / _COUNT_EVERY_S)))
    in_flight = np.searchsorted(planned_s, time_s, "right") - np.searchsorted(end_s, time_s, "right")
    yield SensorSeries("requests", "", time_s, in_flight.astype(float))
    if results is not None:
        yield SensorSeries("ttft_ms", "", planned_s, results["ttft_ms"].to_numpy()[timed][order])


def stories(evidence: Evidence, loads: Sequence[Load], asked: Collection[int]) -> list[Story]:
    """Of each load: the requests of the `asked` numbers, its slowest, its median one, and the first that failed."""
    table, run = evidence.load_requests, evidence.inputs.manifest
    found: list[Story] = []
    if table is not None and run and loads:
        entries = {entry["name"]: entry for entry in run["load"]["loads"]}
        slowest = max(1, MOST_STORIES // len(loads) - 2)
        for load in loads:
            found += _stories(evidence, TimedRequests.of(entries[load["name"]], table), load, asked, slowest)
    if missing := set(asked) - {story["request"] for story in found}:
        raise UsageError(
            f"--request {min(missing)} is no request of a timed load.",
            "Give a number from the `request` column of a load run's load_requests.csv.",
        )
    return found


def _stories(
    evidence: Evidence, timed: TimedRequests, load: Load, asked: Collection[int], slowest: int
) -> Iterator[Story]:
    results = evidence.request_results
    assert results is not None
    numbers, prompts = timed.numbers("request"), timed.numbers("prompt_tokens")
    planned_s, first_s, end_s = (timed.seconds(name) for name in ("planned", "first", "end"))
    slow = {request["request"]: request for request in load["slowest"]}
    reasons = {number: "slowest" if not rank else f"slowest no. {rank + 1}" for rank, number in enumerate(slow)}
    reasons = dict(list(reasons.items())[:slowest])
    if len(done := np.flatnonzero(timed.completed)):
        median = done[np.argsort(timed.latencies.e2e_ms[done], kind="stable")[len(done) // 2]]
        reasons.setdefault(int(numbers[median]), "median end-to-end")
    for at in np.flatnonzero(~timed.completed)[:1]:
        reasons.setdefault(int(numbers[at]), "first to fail")
    for number, reason in (dict.fromkeys(asked, "") | reasons).items():
        for at in np.flatnonzero(numbers == number)[:1]:
            # A prompt competes with this request if it awaited its first token at some time in this one's life.
            near = np.flatnonzero((planned_s < end_s[at]) & (np.fmin(first_s, end_s) > planned_s[at]))
            near = near[near != at]
            behind = slow[number]["behind"] if number in slow else None
            near = near[np.argsort(-np.where(numbers[near] == behind, np.inf, prompts[near]), kind="stable")]
            # Half of the places go to those that were there before its first token, which is a brief time.
            early = near[planned_s[near] < first_s[at]][: _MOST_NEIGHBOURS // 2]
            shown = np.sort([at, *list(dict.fromkeys([*early, *near[:_MOST_NEIGHBOURS]]))[:_MOST_NEIGHBOURS]])
            result = results.iloc[timed.rows[at]]
            split = {f"{cause}_ms": float(result[f"{cause}_ms"]) for cause in TIME_CAUSES}
            yield Story(
                load=load["name"],
                request=number,
                reason=reason,
                asked=number in asked,
                explanation=slow[number]["explanation"] if number in slow else None,
                split=cast(TimeSplit, split) if np.isfinite(split["waiting_ms"]) else None,
                energy_j=_known(result["energy_j"]),
                neighbours=len(near),
                lives=[_life(timed.only(int(other)), planned_s[at]) for other in shown],
            )


def _life(one: TimedRequests, zero_s: float) -> Life:
    def since_ms(name: str) -> float:
        return float(1e3 * (one.seconds(name)[0] - zero_s))

    prompt, completed = _known(one.numbers("prompt_tokens")[0]), bool(one.completed[0])
    return Life(
        request=int(one.numbers("request")[0]),
        prompt_tokens=None if prompt is None else int(prompt),
        planned_ms=since_ms("planned"),
        first_ms=_known(since_ms("first")),
        end_ms=since_ms("last" if completed else "end"),
        completed=completed,
    )


def _known(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
