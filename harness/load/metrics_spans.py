"""From one reading of a server's metrics to the next: what it did, or why that cannot be told."""

import math
import time
from collections import deque
from dataclasses import dataclass, field

from harness.analysis.runfolder.watched import Bucket, Gauge, Histogram, MetricsSpan
from harness.load.metrics_page import EngineFigures, EngineKey, MetricsPage

_FULL = 0.95  # of the KV cache, with one more request of the mean size
_LATELY = 60  # readings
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
        self._known = dict(first.page.engines)  # an engine may be missing from one page
        self._missed = self._readings = 0
        self._earlier_processes: deque[str | None] = deque(maxlen=_REMEMBERED)
        self._falls: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)  # the reading, and the sum of its counts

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
        self._known |= reading.page.engines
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
        landing = sum(page.counts().values())
        fell_there_before = any(self._readings - at < _LATELY and 0 < level <= landing for at, level in self._falls)
        self._falls.append((self._readings, landing))
        return "backwards" if fell_there_before else "restart"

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
        is_one_of_several = sum("running" in figures.gauges for figures in page.engines.values()) > 1
        for key, figures in page.engines.items():
            own = _rise(self._baseline(key, figures), figures, span)
            _note_queue(own, figures.gauges, held_s)
            if is_one_of_several and "running" in figures.gauges:
                counts = {name: own.counts[name] for name in ("requests", "output_tokens") if name in own.counts}
                occupied = {f"{name}_s": figures.gauges.get(name, 0) * span.seconds for name in ("waiting", "running")}
                own.engines[key.name] = counts | occupied
            span.add(own)
        gauges = page.gauges()
        if not (gauges.get("running") and gauges.get("tokens_per_draft")):  # an idle server's is of its last requests
            gauges.pop("tokens_per_draft", None)
        if running := [figures.gauges["running"] for figures in page.engines.values() if "running" in figures.gauges]:
            gauges["fullest_engine"] = max(running)
        for name in gauges.keys() - {"cache_tokens", "cache_block_tokens"}:
            span.gauges[name] = Gauge(held_s, gauges[name] * held_s, gauges[name])

    def _baseline(self, key: EngineKey, now: EngineFigures) -> EngineFigures:
        """A series may first appear when it first counts. But a server that joins a page brings its past."""
        if key in self._known:
            return self._known[key]
        is_newcomer = self._known and all(known.source != key.source for known in self._known)
        return now if is_newcomer else _NOTHING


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


def _note_queue(span: MetricsSpan, gauges: dict[str, float], held_s: float) -> None:
    """A request is admitted only if all of its prompt fits, so a cache is full before its last block is taken."""
    running, usage = gauges.get("running", 0), gauges.get("kv_cache_usage", 0)
    has_no_room = usage * (1 + 1 / max(running, 1)) >= _FULL
    if span.counts.get("preemptions") or (gauges.get("waiting") and has_no_room):
        span.cache_full_s = held_s
    elif gauges.get("waiting"):
        span.queued_s[round(running)] = held_s
