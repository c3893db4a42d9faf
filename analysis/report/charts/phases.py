"""Charts of the phases: their shares, their kernel classes, their roofline and their place in time."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.text import shortened
from harness.analysis.cells import views
from harness.analysis.report import common
from harness.analysis.report.charts.model import Chart, ChartAxis, Series
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import PHASES, Phase
from harness.analysis.schema.summary import Summary

_MOST_BARS = 40
_MOST_CLASSES = 8
_MOST_POINTS = 300
_REST = "all others"


def _cut_note(count: int) -> str:
    return f" Shows the first {_MOST_BARS} of {count} cells." if count > _MOST_BARS else ""


def phase_shares(summary: Summary) -> list[Chart]:
    """Prefill against decode in time, kernel time and energy."""
    cells = [cell for cell in views.cells(summary) if any(view.phase != "other" for view in cell.phases)]
    splits = [(cell.id, common.splits(cell.phases)) for cell in cells[:_MOST_BARS]]
    shown = views.phases(cells)
    timed = "Timed pass." if views.done_cells(summary) else "As traced."
    unresolved = any(view.row["resolved"] is False for view in shown)
    notes = {
        "Time": timed,
        "Kernel time": "Estimated from a few traced steps." if any(view.estimated for view in shown) else "As traced.",
        "Energy": f"{timed} The sensor cannot resolve every phase." if unresolved else timed,
    }
    inferred = " Phases are inferred." if any(view.inferred for view in shown) else ""
    charts = []
    for name, note in notes.items():
        parts = [(label, phase, part) for label, split in splits for phase, part in split.get(name, ())]
        series = [
            Series.of_cells(
                phase, [bar for bar, _ in own], [p.value for _, p in own], labels=[p.text for _, p in own], phase=phase
            )
            for phase in PHASES
            if (own := [(label, part) for label, its_phase, part in parts if its_phase == phase])
        ]
        stem, note = f"phase_{name.lower().replace(' ', '_')}", note + inferred + _cut_note(len(cells))
        order = list(dict.fromkeys(cell.label for cell, _, _ in parts))
        axis = ChartAxis(f"Share of {name.lower()}")
        charts.append(Chart(stem, f"{name} by phase", ChartAxis(""), axis, series, "shares", note, order))
    return charts


def kernel_classes(summary: Summary) -> list[Chart]:
    """A chart per phase. A class has the same colour in each."""
    rows = [row for row in views.measured_rows(summary) if row["kernel_ns"]]
    rows = [row for row in rows if row["phase"] != "other"] or rows
    weight: dict[str, float] = defaultdict(float)
    for row in rows:
        for entry in row["classes"]:
            weight[entry["kernel_class"]] += entry["kernel_ns"] / row["kernel_ns"]
    named = sorted(weight, key=lambda name: -weight[name])[:_MOST_CLASSES]
    charts = []
    for phase in PHASES:
        own = [row for row in rows if row["phase"] == phase]
        times: dict[str, Counter[CellId]] = {name: Counter() for name in [*named, _REST]}
        for row in own[:_MOST_BARS]:
            for entry in row["classes"]:
                bars = times.get(entry["kernel_class"], times[_REST])
                bars[CellId.of(row)] += entry["kernel_ns"]
        series = [
            Series.of_cells(name, list(bars), list(bars.values()), labels=labels, slot=slot)
            for slot, (name, bars) in enumerate(times.items())
            if (labels := [numbers.nanoseconds(time_ns).text for time_ns in bars.values()])
        ]
        title, note = f"Kernel classes in {phase}", "As traced." + _cut_note(len(own))
        order = [CellId.of(row).label for row in own[:_MOST_BARS]]
        axis = ChartAxis("Share of the phase's kernel time")
        charts.append(Chart(f"classes_{phase}", title, ChartAxis(""), axis, series, "shares", note, order))
    return charts


def roofline(summary: Summary) -> Chart:
    points: dict[Phase, list[tuple[float, float, CellId]]] = {}
    for view in views.phases(views.cells(summary)[:_MOST_POINTS]):
        if (rates := view.rates) and rates["flops_per_byte"] > 0 and rates["flops_per_s"] > 0:
            point = (rates["flops_per_byte"], rates["flops_per_s"] / 1e12, view.cell)
            points.setdefault(view.phase, []).append(point)
    series = [
        Series(
            phase,
            [intensity for intensity, _, _ in own],
            [rate for _, rate, _ in own],
            labels=[cell.label for _, _, cell in own],
            style="points",
            phase=phase,
            tags=[shortened(str(cell.batch_size or cell.scenario or ""), 16) for _, _, cell in own],
            cells=[cell for _, _, cell in own],
        )
        for phase, own in points.items()
    ]
    roof = _roof(summary, [point[0] for own in points.values() for point in own])
    note = common.roofline_note(summary) + ("" if roof else " The GPU's peaks are unknown, so there is no roof.")
    if any(cell.batch_size for own in points.values() for _, _, cell in own):
        note += " Numbers are batch sizes."
    x_axis, y_axis = ChartAxis("Arithmetic intensity (FLOP/byte)", log=True), ChartAxis("TFLOP/s per GPU", log=True)
    return Chart("roofline", "Achieved compute against intensity", x_axis, y_axis, series + roof, note=note)


def _roof(summary: Summary, intensities: Sequence[float]) -> list[Series]:
    peaks = summary["findings"]["peaks"]
    if not intensities or not peaks or not (flops := peaks["flops_per_s"]) or not (bandwidth := peaks["bytes_per_s"]):
        return []
    ridge = flops / bandwidth
    x = [min(ridge, *intensities) / 2, ridge, max(ridge, *intensities) * 2]
    name = f"peak: {numbers.prefixed(bandwidth, 'B/s').text}, {numbers.prefixed(flops, 'FLOP/s').text}"
    return [Series(name, x, [min(flops, at * bandwidth) / 1e12 for at in x], style="guide")]
