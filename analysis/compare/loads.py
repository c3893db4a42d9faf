"""Changes between two load runs. A load's name holds its rate, concurrency or replay speed, so loads pair by name."""

import math
from collections.abc import Collection, Iterator
from pathlib import PurePath

from harness.analysis.base.errors import Notice
from harness.analysis.base.stats import ratio, student_95
from harness.analysis.base.text import listed
from harness.analysis.compare.change import (
    BASELINE_NEVER_MISSED,
    COARSE_IN_BASELINE,
    OVERLOADED_BASELINE,
    FigureId,
    make_change,
)
from harness.analysis.compare.figures import FIGURES, Figure
from harness.analysis.compare.load_samples import DEGREES
from harness.analysis.compare.samples import Noise, Sampled, of_half_width
from harness.analysis.compare.timed import CPU_DRIFT, IDLE_DRIFT
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.load import RecordedLoadSettings
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.comparison import Change, LostCell, Metric
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary

ALL_LOADS = CellId("all loads", None)
_OTHER_SLO, _OTHER_TRAFFIC = "different SLO", "different traffic"
_SAME_LENGTHS = 0.02
_CAPACITY_NOISE = 0.10  # a rate near the capacity meets the SLO in one run and not in the next
# If two runs fail alike, five failures all fall in the second once in 32 times.
_FEWEST_NEW_FAILURES, _NEW_FAILURE_SHARE = 5, 0.01


def loads_of(summary: Summary) -> dict[str, Load]:
    """A summary that an earlier release saved has no such key."""
    return {load["name"]: load for load in summary.get("loads", [])}


def _paired(a: Summary, b: Summary) -> Iterator[tuple[Load, Load | None]]:
    """Each of the baseline's loads. A capacity search chooses its own probes, and stops one that has clearly missed."""
    theirs = loads_of(b)
    for name, load in loads_of(a).items():
        other = theirs.get(name)
        finished = other and load["status"] == other["status"] == "done"
        if finished or not (load["probe"] or (other and other["probe"])):
            yield load, other


def load_changes(
    a: Summary, b: Summary, drift: float | None, gated: Collection[Metric], named: Collection[Metric]
) -> list[Change]:
    """The share completed is left out where nothing failed, unless the user `named` it."""
    if drift is None:
        engines = [summary["run"]["engine"] for summary in (a, b) if summary["run"]]
        drift = CPU_DRIFT if any(engine and engine["device"] == "cpu" for engine in engines) else IDLE_DRIFT
    changes = []
    for one, other in _paired(a, b):
        for metric, figure in FIGURES.items():
            if not figure.read_load or not (figure.listed or metric in gated) or not (side_a := figure.read_load(one)):
                continue
            name = FigureId(CellId(one["name"], None), None, metric)
            if not other or not (side_b := figure.read_load(other)):
                changes.append(make_change(name, side_a, Sampled(), [], None))
            elif metric != "completed_share" or metric in named or one["failed"] or other["failed"]:
                doubt = _doubt(figure, a, b, one, other) or (None if side_a.resolved else COARSE_IN_BASELINE)
                changes.append(_change(name, side_a, side_b, _allowances(figure, one, other, drift), doubt))
    return changes + _capacity_change(a, b, drift)


def _change(name: FigureId, a: Sampled, b: Sampled, allowances: list[Noise], doubt: str | None) -> Change:
    """Each figure's noise is that on the side which faces the other."""
    lower, higher = sorted((a, b), key=lambda side: side.value or 0)
    if not lower.value:
        return make_change(name, a, b, [], None, doubt or ("none in B" if a.value else OVERLOADED_BASELINE))
    if not lower.noise_above or not higher.noise:
        return make_change(name, a, b, [], None, doubt or "too few requests")
    return make_change(name, a, b, [lower.noise_above, higher.noise, *allowances], "stretches", doubt)


def _allowances(figure: Figure, a: Load, b: Load, drift: float) -> list[Noise]:
    """A load's time includes its last requests' draining, which weighs more in a shorter load."""
    if figure.of_load in ("latency", "share") or not (a["e2e_ms"] and a["duration_s"] and b["duration_s"]):
        return [of_half_width(drift)]
    drain = a["e2e_ms"]["median"] / 1e3 * abs(1 / a["duration_s"] - 1 / b["duration_s"])
    return [of_half_width(drift), of_half_width(drain if a["sent"] != b["sent"] else 0)]


def _doubt(figure: Figure, a: Summary, b: Summary, one: Load, other: Load) -> str | None:
    if "cut" in (one["status"], other["status"]):
        return "a load was cut short"
    if _other_traffic(a, b, one, other):
        return _OTHER_TRAFFIC
    if figure.by_slo and a["slo"] != b["slo"]:
        return _OTHER_SLO
    if one["client_limited"] or other["client_limited"]:
        return "the client was the limit"
    # In a queue that keeps growing, a latency says how long the load lasted. The throughput tells of the server.
    return OVERLOADED_BASELINE if one["queue_growing"] and (figure.of_load == "latency" or figure.by_slo) else None


def _settings(summary: Summary) -> RecordedLoadSettings:
    assert summary["run"]
    return summary["run"]["load"]["settings"]


