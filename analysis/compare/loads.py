"""Changes between two load runs: at each load, and in the capacity."""

import math

from harness.analysis.compare import notes
from harness.analysis.compare.change import FigureId, bare_change, change_with_noise
from harness.analysis.compare.drift import IDLE_DRIFT, drift_of_runs
from harness.analysis.compare.figures import FIGURES, Figure, GatedFigures
from harness.analysis.compare.load_pairs import LoadPair, paired_loads
from harness.analysis.compare.load_samples import slo_margin
from harness.analysis.compare.samples import Noise, Sample, of_half_width
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Metric
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary

_CAPACITY = FigureId(CellId.of_load("all loads"), None, "capacity_per_s")
_CAPACITY_NOISE = 0.10  # a rate near the capacity meets the SLO in one run and not in the next


def load_changes(a: Summary, b: Summary, given_drift: float | None, gated: GatedFigures) -> list[Change]:
    drift = drift_of_runs(a, b, given_drift)
    if drift is None:
        drift = IDLE_DRIFT
    pairs = paired_loads(a, b)
    changes = []
    for pair in pairs:
        for metric in _metrics_to_show(pair, gated):
            if change := _load_change(pair, metric, drift):
                changes.append(change)
    if capacity := _capacity_change(a, b, pairs, drift):
        changes.append(capacity)
    return changes


def _metrics_to_show(pair: LoadPair, gated: GatedFigures) -> list[Metric]:
    """The share completed is left out where nothing failed, unless the user named it."""
    metrics = [metric for metric in FIGURES if gated.shows(metric)]
    if _all_completed(pair) and "completed_share" not in gated.named:
        metrics.remove("completed_share")
    return metrics


def _all_completed(pair: LoadPair) -> bool:
    if not pair.b or not pair.b["sent"]:
        return False
    return not pair.a["failed"] and not pair.b["failed"]


def _load_change(pair: LoadPair, metric: Metric, drift: float) -> Change | None:
    """None if the baseline lacks the figure."""
    figure = FIGURES[metric]
    if not figure.read_load or not (a := figure.read_load(pair.a)):
        return None
    figure_id = FigureId(CellId.of_load(pair.name), None, metric)
    if not pair.b or not (b := figure.read_load(pair.b)):
        return bare_change(figure_id, a, Sample())

    note = _doubt(figure, pair, pair.b)
    if not note and not a.resolved:
        note = notes.COARSE_IN_BASELINE
    return _change(figure_id, a, b, _allowances(figure, pair.a, pair.b, drift), note)


def _change(figure: FigureId, a: Sample, b: Sample, allowances: list[Noise], note: str | None) -> Change:
    """Each figure's noise is that on the side which faces the other."""
    if not a.value:
        return bare_change(figure, a, b, note or notes.OVERLOADED_BASELINE)
    if not b.value:
        return bare_change(figure, a, b, note or notes.NONE_IN_OTHER)
    lower, higher = (a, b) if a.value <= b.value else (b, a)
    if not lower.noise_above or not higher.noise:
        return bare_change(figure, a, b, note or notes.FEW_REQUESTS)
    return change_with_noise(figure, a, b, [lower.noise_above, higher.noise, *allowances], "stretches", note)


def _allowances(figure: Figure, a: Load, b: Load, drift: float) -> list[Noise]:
    allowances = [of_half_width(drift)]
    if figure.load_measure == "pace" and a["sent"] != b["sent"]:
        allowances.append(of_half_width(_drain_difference(a, b)))
    return allowances


def _drain_difference(a: Load, b: Load) -> float:
    """A load's time includes its last requests' draining, which is a larger share of a shorter load."""
    if not a["e2e_ms"] or not a["duration_s"] or not b["duration_s"]:
        return 0
    drain_s = a["e2e_ms"]["median"] / 1e3
    return drain_s * abs(1 / a["duration_s"] - 1 / b["duration_s"])


def _doubt(figure: Figure, pair: LoadPair, b: Load) -> str | None:
    if "cut" in (pair.a["status"], b["status"]):
        return notes.CUT_SHORT
    if pair.other_traffic:
        return notes.OTHER_TRAFFIC
    if figure.by_slo and not pair.same_slo:
        return notes.OTHER_SLO
    if pair.a["client_limited"] or b["client_limited"]:
        return notes.CLIENT_LIMITED
    # In a queue that keeps growing, a latency says how long the load lasted. The throughput tells of the server.
    rests_on_latency = figure.load_measure == "latency" or figure.by_slo
    if pair.a["queue_growing"] and rests_on_latency:
        return notes.OVERLOADED_BASELINE
    return None


def _capacity_change(a: Summary, b: Summary, pairs: list[LoadPair], drift: float) -> Change | None:
    """The lower capacity may be anywhere up to the next rate that clearly missed the SLO."""
    side_a, side_b = _capacity(a), _capacity(b)
    if not side_a.value:
        return None
    if not side_b.value:
        return _capacity_in_baseline_only(side_a, b)

    if side_b.value < side_a.value:
        lower_run, lower_rate, never_missed = b, side_b.value, notes.OTHER_NEVER_MISSED
    else:
        lower_run, lower_rate, never_missed = a, side_a.value, notes.BASELINE_NEVER_MISSED
    note = _capacity_doubt(a, b, pairs)
    missed_rate = _next_clear_miss(lower_run, lower_rate)
    if not missed_rate:
        return bare_change(_CAPACITY, side_a, side_b, note or never_missed)
    half_widths = math.log(missed_rate / lower_rate), _CAPACITY_NOISE, drift
    return change_with_noise(_CAPACITY, side_a, side_b, list(map(of_half_width, half_widths)), "assumed", note)


def _capacity_in_baseline_only(side_a: Sample, b: Summary) -> Change:
    change = bare_change(_CAPACITY, side_a, Sample())
    if b["capacity"] and b["capacity"]["next_rate"]:
        change["note"] = notes.OTHER_MISSED_AT_ONCE
    return change


def _capacity(summary: Summary) -> Sample:
    return Sample(summary["capacity"]["rate"]) if summary["capacity"] else Sample()


def _capacity_doubt(a: Summary, b: Summary, pairs: list[LoadPair]) -> str | None:
    if a["slo"] != b["slo"]:
        return notes.OTHER_SLO
    if any(pair.other_traffic for pair in pairs):
        return notes.OTHER_TRAFFIC
    return None


def _next_clear_miss(summary: Summary, above_rate: float) -> float | None:
    assert summary["slo"], "it has a capacity, but no SLO"
    rates = []
    for load in summary["loads"]:
        rate = load["rate"]
        if rate and rate > above_rate and _clearly_missed(load, summary["slo"]["share"]):
            rates.append(rate)
    return min(rates, default=None)


def _clearly_missed(load: Load, needed_share: float) -> bool:
    if load["slo_share"] is None or load["client_limited"]:
        return False
    if load["queue_growing"]:
        return True
    return load["slo_share"] + slo_margin(load) < needed_share
