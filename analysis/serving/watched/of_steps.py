"""Sets a watch's steps beside its metrics: whether they are all there, and the periods' figures from them."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.base.stats import ratio
from harness.analysis.base.text import times
from harness.analysis.runfolder.watched_steps import TimeWindow
from harness.analysis.schema.serving import Slo
from harness.analysis.schema.watch import Period
from harness.analysis.serving import client
from harness.analysis.serving.percentiles import over_arrivals
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.watched.periods import with_worst_marked
from harness.analysis.serving.watched.run import WatchAnalysis

_MOST_LACKING = 0.02  # of the requests that the metrics count
_MOST_EXTRA = 1.5  # times their prompt tokens, which may leave out those of requests that were given up
_SAME_SERVER = "Give --steps the HARNESS_STEP_LOG of the server at that URL."
_OF_METRICS_ALONE = ("balancer", "server_restarted", "server_idle")


class StepCounts(NamedTuple):
    """In the periods that the metrics cover. None where those do not tell."""

    requests: int
    prompt_tokens: int  # of the requests that also came in those periods
    counted_requests: int | None  # by the metrics
    counted_prompt_tokens: int | None
    at_edges: float  # so many may end between a step and the reading that counts it

    @property
    def has_all(self) -> bool:
        return self.requests >= (1 - _MOST_LACKING) * (self.counted_requests or 0) - self.at_edges

    def require_own(self) -> None:
        """Raises HarnessError if they cannot be the watched server's."""
        if self.counted_requests and not self.requests:
            cause = f"The step log has none of the {self.counted_requests:,} requests that the server finished."
            raise HarnessError(cause, f"{_SAME_SERVER} Its output says if its disk is full.")
        if self.counted_prompt_tokens is not None and self.prompt_tokens > _MOST_EXTRA * self.counted_prompt_tokens:
            raise HarnessError("The step log has far more work than the server's metrics count.", _SAME_SERVER)


def counted_by_period(timed: TimedRequests | None, watch: WatchAnalysis) -> StepCounts:
    row, requests, prompt_tokens = watch.row, 0, 0
    if timed:
        read = [period for period in watch.periods if period["state"] != "unread"]
        requests = sum(int(_within(timed, "end", period).sum()) for period in read)
        came = sum((_within(timed, "planned", period) for period in read), np.zeros(len(timed), bool))
        prompt_tokens = int(timed.numbers("prompt_tokens")[came & timed.completed].sum())
    running = (row["server"] and row["server"]["running_max"]) or 0
    at_edges = (1 + watch.facts["restarts"]) * (running + 1)
    return StepCounts(requests, prompt_tokens, row["completed"], row["prompt_tokens"], at_edges)


def _within(timed: TimedRequests, name: str, period: Period) -> NDArray[np.bool_]:
    times_ns = timed.column(f"{name}_ns").to_numpy()
    return np.asarray((period["start_ns"] < times_ns) & (times_ns <= period["end_ns"]))


def periods_of_steps(periods: Sequence[Period], timed: TimedRequests, slo: Slo | None) -> list[Period]:
    """Each has the requests that ended in it."""
    ended_in = np.searchsorted([period["end_ns"] for period in periods[:-1]], timed.column("end_ns").to_numpy())
    own = (timed.part(np.flatnonzero(ended_in == number)) for number in range(len(periods)))
    return with_worst_marked([_period(period, ended, slo) for period, ended in zip(periods, own, strict=True)])


def _period(period: Period, ended: TimedRequests, slo: Slo | None) -> Period:
    """Tokens count when they are made, where the metrics tell that, so a long answer does not bunch them."""
    seconds, completed = (period["end_ns"] - period["start_ns"]) / 1e9, int(ended.completed.sum())
    outcome = client.judge(ended, slo) if slo else None
    return {
        **period,
        "basis": "steps",
        "duration_s": seconds,
        "completed": completed,
        "requests_per_s": ratio(completed, seconds),
        "cached_share": client.cached_share(ended, None) if completed else None,
        "ttft_ms": over_arrivals(ended.latencies.ttft_ms),
        "tpot_ms": over_arrivals(ended.latencies.tpot_ms),
        "e2e_ms": over_arrivals(ended.latencies.e2e_ms),
        "slo_share": ratio(int(outcome.within.sum()), int(outcome.counted.sum())) if outcome else None,
        "slo_share_low": None,
        "slo_share_high": None,
        "meets_slo": outcome.meets_slo if outcome else None,
    }


def step_notices(
    watch: WatchAnalysis, counts: StepCounts, busiest: TimeWindow | None, started: str
) -> Iterator[Notice]:
    """In place of the metrics' own. `busiest` is None where the watch is one stretch."""
    when = f" {_clock(busiest.start_ns, started)} to {_clock(busiest.end_ns, started)}" if busiest else ""
    if watch.row["basis"] == "metrics":
        of_all = f" of the {counts.counted_requests:,}" if counts.counted_requests else ""
        message = (
            "The steps do not cover the whole watch, so its counts and latencies are from the metrics. Steps, stalls "
            f"and the headroom are from {counts.requests:,}{of_all} requests{when and ','}{when}. Older steps go at "
            "the cap, and a full disk or a replica on another machine leaves none."
        )
        yield Notice(code="steps_incomplete", message=message)
        yield from watch.warnings
        return
    if restarts := watch.facts["restarts"]:
        message = (
            f"The server restarted {times(restarts)}. Rates are over the whole time, that without a server included, "
            "and the requests that were under way when it stopped are left out."
        )
        yield Notice(code="server_restarted", message=message)
    if watch.facts["balancer"]:
        message = "A load balancer is in front of several servers. The figures are of those whose steps are logged."
        yield Notice(code="balancer", message=message)
    if busiest:
        message = (
            "The limits, the advice, the slowest requests, the headroom and the rows of single requests are of the "
            f"busiest stretch since the server's settings last changed:{when}. All else is of the whole watch."
        )
        yield Notice(code="busiest_stretch", message=message)
    yield from (notice for notice in watch.warnings if notice["code"] not in _OF_METRICS_ALONE)


def _clock(unix_ns: int, started: str) -> str:
    """In the zone of the watch's start."""
    return datetime.fromtimestamp(unix_ns / 1e9, datetime.fromisoformat(started).tzinfo).strftime("%b %d %H:%M")
