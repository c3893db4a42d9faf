"""What `harness watch` records of a server's metrics: `metrics.jsonl`, a `MetricsSpan` on each line.

Spans add up. So one type holds the time between two readings, a line of the file, a period and the whole watch.
Figures go by our own names, which `harness/load/metrics_page.py` lists.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.files import append_whole
from harness.analysis.runfolder.files import WATCHED_METRICS
from harness.analysis.runfolder.load import ServerMetrics
from harness.analysis.runfolder.watch_record import CacheFacts

_Key = TypeVar("_Key", str, int)
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_UnixNs = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Bucket(NamedTuple):
    """The values above `low`, up to and including `high`: seconds, or tokens."""

    low: _Amount
    high: _Amount | None  # None in the last, which has no end
    n: _Amount


class Histogram(msgspec.Struct):
    total: _Amount = 0  # of the values
    buckets: list[Bucket] = []  # those that hold any, from the lowest

    @property
    def n(self) -> float:
        return sum(bucket.n for bucket in self.buckets)

    @property
    def mean(self) -> float | None:
        return self.total / self.n if self.n else None

    def add(self, other: "Histogram") -> None:
        counts = {(low, high): n for low, high, n in self.buckets}
        for low, high, n in other.buckets:
            counts[low, high] = counts.get((low, high), 0) + n
        self.buckets = sorted((Bucket(*ends, n) for ends, n in counts.items()), key=lambda bucket: bucket.low)
        self.total += other.total


class Gauge(msgspec.Struct, array_like=True):
    """Each reading stands for the time since the one before."""

    seconds: _Amount = 0
    integral: _Amount = 0
    most: _Amount = 0

    @property
    def mean(self) -> float | None:
        return self.integral / self.seconds if self.seconds else None

    def add(self, other: "Gauge") -> None:
        self.seconds += other.seconds
        self.integral += other.integral
        self.most = max(self.most, other.most)


class MetricsSpan(msgspec.Struct, omit_defaults=True):
    """What the server did between two readings, summed over its engines. A figure that it lacks is absent."""

    start_ns: _UnixNs
    end_ns: _UnixNs
    seconds: _Amount = 0  # that the counts cover: none across a restart
    counts: dict[str, _Amount] = {}  # how far each counter rose
    histograms: dict[str, Histogram] = {}
    gauges: dict[str, Gauge] = {}
    events: dict[str, _Amount] = {}  # how many of each: missed (readings), restart, backwards (a balancer's sign)
    engines: dict[str, dict[str, _Amount]] = {}  # a few counts of each, if there are several
    # The seconds in which an engine had a queue: with its cache full, and else by how many requests it was running.
    cache_full_s: _Amount = 0
    queued_s: dict[int, _Amount] = {}

    def add(self, later: "MetricsSpan") -> None:
        self.end_ns = later.end_ns
        self.seconds += later.seconds
        self.cache_full_s += later.cache_full_s
        _add_counts(self.counts, later.counts)
        _add_counts(self.events, later.events)
        _add_counts(self.queued_s, later.queued_s)
        for name, counts in later.engines.items():
            _add_counts(self.engines.setdefault(name, {}), counts)
        for name, histogram in later.histograms.items():
            self.histograms.setdefault(name, Histogram()).add(histogram)
        for name, gauge in later.gauges.items():
            self.gauges.setdefault(name, Gauge()).add(gauge)

    def gauge_mean(self, name: str) -> float | None:
        return self.gauges[name].mean if name in self.gauges else None

    def gauge_most(self, name: str) -> float | None:
        return self.gauges[name].most if name in self.gauges else None

    def histogram_mean(self, name: str) -> float | None:
        return self.histograms[name].mean if name in self.histograms else None


def _add_counts(counts: dict[_Key, float], more: Mapping[_Key, float]) -> None:
    for name, amount in more.items():
        counts[name] = counts.get(name, 0) + amount


def summed(spans: Iterable[MetricsSpan]) -> MetricsSpan:
    """Of spans in order of time, which stay as they are."""
    whole = MetricsSpan(0, 0)
    for span in spans:
        whole.start_ns = whole.start_ns or span.start_ns
        whole.add(span)
    return whole


def append_span(folder: Path, span: MetricsSpan) -> None:
    append_whole(folder / WATCHED_METRICS, msgspec.json.encode(span).decode() + "\n")


def read_spans(folder: Path) -> Iterator[MetricsSpan]:
    """In order of time. A watcher that was killed may have left no file, or a last line with no end."""
    path, decoder = folder / WATCHED_METRICS, msgspec.json.Decoder(MetricsSpan)
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if text := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield decoder.decode(text)
            except (msgspec.DecodeError, UnicodeError) as error:
                if line.endswith(b"\n"):
                    remedy = "Restore the file from a copy of the run folder, or delete that line."
                    raise HarnessError(f"{path} is damaged on line {number}: {error}.", remedy) from error


def accepted_at(position: object) -> str:
    """The name of the count of drafts whose token at this place held."""
    return f"accepted at {position}"


def server_metrics(span: MetricsSpan, cache: CacheFacts) -> ServerMetrics:
    counts = span.counts
    positions = takewhile(counts.__contains__, map(accepted_at, count()))
    return ServerMetrics(
        prefix_cache_queries=counts.get("prefix_cache_queries"),
        prefix_cache_hits=counts.get("prefix_cache_hits"),
        preemptions=counts.get("preemptions"),
        prompt_tokens=counts.get("prompt_tokens"),
        output_tokens=counts.get("output_tokens"),
        waiting_mean=span.gauge_mean("waiting"),
        waiting_max=span.gauge_most("waiting"),
        running_mean=span.gauge_mean("running"),
        running_max=span.gauge_most("running"),
        kv_cache_usage_max=span.gauge_most("kv_cache_usage"),
        drafts=counts.get("drafts"),
        drafted_tokens=counts.get("drafted_tokens"),
        accepted_tokens=counts.get("accepted_tokens"),
        accepted_by_position=[counts[name] for name in positions] or None,
        tokens_per_draft_mean=span.gauge_mean("tokens_per_draft"),
        **cache,
    )
