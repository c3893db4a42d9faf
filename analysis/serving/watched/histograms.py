"""What a histogram tells: a percentile lies somewhere in its bucket, and a share between two counts."""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from harness.analysis.runfolder.watched import Bucket, Histogram, MetricsSpan
from harness.analysis.schema.serving import Percentiles, Slo
from harness.analysis.schema.watch import UndecidedLimit
from harness.analysis.serving.percentiles import SHARES

_MS = 1e3


class ShareRange(NamedTuple):
    low: float
    high: float

    @property
    def exact(self) -> float | None:
        return self.low if self.low == self.high else None

    def meets(self, wanted: float) -> bool | None:
        if self.low >= wanted:
            return True
        return False if self.high < wanted else None


def latency_ms(span: MetricsSpan, name: str) -> Percentiles | None:
    histogram = _of_longer_answers(span) if name == "tpot" else span.histograms.get(name)
    return bucketed(histogram, _MS)


def bucketed(histogram: Histogram | None, scale: float = 1) -> Percentiles | None:
    """The mean is exact. A percentile's value is only the middle of its bucket, for a chart or for sorting."""
    if not histogram or not (n := round(histogram.n)):
        return None
    found: dict[str, float | None] = {"n": n, "mean": scale * histogram.total / n}
    for name, share in SHARES.items():
        position = share * (n - 1)  # between two values, as in a load; they may lie in two buckets
        low = _scaled(_bucket_at(histogram, math.floor(position)).low, scale)
        end = _end(_bucket_at(histogram, math.ceil(position), by_end=True))
        high = _scaled(end, scale) if math.isfinite(end) else None
        found |= {name: low if high is None else (low + high) / 2, f"{name}_low": low, f"{name}_high": high}
    return cast(Percentiles, found | {"max": None})


def _scaled(bound: float, scale: float) -> float:
    return round(bound * scale, 6)


def _end(bucket: Bucket) -> float:
    return math.inf if bucket.high is None else bucket.high


def _bucket_at(histogram: Histogram, position: int, *, by_end: bool = False) -> Bucket:
    """Buckets may overlap, where a restart or another engine brought other bounds."""
    below = 0.0
    for bucket in sorted(histogram.buckets, key=_end) if by_end else histogram.buckets:
        below += bucket.n
        if below > position:
            break
    return bucket


def _of_longer_answers(span: MetricsSpan) -> Histogram | None:
    """An answer of one token has no TPOT, which vLLM counts as 0."""
    tpot, lengths = span.histograms.get("tpot"), span.histograms.get("output_length")
    if not (tpot and lengths and tpot.buckets and tpot.n == lengths.n):
        return tpot
    single = sum(bucket.n for bucket in lengths.buckets if _end(bucket) <= 1)
    first, *rest = tpot.buckets
    return tpot if first.low or first.n < single else Histogram(tpot.total, [first._replace(n=first.n - single), *rest])


def share_within(slo: Slo, span: MetricsSpan) -> ShareRange | None:
    """Histograms do not say whether the same requests were over two limits. So the misses may or may not add up."""
    each = [_within_limit(span, name, limit_ms) for name, limit_ms in slo.limits_ms.items()]
    if not any(each):
        return None
    ranges = [one or ShareRange(0, 1) for one in each]
    low, high = max(1 - sum(1 - one.low for one in ranges), 0), min(one.high for one in ranges)
    served = _served_share(span)
    return ShareRange(round(served * min(low, high), 12), round(served * high, 12))


def failed_requests(span: MetricsSpan) -> float | None:
    """Not those whose client hung up. None where the server does not count them."""
    counted = [span.counts[name] for name in ("errors", "rejected") if name in span.counts]
    return sum(counted) if counted else None


def completed_requests(span: MetricsSpan) -> float | None:
    if "requests" not in span.counts:
        return span.histograms["e2e"].n if "e2e" in span.histograms else None
    return max(span.counts["requests"] - span.counts.get("errors", 0) - span.counts.get("aborted", 0), 0)


def _served_share(span: MetricsSpan) -> float:
    failed, completed = failed_requests(span), completed_requests(span) or 0
    return completed / (completed + failed) if failed else 1


def _within_limit(span: MetricsSpan, name: str, limit_ms: float) -> ShareRange | None:
    histogram = span.histograms.get(name)
    if histogram and histogram.n:
        surely = sum(bucket.n for bucket in histogram.buckets if _scaled(_end(bucket), _MS) <= limit_ms)
        perhaps = sum(bucket.n for bucket in histogram.buckets if _scaled(bucket.low, _MS) < limit_ms)
        return ShareRange(surely / histogram.n, perhaps / histogram.n)
    return _within_by_gaps(span, limit_ms) if name == "tpot" else None


def _within_by_gaps(span: MetricsSpan, limit_ms: float) -> ShareRange | None:
    """A request whose TPOT is over a limit has at least one gap between tokens that is."""
    gaps, requests = _within_limit(span, "itl", limit_ms), completed_requests(span)
    if not (gaps and requests):
        return None
    slow_gaps = (1 - gaps.low) * span.histograms["itl"].n
    return ShareRange(max(1 - slow_gaps / requests, 0), 1 if gaps.high else 0)


def undecided_limits(slo: Slo, span: MetricsSpan) -> Iterator[UndecidedLimit]:
    for name, limit_ms in slo.limits_ms.items():
        within = _within_limit(span, name, limit_ms)
        if within and within.exact is not None:
            continue
        if name not in span.histograms:
            yield UndecidedLimit(latency=name, measured=False, low_ms=None, high_ms=None)
        else:
            bucket = next(one for one in span.histograms[name].buckets if _scaled(_end(one), _MS) > limit_ms)
            high_ms = None if bucket.high is None else _scaled(bucket.high, _MS)
            yield UndecidedLimit(latency=name, measured=True, low_ms=_scaled(bucket.low, _MS), high_ms=high_ms)
