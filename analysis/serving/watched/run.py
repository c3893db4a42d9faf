"""From a watch's record to its row of `loads`, its periods and its warnings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import ratio
from harness.analysis.energy.align import clock_ahead_s
from harness.analysis.evidence.reading import Evidence
from harness.analysis.runfolder.manifest import Manifest
from harness.analysis.runfolder.watched import MetricsSpan, read_spans, summed
from harness.analysis.schema.serving import Load, Slo
from harness.analysis.schema.watch import Period, WatchedEngine, WatchFacts
from harness.analysis.serving.watched.causes import binding_limit, time_shares
from harness.analysis.serving.watched.figures import spans_joules, whole_number
from harness.analysis.serving.watched.histograms import bucketed, undecided_limits
from harness.analysis.serving.watched.notices import watch_notices
from harness.analysis.serving.watched.periods import cut_into_periods, period_rows, period_s, with_worst_marked
from harness.analysis.serving.watched.row import load_row


@dataclass(frozen=True)
class WatchAnalysis:
    row: Load
    periods: list[Period]
    facts: WatchFacts
    warnings: list[Notice]


def analyze_metrics(evidence: Evidence, run: Manifest, slo: Slo | None) -> WatchAnalysis:
    assert evidence.inputs.folder, "a watch is read from its folder"
    spans, log = _read_periods(evidence.inputs.folder), evidence.log
    joules = spans_joules(spans, log, clock_ahead_s(log, evidence.utc_offset_s) if log else 0)
    whole, periods = summed(spans), with_worst_marked(period_rows(spans, slo, joules))
    row = load_row(whole, periods, run, slo, evidence.inputs.options.prices)
    facts = _facts(whole, periods, run["watch"]["slots"], slo)
    return WatchAnalysis(row, periods, facts, list(watch_notices(facts, periods, row, metered=bool(log))))


def _read_periods(folder: Path) -> list[MetricsSpan]:
    """It reads the record twice, so that a watch of any length takes the same memory."""
    first_ns, last_ns, backwards = 0, 0, 0.0
    for span in read_spans(folder):
        first_ns, last_ns = first_ns or span.start_ns, span.end_ns
        backwards += span.events.get("backwards", 0)
    if backwards:  # a jump up to another server's counts passes for work, so none can be trusted
        return [MetricsSpan(first_ns, last_ns, events={"backwards": backwards})]
    return cut_into_periods(read_spans(folder), period_s((last_ns - first_ns) / 1e9))


def _facts(whole: MetricsSpan, periods: Sequence[Period], slots: int | None, slo: Slo | None) -> WatchFacts:
    counts, has_totals = whole.counts, "decode_s" in whole.counts
    idle_s = sum(period["duration_s"] or 0 for period in periods if period["state"] == "idle")
    return WatchFacts(
        restarts=round(whole.events.get("restart", 0)),
        missed_readings=round(whole.events.get("missed", 0)),
        unread_s=sum(period["end_ns"] - period["start_ns"] for period in periods if period["state"] == "unread") / 1e9,
        balancer="backwards" in whole.events,
        idle_share=ratio(idle_s, sum(period["duration_s"] or 0 for period in periods)),
        time_shares=time_shares(whole),
        limit=binding_limit(whole, slots),
        prompt_lengths=bucketed(whole.histograms.get("prompt_length")),
        output_lengths=bucketed(whole.histograms.get("output_length")),
        prefill_token_ms=ratio(1e3 * counts.get("prefill_s", 0), counts.get("prompt_tokens")) if has_totals else None,
        decode_token_ms=ratio(1e3 * counts["decode_s"], counts.get("output_tokens")) if has_totals else None,
        undecided=list(undecided_limits(slo, whole)) if slo else [],
        engines=[_engine(name, own, whole.seconds) for name, own in sorted(whole.engines.items()) if whole.seconds],
    )


def _engine(name: str, counts: dict[str, float], seconds: float) -> WatchedEngine:
    return WatchedEngine(
        name=name,
        completed=whole_number(counts.get("requests")),
        tokens_per_s=ratio(counts.get("output_tokens"), seconds),
        waiting_mean=counts.get("waiting_s", 0) / seconds,
        running_mean=counts.get("running_s", 0) / seconds,
    )
