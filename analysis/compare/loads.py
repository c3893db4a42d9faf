"""Changes between two load runs, at each load."""

import math
import statistics

from harness.analysis.base.stats import angle
from harness.analysis.compare import notes
from harness.analysis.compare.cache import cache_changes
from harness.analysis.compare.capacities import capacity_changes
from harness.analysis.compare.change import FigureId, bare_change, change_with_noise, combined, distance
from harness.analysis.compare.drift import IDLE_DRIFT, drift_of_runs
from harness.analysis.compare.figures import FIGURES, Figure, GatedFigures
from harness.analysis.compare.load_pairs import LoadPair, paired_loads
from harness.analysis.compare.samples import Noise, Sample, allowance
from harness.analysis.compare.watched import watched_changes
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Metric, Wanted
from harness.analysis.schema.serving import STRETCHES, Load, wanted_share
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.capacity import has_missed


def load_changes(a: Summary, b: Summary, given_drift: float | None, gated: GatedFigures) -> list[Change]:
    drift = drift_of_runs(a, b, given_drift)
    if drift is None:
        drift = IDLE_DRIFT
    pairs = paired_loads(a, b)
    changes: list[Change] = []
    for pair in pairs:
        if pair.b and pair.by_metrics:
            changes += watched_changes(pair.a, pair.b, (a, b), pair.other_work, drift)
            continue
        for metric in _metrics_to_show(pair, gated):
            if change := _load_change(pair, metric, drift):
                changes.append(change)
        if change := _speculation_change(pair):
            changes.append(change)
        changes += cache_changes(pair)
    for change in changes:
        if change["metric"] == "slo_share":
            change["wanted"] = Wanted(a=wanted_share(a["slo"]), b=wanted_share(b["slo"]))
    return changes + capacity_changes(a, b, pairs, changes, drift)


def _speculation_change(pair: LoadPair) -> Change | None:
    """It explains a change in TPOT, which is what the gate judges."""
    if not pair.b or not (pair.a["speculation"] or pair.b["speculation"]):
        return None
    a, b = _tokens_per_step(pair.a), _tokens_per_step(pair.b)
    if a is None or b is None:
        return None
    figure = FigureId(CellId.of_load(pair.name), None, "tokens_per_step")
    return bare_change(figure, Sample(a, pair.a["completed"]), Sample(b, pair.b["completed"]), notes.ONLY_SHOWN)


def _tokens_per_step(load: Load) -> float | None:
    """An older summary does not say whether its server speculated, and neither does a client alone."""
    if load["speculation"]:
        return load["speculation"]["tokens_per_step"]
    steps = load["steps"]
    if steps:
        return None if steps["decode_positions"] is None else 1.0
    counted = load["server"] and load["server"]["output_tokens"] is not None  # not if its counters were reset
    return 1.0 if counted else None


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
    if not a.value and not figure.is_share:
        return bare_change(figure_id, a, b, note or notes.OVERLOADED_BASELINE)
    if not b.value and not figure.is_share:
        return bare_change(figure_id, a, b, note or notes.NONE_IN_OTHER)
    if not (unpaired := _facing_noises(a, b)):
        return bare_change(figure_id, a, b, note or _why_no_noise(figure, pair.a, pair.b))

    paired = _paired_noises(a, b, combined(unpaired), drift) if pair.same_requests else None
    noises = [*(paired or unpaired), *_allowances(metric, pair.a, pair.b, drift)]
    change = change_with_noise(figure_id, a, b, noises, "stretches", note)
    change["paired"] = paired is not None
    if paired and a.halves and b.halves and figure.load_measure == "latency":
        change["band_change"] = math.expm1((distance(change) or 0) + b.halves[0] - a.halves[0])
    return change


def _why_no_noise(figure: Figure, a: Load, b: Load) -> str:
    """The first release saved no errors of throughputs and shares, however long the load."""
    is_older = any(load["completed_share_error"] is None and load["sent"] >= STRETCHES for load in (a, b))
    return notes.OLDER_SUMMARY if is_older and figure.load_measure != "latency" else notes.FEW_REQUESTS


