"""A watch over time: its periods, what state the server was in during each, and which was the worst."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from harness.analysis.runfolder.watched import MetricsSpan, summed
from harness.analysis.schema.serving import Slo
from harness.analysis.schema.watch import Period, PeriodState
from harness.analysis.serving.watched.figures import span_figures

_MOST = 100
_LENGTHS_S = (5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600, 86_400)
_SHORT_WATCH_S, _SHORTEST_S = 20, 2
_STALL_S = 40  # SGLang's gauges stand for 30 s after its last step
_OUTAGE_READINGS = 2  # one may be missed because the server was stopped together with the watcher
_NEARLY = 0.95  # readings do not come exactly on time


def period_s(watched_s: float) -> float:
    if watched_s < _SHORT_WATCH_S:
        return _SHORTEST_S
    return next((length for length in _LENGTHS_S if watched_s * _NEARLY <= _MOST * length), watched_s / _MOST)


def cut_into_periods(spans: Iterable[MetricsSpan], length_s: float) -> list[MetricsSpan]:
    """Time that the metrics do not cover is a period of its own. A short rest joins the period before it."""
    periods: list[MetricsSpan] = []
    for _, alike in groupby(spans, key=lambda span: bool(span.seconds)):
        own = [summed([next(alike)])]
        for span in alike:  # noqa: B031 - it goes on after its first
            if own[-1].seconds >= _NEARLY * length_s:
                own.append(MetricsSpan(span.start_ns, span.end_ns))
            own[-1].add(span)
        if len(own) > 1 and own[-1].seconds < length_s / 2:
            own[-2].add(own[-1])
            own.pop()
        periods += own
    return periods


def is_idle(span: MetricsSpan) -> bool:
    return not (has_worked(span) or span.gauge_most("running") or span.gauge_most("waiting"))


def has_worked(span: MetricsSpan) -> bool:
    return any(span.counts.values()) or bool(span.histograms)


def _states(spans: Sequence[MetricsSpan]) -> list[PeriodState]:
    def state(span: MetricsSpan) -> PeriodState:
        if not span.seconds:
            return "unread"
        if is_idle(span):
            return "idle"
        return "busy" if has_worked(span) else "stalled"

    states: list[PeriodState] = []
    for seen, group in groupby(spans, key=state):
        alike = list(group)
        is_brief = seen == "stalled" and sum(span.seconds for span in alike) < _STALL_S
        states += ["busy" if is_brief else seen] * len(alike)
    return states


def period_rows(spans: Sequence[MetricsSpan], slo: Slo | None, joules: Sequence[float | None]) -> list[Period]:
    return [
        Period(
            start_ns=span.start_ns,
            end_ns=span.end_ns,
            basis="metrics",
            state=state,
            worst=False,
            **span_figures(span, slo, energy_j),
            waiting_mean=span.gauge_mean("waiting"),
            running_mean=span.gauge_mean("running"),
            kv_cache_usage_max=span.gauge_most("kv_cache_usage"),
            preemptions=span.counts.get("preemptions"),
            restarts=round(span.events.get("restart", 0)),
            missed_readings=round(span.events.get("missed", 0)),
        )
        for span, state, energy_j in zip(spans, _states(spans), joules, strict=True)
    ]


def last_outage(periods: Sequence[Period]) -> Period | None:
    """The time at the watch's end in which the server no longer answered."""
    last = periods[-1]
    return last if last["state"] == "unread" and last["missed_readings"] >= _OUTAGE_READINGS else None


def with_worst_marked(periods: Sequence[Period]) -> list[Period]:
    """A stall; else the lowest share within the SLO; else the longest wait for a first token, or the longest queue."""

    def badness(period: Period) -> tuple[float, ...]:
        share = period["slo_share_high"] if period["slo_share"] is None else period["slo_share"]
        ttft_ms = period["ttft_ms"]["mean"] if period["ttft_ms"] else 0
        missed = 0 if share is None else 1 - share
        return period["state"] == "stalled", missed, ttft_ms, period["waiting_mean"] or 0

    in_use = [period for period in periods if period["state"] in ("busy", "stalled")]
    worst = max(in_use, key=lambda period: (*badness(period), period["running_mean"] or 0), default=None)
    return [{**period, "worst": period is worst} for period in periods]
