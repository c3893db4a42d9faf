"""From one reading of a server's metrics to the next: what it did, or why that cannot be told."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.watched import Bucket, Gauge, Histogram, MetricsSpan
from harness.load.metrics_page import EngineFigures, EngineKey, MetricsPage

_FULL = 0.95  # of the KV cache, with one more request of the mean size
_FEW_READINGS, _LATELY = 5, 60  # readings
_REMEMBERED = 32  # processes, and falls
_NOTHING = EngineFigures()


@dataclass(frozen=True)
class PageReading:
    page: MetricsPage
    unix_ns: int = field(default_factory=time.time_ns)
    steady_s: float = field(default_factory=time.monotonic)


class SpanMaker:
    def __init__(self, first: PageReading) -> None:
        self._last = first
        self._known = dict(first.page.engines)  # an engine or a series may be missing from one page
        self._missed = self._readings = 0
        self._earlier_processes: deque[str | None] = deque(maxlen=_REMEMBERED)
        self._falls: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)  # the reading, and its level
        self._levels = deque([_level(first.page)], maxlen=_LATELY)

    def miss(self) -> None:
        """Counters go on counting, so the next span covers the time."""
        self._missed += 1

    def unread(self, until_ns: int) -> MetricsSpan | None:
        """The time since the last reading, if all later ones were missed."""
        return MetricsSpan(self._last.unix_ns, until_ns, events={"missed": self._missed}) if self._missed else None

    def span_to(self, reading: PageReading) -> MetricsSpan:
        span = MetricsSpan(self._last.unix_ns, reading.unix_ns)
        if self._missed:
            span.events["missed"] = self._missed
        if event := self._break_before(reading.page):
            span.events[event] = 1
            self._known = {}
        else:
            span.seconds = reading.steady_s - self._last.steady_s
            self._count(span, reading.page)
        for key, figures in reading.page.engines.items():
            self._known[key] = self._known.get(key, _NOTHING).updated(figures)
        self._levels.append(_level(reading.page))
        self._last, self._missed, self._readings = reading, 0, self._readings + 1
        return span

    def _break_before(self, page: MetricsPage) -> str | None:
        """After a restart the old counts never return. Behind a balancer they do, and they fall again."""
        before = self._last.page.started
        if before and page.started and page.started != before:
            came_back = page.started in self._earlier_processes
            self._earlier_processes.append(before)
            return "backwards" if came_back else "restart"
        if not self._has_fallen(page):
            return None
        if self._missed:
            return "restart"
        landing = _level(page)
        is_another = self._is_no_new_start(landing)
        self._falls.append((self._readings, landing))
        return "backwards" if is_another else "restart"

    def _is_no_new_start(self, landing: float) -> bool:
        """Of counts that fell between two readings. A server that began since the last has had little time to count."""
        rises = [later - earlier for earlier, later in pairwise(self._levels) if later > earlier]
        has_long_past = bool(rises) and landing > _FEW_READINGS * median(rises)
        goes_on_from_before = len(self._levels) > 1 and 0 < self._levels[-2] < landing
        fell_there_before = any(self._readings - at < _LATELY and 0 < level <= landing for at, level in self._falls)
        return has_long_past or goes_on_from_before or fell_there_before

    def _has_fallen(self, page: MetricsPage) -> bool:
        """A new process may lack a counter until it first counts."""
        if any(self._last.page.counts().values()) and not page.counts():
            return True
        return any(
            count < self._known.get(key, _NOTHING).counts.get(name, 0)
            for key, figures in page.engines.items()
            for name, count in figures.counts.items()
        )

    def _count(self, span: MetricsSpan, page: MetricsPage) -> None:
        held_s = span.seconds / (1 + self._missed)  # what the gauges were during a missed reading is unknown
        rises = {key: _rise(self._baseline(key, now), now, span) for key, now in page.engines.items()}
        schedulers = {key: now.gauges for key, now in page.engines.items() if "running" in now.gauges}
        for rise in rises.values():
            span.add(rise)
        kind = ENGINES.get(page.software or "")
        least_running = _in_steps(span) / len(schedulers) if schedulers and kind and kind.undercounts_running else 0
        running = {key: max(gauges["running"], least_running) for key, gauges in schedulers.items()}
        for key, gauges in schedulers.items():
            counts = rises[key].counts
            _note_queue(span, gauges | {"running": running[key]}, bool(counts.get("preemptions")), held_s)
            if len(schedulers) > 1:
                span.engines[key.name] = {
                    name: counts[name] for name in ("requests", "output_tokens") if name in counts
                }
                span.engines[key.name]["waiting_s"] = gauges.get("waiting", 0) * span.seconds
                span.engines[key.name]["running_s"] = running[key] * span.seconds
        span.gauges = _gauges(page, held_s)
        if schedulers:
            span.gauges["running"].integral = sum(running.values()) * held_s
            span.gauges["fullest_engine"] = Gauge(most=max(gauges["running"] for gauges in schedulers.values()))

    def _baseline(self, key: EngineKey, now: EngineFigures) -> EngineFigures:
        """A series may first appear when it first counts. But a server that joins a page brings its past."""
        if key in self._known:
            return self._known[key]
        is_newcomer = self._known and all(known.source != key.source for known in self._known)
        return now if is_newcomer else _NOTHING


def _level(page: MetricsPage) -> float:
    return sum(page.counts().values())


def _rise(before: EngineFigures, now: EngineFigures, during: MetricsSpan) -> MetricsSpan:
    span = MetricsSpan(during.start_ns, during.end_ns)
    span.counts = {name: count - before.counts.get(name, 0) for name, count in now.counts.items()}
    for name, bounds in now.buckets.items():
        buckets = _new_values(before.buckets.get(name, {}), bounds)
        total = now.sums.get(name, 0) - before.sums.get(name, 0)
        if total < 0:  # vLLM times a request that never ran from a moment that it does not have
            total = sum(bucket.low * bucket.n for bucket in buckets)
        if buckets:
            span.histograms[name] = Histogram(total, buckets)
    return span


def _new_values(before: dict[float, float], now: dict[float, float]) -> list[Bucket]:
    buckets, low, below = [], 0.0, 0.0
    for bound in sorted(now):
        up_to = now[bound] - before.get(bound, 0)
        if up_to > below:
            buckets.append(Bucket(low, bound if math.isfinite(bound) else None, up_to - below))
            below = up_to
        low = bound
    return buckets


def _in_steps(span: MetricsSpan) -> float:
    """The mean number of requests in prefill or decode, by Little's law."""
    busy_s = sum(span.histograms[name].total for name in ("prefill", "itl") if name in span.histograms)
    return busy_s / span.seconds if span.seconds else 0


def _gauges(page: MetricsPage, held_s: float) -> dict[str, Gauge]:
    now = page.gauges()
    names = ["waiting", "running", "kv_cache_usage"]
    if now.get("running") and now.get("tokens_per_draft"):  # an idle server's is that of its last requests
        names.append("tokens_per_draft")
    return {name: Gauge(held_s, now[name] * held_s, now[name]) for name in names if name in now}


def _note_queue(span: MetricsSpan, gauges: dict[str, float], has_preempted: bool, held_s: float) -> None:
    """A request is admitted only if all of its prompt fits, so a cache is full before its last block is taken."""
    running, usage = round(gauges["running"]), gauges.get("kv_cache_usage", 0)
    has_no_room = usage * (1 + 1 / max(running, 1)) >= _FULL
    if has_preempted or (gauges.get("waiting") and has_no_room):
        span.cache_full_s += held_s
    elif gauges.get("waiting"):
        span.queued_s[running] = span.queued_s.get(running, 0) + held_s