def _facing_noises(a: Sample, b: Sample) -> list[Noise] | None:
    """Each figure's noise on the side which faces the other."""
    lower, higher = sorted((a, b), key=lambda sample: sample.value or 0)
    if not lower.noise_above or not higher.noise:
        return None
    return [lower.noise_above, higher.noise]


def _paired_noises(a: Sample, b: Sample, unpaired: Noise, drift: float) -> list[Noise] | None:
    """None where pairing tells no more, as when the noise is the server's own."""
    if not a.halves or not b.halves:
        return None
    whole, *halves = (in_b - in_a for in_a, in_b in zip(a.halves, b.halves, strict=True))
    variance = statistics.fmean((half - whole) ** 2 for half in halves)
    noises = [
        Noise(math.sqrt(variance), len(halves)),
        _magnified_drift(unpaired, a.n or 1, drift),
        Noise(math.hypot(a.own_error, b.own_error)),
    ]
    return noises if combined(noises).standard_error < unpaired.standard_error else None


def _magnified_drift(unpaired: Noise, requests: int, drift: float) -> Noise:
    """A queue magnifies a drift in the server's speed as it does a burst of arrivals, and pairing cannot cancel that.

    The unpaired scatter is the figure's answer to a chance change of √(2 / requests) in the load, so it gives the
    answer to the drift too. That comes on top of the usual allowance.
    """
    magnification = unpaired.standard_error * math.sqrt(requests / 2)
    return Noise(magnification * allowance(drift).standard_error, unpaired.degrees)


def _allowances(metric: Metric, a: Load, b: Load, drift: float) -> list[Noise]:
    if metric == "slo_share":
        return [allowance(_share_drift(a, b, drift))]
    if metric == "completed_share":
        return []
    allowances = [allowance(drift)]
    if FIGURES[metric].load_measure == "pace" and a["concurrency"] and a["sent"] != b["sent"]:
        allowances.append(allowance(_drain_difference(a, b)))
    return allowances


def _share_drift(a: Load, b: Load, drift: float) -> float:
    """As an angle. Drift moves only requests that are near a limit, so it explains a change only if both have some."""
    slopes = [load["pairing"]["slo_slope"] or 0 for load in (a, b) if load["pairing"]]
    moved = min(slopes, default=1) * drift
    share = statistics.fmean(load["slo_share"] or 0 for load in (a, b))
    return angle(min(1, share + moved / 2)) - angle(max(0, share - moved / 2))


def _drain_difference(a: Load, b: Load) -> float:
    """A closed loop's time includes its last requests' draining, which is a larger share of a shorter load."""
    if not a["e2e_ms"] or not a["duration_s"] or not b["duration_s"]:
        return 0
    drain_s = a["e2e_ms"]["median"] / 1e3
    return drain_s * abs(1 / a["duration_s"] - 1 / b["duration_s"])


def _doubt(figure: Figure, pair: LoadPair, b: Load) -> str | None:
    if "cut" in (pair.a["status"], b["status"]):
        return notes.CUT_SHORT
    if pair.other_work:
        return pair.other_work
    if figure.by_slo and not pair.same_slo:
        return notes.OTHER_SLO
    if pair.of_search and (has_missed(pair.a) or has_missed(b)):  # the capacity says what that means
        return notes.MISSED_PROBE
    if pair.a["client_limited"] or b["client_limited"]:
        return notes.CLIENT_LIMITED
    # In a queue that keeps growing, a latency says how long the load lasted. The throughput tells of the server.
    rests_on_latency = figure.load_measure == "latency" or figure.by_slo
    recovered = figure.is_share and b["meets_slo"] and not has_missed(b)
    if pair.a["queue_growing"] and rests_on_latency and not recovered:
        return notes.OVERLOADED_BASELINE
    return None
