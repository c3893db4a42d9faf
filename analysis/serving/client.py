"""What the client alone can tell of a load: its failures, whether it kept the SLO, and whether the client kept up."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats
from harness.analysis.runfolder.load import Failure
from harness.analysis.schema.serving import FailureCount, Slo
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.serving.slo import Latencies, held, met, undecided

_LAG_MS = 20  # below this, a late send is the operating system's jitter
_LAG_SHARE = 0.1  # of TTFT
_BUSY_CLIENT = 0.9  # of a core


@dataclass(frozen=True)
class SloOutcome:
    counted: NDArray[np.bool_]  # all but those that were cancelled while they could still have met the SLO
    within: NDArray[np.bool_]
    meets_slo: bool | None
    undecided: int = 0  # requests whose TPOT is unknown: not counted, and never within


def judge(timed: TimedRequests, slo: Slo) -> SloOutcome:
    within, cancelled = met(slo, timed.latencies), timed.failed_as("cancelled")
    counted = ~cancelled
    if cancelled.any():
        counted |= _overdue(timed, slo, cancelled)
    if not counted.any():
        return SloOutcome(counted, within, None)
    open_ = undecided(slo, timed.latencies)
    if not held(slo, (within | open_)[counted]):
        return SloOutcome(counted & ~open_, within, False, int(open_.sum()))
    surely_held = timed.entry["status"] == "done" and held(slo, within[counted])
    return SloOutcome(counted & ~open_, within, True if surely_held else None, int(open_.sum()))


def _overdue(timed: TimedRequests, slo: Slo, cancelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Those that would have missed the SLO even had they ended when they were cancelled."""
    end_s = timed.seconds("end")
    so_far = Latencies.of(cancelled, timed.seconds("planned"), np.fmin(timed.seconds("first"), end_s), end_s, 1)
    return cancelled & ~met(slo, so_far)


def failures(timed: TimedRequests) -> list[FailureCount]:
    causes, errors = timed.column("failure"), timed.column("error")
    found = []
    for cause, count in causes.value_counts().items():
        if count:
            example = next(iter(errors[causes == cause].dropna()), None)
            found.append(FailureCount(cause=cast(Failure, cause), requests=count, example=example))
    return found


def cached_share(timed: TimedRequests, in_steps: Floats | None) -> float | None:
    """From the server's steps, else from the answers' own usage, else from the server's metrics."""
    cached = timed.numbers("cached_tokens") if in_steps is None else in_steps
    prompts = timed.numbers("prompt_tokens")
    told = np.isfinite(cached) & (prompts > 0)
    if told.any():  # vLLM leaves the count out where it is 0
        return float(cached[told].sum() / np.nansum(prompts[timed.completed | told]))
    metrics = timed.entry["metrics"]
    if metrics and metrics["prefix_cache_queries"] and metrics["prefix_cache_hits"] is not None:
        return metrics["prefix_cache_hits"] / metrics["prefix_cache_queries"]
    return None


def is_client_limited(timed: TimedRequests, slo: Slo | None) -> bool:
    """Whether the client's own lateness is a real part of the latencies, or decides the SLO."""
    if timed.failed_as("client").any():
        return True
    if not timed.from_client or not timed.completed.any():
        return False
    if _usual_lag_ms(timed) > max(_LAG_MS, _LAG_SHARE * float(np.nanquantile(timed.latencies.ttft_ms, 0.9))):
        return True
    return slo is not None and _lateness_decides(timed, slo)


def _usual_lag_ms(timed: TimedRequests) -> float:
    """A busy client also stamps its chunks late."""
    lag_ms, health = float(np.quantile(timed.send_lag_ms(), 0.9)), timed.entry["client"]
    if health and health["cpu_share"] > _BUSY_CLIENT:
        return max(lag_ms, health["loop_lag_p99_ms"] or 0)
    return lag_ms


def _lateness_decides(timed: TimedRequests, slo: Slo) -> bool:
    within = met(slo, timed.latencies)
    if held(slo, within):
        return False
    late = np.flatnonzero(~within & (timed.send_lag_ms() > _LAG_MS))
    within[late] = met(slo, timed.part(late).latencies_from("sent"))
    return held(slo, within)
