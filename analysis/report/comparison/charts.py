"""Charts that overlay all runs of a comparison. A run has the same colour in each."""

from collections import Counter, defaultdict
from collections.abc import Callable

from harness.analysis.report.charts.model import Chart, ChartAxis, Series
from harness.analysis.report.charts.sweeps import is_wide
from harness.analysis.report.comparison.tables import most_changed
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Comparison, Metric, PhaseChange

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
_MOST_PHASES = 4

_Values = dict[str, dict[CellId, float]]  # by the run's label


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
            for name, value in ((comparison["runs"][0]["label"], change["a"]), (pair["label"], change["b"])):
                if change["metric"] == metric and value and not change["phase"] and not change["per"]:
                    values[name][CellId.of(change)] = value
    runs = Counter(scenario for cells in values.values() for scenario in {cell.scenario for cell in cells})
    least = min(2, max(runs.values(), default=0))
    return {
        name: {c: value for c, value in cells.items() if runs[c.scenario] >= least} for name, cells in values.items()
    }


def _lines(metric: Metric, values: _Values, scenario: str | None) -> Chart:
    title, unit = _TITLES[metric]
    series = []
    for name, cells in values.items():
        points = sorted((c.batch_size, value) for c, value in cells.items() if c.scenario == scenario and c.batch_size)
        series.append(Series(name, [size for size, _ in points], [value for _, value in points]))
    x_axis = ChartAxis("Batch size", log=True, ticks=sorted({int(size) for one in series for size in one.x}))
    y_axis = ChartAxis(unit, log=is_wide([value for one in series for value in one.y]))
    return Chart(metric, f"{title}: {CellId(scenario, None).label}", x_axis, y_axis, series)


def _bars(metric: Metric, values: _Values, drawn: list[str | None]) -> Chart:
    title, unit = _TITLES[metric]
    every = list(dict.fromkeys(cell for cells in values.values() for cell in cells if cell.scenario not in drawn))
    kept = every[:_MOST_BARS]
    series = [Series(name, [c.label for c in kept], [cells.get(c) for c in kept]) for name, cells in values.items()]
    note = f"Shows {len(kept)} of {len(every)} cells." if kept != every else ""
    return Chart(metric, title, ChartAxis(""), ChartAxis(unit), series, "bars", note)


def kernel_classes(comparison: Comparison) -> list[Chart]:
    return _parts(comparison, "kernel_classes", lambda p: [(c["name"], c["a_ns"], c["b_ns"]) for c in p["classes"]])


def operators(comparison: Comparison) -> list[Chart]:
    return _parts(comparison, "operators", lambda p: [(c["operator"], c["a_ns"], c["b_ns"]) for c in p["operators"]])


def _parts(
    comparison: Comparison, stem: str, parts: Callable[[PhaseChange], list[tuple[str, float, float]]]
) -> list[Chart]:
    """For the most changed phases, each part's time in each run. `parts` gives their names and times in A and B."""
    baseline = comparison["runs"][0]["label"]
    phases = [(pair["label"], phase) for pair in comparison["pairs"] for phase in pair["phases"] if parts(phase)]
    times_ms: dict[str, dict[str, dict[str, float]]] = {}  # by title, run and part
    for phase in most_changed([phase for _, phase in phases]):
        change = phase["kernel_time"]
        title = f"{CellId.of(change).label}: {change['phase']}, per {change['per']}"
        runs = times_ms.setdefault(title, {run["label"]: {} for run in comparison["runs"]})
        name = next(name for name, other in phases if other is phase)
        for part, a_ns, b_ns in parts(phase):
            runs[baseline][part], runs[name][part] = a_ns / 1e6, b_ns / 1e6
    charts = []
    for title, runs in list(times_ms.items())[:_MOST_PHASES]:
        names = sorted(runs[baseline], key=lambda name: -runs[baseline][name])
        series = [Series(run, names, [times.get(name) for name in names]) for run, times in runs.items()]
        charts.append(Chart(stem, title, ChartAxis(""), ChartAxis("Kernel time (ms)"), series, "bars"))
    return charts