def _other_traffic(a: Summary, b: Summary, one: Load, other: Load) -> bool:
    """Lengths that were drawn alike differ only by chance. Others, and a replay's, must measure the same."""
    ours, theirs = _settings(a), _settings(b)
    if one["rate"] and ours["burstiness"] != theirs["burstiness"]:
        return True
    if one["rate"] or one["concurrency"]:
        drawn = [
            (s["prompt_tokens"], s["output_tokens"], PurePath(s["prompt_file"] or "").name) for s in (ours, theirs)
        ]
        if drawn[0] == drawn[1]:
            return False
    elif one["sent"] != other["sent"]:
        return True
    elif one["failed"] or other["failed"]:  # the token totals are then of other requests
        return False
    lengths = [[ratio(x[key], x["completed"]) for x in (one, other)] for key in ("prompt_tokens", "output_tokens")]
    return any(mine and yours and abs(mine / yours - 1) > _SAME_LENGTHS for mine, yours in lengths)


def _capacity_change(a: Summary, b: Summary, drift: float) -> list[Change]:
    """The lower capacity may be anywhere up to the next rate that clearly missed the SLO."""
    rate_a, rate_b = (found["rate"] if (found := summary.get("capacity")) else None for summary in (a, b))
    if not rate_a:
        return []
    name, sides = FigureId(ALL_LOADS, None, "capacity_per_s"), (Sampled(rate_a), Sampled(rate_b))
    if not rate_b:
        return [make_change(name, *sides, [], None)]
    doubt = _OTHER_SLO if a["slo"] != b["slo"] else _OTHER_TRAFFIC if _with_other_traffic(a, b) else None
    lower = min(rate_a, rate_b)
    if not (missed := _clearly_missed(b if rate_b < rate_a else a, lower)):
        why = "no higher rate clearly missed" if rate_b < rate_a else BASELINE_NEVER_MISSED
        return [make_change(name, *sides, [], None, doubt or why)]
    noises = [of_half_width(width) for width in (math.log(missed / lower), _CAPACITY_NOISE, drift)]
    return [make_change(name, *sides, noises, "assumed", doubt)]


def _clearly_missed(summary: Summary, above: float) -> float | None:
    assert summary["slo"]
    rates = (
        load["rate"]
        for load in summary["loads"]
        if load["rate"] and load["rate"] > above and load["slo_share"] is not None and not load["client_limited"]
        if load["queue_growing"]
        or load["slo_share"] + student_95(DEGREES) * (load.get("slo_share_error") or 1) < summary["slo"]["share"]
    )
    return min(rates, default=None)


def lost_loads(a: Summary, b: Summary) -> list[LostCell]:
    """Loads that went well in the baseline, and so badly in the other run that no ratio could say it."""
    if not (run_kind(a["run"]) == "load" and b["run"] and run_kind(b["run"]) == "load"):
        return []
    pending = {entry["name"] for entry in b["run"]["load"]["loads"] if entry["status"] == "pending"}
    lost = []
    for one, other in _paired(a, b):
        if one["status"] == "done" and one["completed"]:
            how = _how_lost(a, b, one, other) if other else "pending" if one["name"] in pending else None
            lost += [LostCell(scenario=one["name"], batch_size=None, status=how)] if how else []
    return lost


def _how_lost(a: Summary, b: Summary, one: Load, other: Load) -> str | None:
    if other["status"] == "cut":
        return "cut"
    if other["client_limited"] or _other_traffic(a, b, one, other):
        return None
    many = other["failed"] >= max(_FEWEST_NEW_FAILURES, _NEW_FAILURE_SHARE * other["sent"])
    if not other["completed"] or (many and not one["failed"]):
        return f"new_failures {_failures(other)}"
    surely_some = (one["slo_share"] or 0) > student_95(DEGREES) * (one.get("slo_share_error") or 1)
    return "no_goodput" if other["slo_share"] == 0 and surely_some and a["slo"] == b["slo"] else None


def _failures(load: Load) -> str:
    return f"({load['failed']:,} of {load['sent']:,}: {', '.join(each['cause'] for each in load['failures'])})"


def stray_failures(a: Summary, b: Summary) -> list[str]:
    """Sentences on new failures that are too few to lose a load."""
    return [
        f"Not judged (too few to rule out chance): new failures in {one['name']} {_failures(other)}."
        for one, other in _paired(a, b)
        if other and other["failed"] and not one["failed"] and not other["client_limited"]
        if not _how_lost(a, b, one, other) and not _other_traffic(a, b, one, other)
    ]


def _with_other_traffic(a: Summary, b: Summary) -> list[str]:
    return [one["name"] for one, other in _paired(a, b) if other and _other_traffic(a, b, one, other)]


def load_mismatches(a: Summary, b: Summary, label: str) -> list[Notice]:
    if not (run_kind(a["run"]) == "load" and run_kind(b["run"]) == "load"):
        return []
    notices = []
    if absent := [one["name"] for one, other in _paired(a, b) if not other]:
        message = f"{label} lacks these loads of the baseline, so they are not judged: {listed(absent, 3)}."
        notices.append(Notice(code="unmatched_cells", message=message))
    if names := _with_other_traffic(a, b):
        message = f"{label} sent other lengths or arrivals than the baseline, so these are shown and not judged"
        notices.append(Notice(code="different_work", message=f"{message}: {listed(names, 3)}."))
    if a["slo"] != b["slo"]:
        message = (
            f"{label} has another SLO than the baseline, so the share within it, goodput and capacity are not judged. "
            "Save each with `harness analyze RUN --slo ... --format json`, and compare those files."
        )
        notices.append(Notice(code="different_slo", message=message))
    return notices
