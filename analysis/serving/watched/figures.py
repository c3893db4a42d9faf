"""What a span of a server's metrics shows, be it a period or the whole watch."""

from collections.abc import Sequence

import numpy as np

from harness.analysis.base.stats import ratio
from harness.analysis.powerlog.joules import trapezoids_j
from harness.analysis.powerlog.model import PowerLog
from harness.analysis.runfolder.watched import MetricsSpan
from harness.analysis.schema.serving import Slo
from harness.analysis.schema.watch import PeriodFigures
from harness.analysis.serving.watched.histograms import completed_requests, latency_ms, share_within

_LOG_SLACK = 0.1  # of a span, which the power log may lack at its ends: power is read just after the page


def span_figures(span: MetricsSpan, slo: Slo | None, energy_j: float | None = None) -> PeriodFigures:
    counts, seconds = span.counts, span.seconds
    completed, output_tokens = completed_requests(span), counts.get("output_tokens")
    within = share_within(slo, span) if slo else None
    return PeriodFigures(
        duration_s=seconds or None,
        completed=whole_number(completed),
        prompt_tokens=whole_number(counts.get("prompt_tokens")),
        output_tokens=whole_number(output_tokens),
        cached_share=_cached_share(span),
        requests_per_s=ratio(completed, seconds),
        tokens_per_s=ratio(output_tokens, seconds),
        input_tokens_per_s=ratio(counts.get("prompt_tokens"), seconds),
        ttft_ms=latency_ms(span, "ttft"),
        tpot_ms=latency_ms(span, "tpot"),
        itl_ms=latency_ms(span, "itl"),
        e2e_ms=latency_ms(span, "e2e"),
        slo_share=within.exact if within else None,
        slo_share_low=within.low if within else None,
        slo_share_high=within.high if within else None,
        meets_slo=within.meets(slo.share) if slo and within else None,
        energy_j=energy_j,
        mean_w=ratio(energy_j, seconds),
        j_per_output_token=ratio(energy_j, output_tokens),
    )


def whole_number(count: float | None) -> int | None:
    return None if count is None else round(count)


def _cached_share(span: MetricsSpan) -> float | None:
    """SGLang has no count of hits until its first."""
    counts = span.counts
    if "cached_tokens" in counts:
        return ratio(counts["cached_tokens"], counts.get("prompt_tokens"))
    return ratio(counts.get("prefix_cache_hits", 0), counts.get("prefix_cache_queries"))


def spans_joules(spans: Sequence[MetricsSpan], log: PowerLog | None, ahead_s: float) -> list[float | None]:
    """A watch reads power seldom, so this goes by the GPUs' energy counters where they have any."""
    if not (log and log.gpus and spans):
        return [None] * len(spans)
    ends_s = np.array([(span.start_ns, span.end_ns) for span in spans]) / 1e9 + ahead_s
    lengths_s, joules = ends_s[:, 1] - ends_s[:, 0], np.zeros(len(spans))
    for gpu in log.gpus:
        if gpu.time_s is None:
            return [None] * len(spans)
        so_far_j = gpu.counter_j
        if so_far_j is None:
            so_far_j = np.append(0, np.cumsum(trapezoids_j(gpu.time_s, gpu.power_w)))
        logged_s = np.diff(np.clip(ends_s, gpu.time_s[0], gpu.time_s[-1]))[:, 0]
        logged_s[logged_s <= (1 - _LOG_SLACK) * lengths_s] = np.nan
        joules += np.diff(np.interp(ends_s, gpu.time_s, so_far_j))[:, 0] * lengths_s / logged_s
    return [float(own) if span.seconds and np.isfinite(own) else None for span, own in zip(spans, joules, strict=True)]
