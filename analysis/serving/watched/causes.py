"""Where requests' time goes, and which of the engine's limits keeps them waiting, as far as metrics tell."""

from typing import NamedTuple, cast

from harness.analysis.base.stats import known
from harness.analysis.runfolder.watched import MetricsSpan
from harness.analysis.schema.serving import TimeSplit
from harness.analysis.schema.watch import BindingLimit, LimitKind, TimeShares
from harness.analysis.serving.watched.periods import has_worked

_NOTABLE = 0.05  # of the watched time
_FEWEST_READINGS_S = 1.5  # one reading may catch a request that waits only for the next step
_PLATEAU = 0.6  # of the time with a queue
_NEARLY_ALL = 0.97  # of the slots: one that was freed in the last step is not yet taken again


class MeanTimes(NamedTuple):
    """Of a request, in seconds."""

    queue: float
    prefill: float
    decode: float


def mean_times(span: MetricsSpan) -> MeanTimes | None:
    queue, prefill, decode, ttft, e2e = map(span.histogram_mean, ("queue", "prefill", "decode", "ttft", "e2e"))
    if queue is None or e2e is None:
        return None
    if prefill is None:
        if ttft is None:
            return None
        prefill = max(ttft - queue, 0)
    if decode is None:
        # A growing queue is timed on later requests than the whole is, so their difference comes second.
        gap, tokens = span.histogram_mean("itl"), span.histogram_mean("output_length")
        decode = gap * (tokens - 1) if gap and tokens and tokens > 1 else max(e2e - queue - prefill, 0)
    return MeanTimes(queue, prefill, decode)


def time_split(span: MetricsSpan, *, until_first_token: bool) -> TimeSplit | None:
    """The prefill includes the other requests' work in its steps. What a server does not time apart is unknown."""
    if not (times := mean_times(span)):
        return None
    parts = {"waiting_ms": times.queue, "own_prefill_ms": times.prefill, "decode_ms": 0.0}
    if not until_first_token:
        parts["decode_ms"] = times.decode
        if "decode" in span.histograms:  # then all are of the same requests
            parts["outside_ms"] = max((span.histogram_mean("e2e") or 0) - sum(times), 0)
    unknown = dict.fromkeys(TimeSplit.__annotations__)
    return cast(TimeSplit, unknown | {name: 1e3 * seconds for name, seconds in parts.items()})


def time_shares(span: MetricsSpan) -> TimeShares | None:
    times = mean_times(span)
    totals = known([span.gauge_mean("waiting"), span.counts.get("prefill_s"), span.counts.get("decode_s")])
    if not times and len(totals) == 3 and totals[2]:
        times = MeanTimes(totals[0] * span.seconds, *totals[1:])  # Little's law gives the time that all waited
    if not times or not sum(times):
        return None
    queue, prefill, decode = (part / sum(times) for part in times)
    return TimeShares(queue=queue, prefill=prefill, decode=decode)


def binding_limit(span: MetricsSpan, slots: int | None) -> BindingLimit | None:
    """A queue beside free slots and a cache with room waits for room in a step. If nothing moves, it waits for none."""
    if not has_worked(span):
        return None
    queued_s = sum(span.queued_s.values())
    most = slots or round(span.gauge_most("fullest_engine") or 0)
    slots_full_s = sum(seconds for running, seconds in span.queued_s.items() if running >= _NEARLY_ALL * most > 0)
    if not slots and slots_full_s < _PLATEAU * queued_s:
        slots_full_s = 0
    held_s: dict[LimitKind, float] = {
        "kv_cache": span.cache_full_s,
        "slots": slots_full_s,
        "token_budget": queued_s - slots_full_s - span.queued_s.get(0, 0),
    }
    kind = max(held_s, key=held_s.__getitem__)
    seen_s = span.gauges["waiting"].seconds * max(len(span.engines), 1) if "waiting" in span.gauges else 0
    is_certain = kind == "kv_cache" or (kind == "slots" and bool(slots))
    if not seen_s or held_s[kind] < _NOTABLE * seen_s or (held_s[kind] < _FEWEST_READINGS_S and not is_certain):
        return None
    share = min(held_s[kind] / seen_s, 1)
    return BindingLimit(kind=kind, time_share=share, slots=most if kind == "slots" else None, inferred=not is_certain)
