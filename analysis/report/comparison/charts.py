"""Charts that overlay all runs of a comparison. A run has the same colour in each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.analysis.report.charts.model import Chart, ChartAxis, Series
from harness.analysis.report.charts.sweeps import is_wide
from harness.analysis.report.comparison.tables import most_changed
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Comparison, Metric, PhaseChange

_TITLES: dict[Metric, tuple[str, str]] = {
    "ttft_ms": ("Time to first token", "TTFT (ms)"),
    "tpot_ms": ("Time per output token", "TPOT (ms)"),
    "ttft_median_ms": ("Median time to first token", "TTFT (ms)"),
    "tpot_median_ms": ("Median time per output token", "TPOT (ms)"),
    "goodput_per_s": ("Goodput", "Requests/s within the SLO"),
    "tokens_per_s": ("Throughput", "Output tokens/s"),
    "j_per_token": ("Energy per output token", "J/output token"),
}
_MOST_SWEEPS = 4
_MOST_BARS = 30
_MOST_PHASES = 100
_SAVED_PHASES = 4
_WHISKERS = "Whiskers are the 95% interval of the change from the baseline, which therefore has none."


class _Value(NamedTuple):
    """A run's figure, and where the interval of its change from the baseline puts it."""

    value: float | None
    low: float | None = None
    high: float | None = None


_Values = dict[str, dict[CellId, _Value]]  # by the run's label
_Part = tuple[str, _Value, _Value]  # a name, and its milliseconds in A and in B


def overlays(comparison: Comparison) -> list[Chart]:
    """Lines over the batch size for each scenario that is a sweep, and bars for the other cells."""
    values = {metric: _values(comparison, metric) for metric in _TITLES}
    sizes: dict[str | None, set[int | None]] = defaultdict(set)
    for cell in (cell for runs in values.values() for cells in runs.values() for cell in cells):
        sizes[cell.scenario].add(cell.batch_size)
    sweeps = [scenario for scenario in sizes if len(sizes[scenario]) > 2][:_MOST_SWEEPS]
    lines = [_lines(metric, values[metric], scenario) for scenario in sweeps for metric in _TITLES]
    return lines + [_bars(metric, values[metric], sweeps) for metric in _TITLES]


def _values(comparison: Comparison, metric: Metric) -> _Values:
    """Without the scenarios that only one run has, unless that is all of them."""
    values: _Values = {run["label"]: {} for run in comparison["runs"]}
    for pair in comparison["pairs"]:
        for change in pair["changes"]:
            for name, value in ((comparison["runs"][0]["label"], _Value(change["a"])), (pair["label"], _b(change))):
                if change["metric"] == metric and value.value and not change["phase"] and not change["per"]:
                    values[name][CellId.of(change)] = value
    runs = Counter(scenario for cells in values.values() for scenario in {cell.scenario for cell in cells})
    least = min(2, max(runs.values(), default=0))
    return {
        name: {c: value for c, value in cells.items() if runs[c.scenario] >= least} for name, cells in values.items()
    }


def _b(change: Change) -> _Value:
    a, low, high = change["a"], change["low"], change["high"]
    if a is None or low is None or high is None:
        return _Value(change["b"])
    return _Value(change["b"], a * (1 + low), a * (1 + high))


def _series(
    name: str, x: Sequence[float] | Sequence[str], values: Sequence[_Value], labels: Sequence[str] = ()
) -> Series:
    return Series(name, x, [v.value for v in values], [v.low for v in values], [v.high for v in values], labels)


def _note(series: Sequence[Series]) -> str:
    return _WHISKERS if any(low is not None for one in series for low in one.low) else ""


def _lines(metric: Metric, values: _Values, scenario: str | None) -> Chart:
    title, unit = _TITLES[metric]
    series, label = [], CellId(scenario, None).label
    for name, cells in values.items():
        own = sorted((c for c in cells if c.scenario == scenario and c.batch_size), key=lambda c: c.batch_size or 0)
        series.append(_series(name, [c.batch_size or 0 for c in own], [cells[c] for c in own], [c.label for c in own]))
    x_axis = ChartAxis("Batch size", log=True, ticks=sorted({int(size) for one in series for size in one.x}))
    y_axis = ChartAxis(unit, log=is_wide([value for one in series for value in one.y]))
    return Chart(f"{metric}_{label}", f"{title}: {label}", x_axis, y_axis, series, note=_note(series))


def _bars(metric: Metric, values: _Values, drawn: list[str | None]) -> Chart:
    title, unit = _TITLES[metric]
    every = list(dict.fromkeys(cell for cells in values.values() for cell in cells if cell.scenario not in drawn))
    kept = every[:_MOST_BARS]
    names = [cell.label for cell in kept]
    series = [_series(name, names, [cells.get(c, _Value(None)) for c in kept]) for name, cells in values.items()]
    note = _note(series) + (f" Shows {len(kept)} of {len(every)} cells." if kept != every else "")
    return Chart(metric, title, ChartAxis(""), ChartAxis(unit), series, "bars", note.strip())


def kernel_classes(comparison: Comparison) -> list[Chart]:
    def parts(phase: PhaseChange) -> list[_Part]:
        return [_part(c["name"], c["a_ns"], c["b_ns"], c["low_ns"], c["high_ns"]) for c in phase["classes"]]

    return _parts(comparison, "kernel_classes", parts)


def operators(comparison: Comparison) -> list[Chart]:
    return _parts(
        comparison, "operators", lambda p: [_part(c["operator"], c["a_ns"], c["b_ns"]) for c in p["operators"]]
    )


def _part(name: str, a_ns: float, b_ns: float, *differences_ns: float | None) -> _Part:
    ends_ms = (None if ns is None else max(0, a_ns + ns) / 1e6 for ns in differences_ns)
    return name, _Value(a_ns / 1e6), _Value(b_ns / 1e6, *ends_ms)


def _parts(comparison: Comparison, stem: str, parts: Callable[[PhaseChange], list[_Part]]) -> list[Chart]:
    """For each phase, from the most changed, each part's time in each run. The page shows one cell's at a time."""
    baseline = comparison["runs"][0]["label"]
    phases = [(pair["label"], phase) for pair in comparison["pairs"] for phase in pair["phases"] if parts(phase)]
    times_ms: dict[tuple[str, str, str], dict[str, dict[str, _Value]]] = {}  # by phase, run and part
    for phase in most_changed([phase for _, phase in phases]):
        change = phase["kernel_time"]
        key = CellId.of(change).label, str(change["phase"]), str(change["per"])
        runs = times_ms.setdefault(key, {run["label"]: {} for run in comparison["runs"]})
        name = next(name for name, other in phases if other is phase)
        for part, a, b in parts(phase):
            runs[baseline][part], runs[name][part] = a, b
    charts: list[Chart] = []
    for (cell, phase_name, per), runs in list(times_ms.items())[:_MOST_PHASES]:
        names = sorted(runs[baseline], key=lambda name: -(runs[baseline][name].value or 0))
        series = [_series(run, names, [times.get(name, _Value(None)) for name in names]) for run, times in runs.items()]
        charts.append(
            Chart(
                f"{stem}_{phase_name}_{cell}",
                f"{cell}: {phase_name}, per {per}",
                ChartAxis(""),
                ChartAxis("Kernel time (ms)"),
                series,
                "bars",
                _note(series),
                cell=cell,
                option=cell if len(times_ms) > _SAVED_PHASES else "",
                spare=len(charts) >= _SAVED_PHASES,
            )
        )
    return charts
