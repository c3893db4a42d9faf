"""Changes in the timed pass: latency, throughput and energy."""

from harness.analysis.base.stats import Stats, ratio
from harness.analysis.cells.views import rows_by_phase
from harness.analysis.compare.change import FigureId, Noise, Sampled, make_change, of_half_width, of_repeats
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.comparison import Change, Metric
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import Cell, Summary

# Repeats share one process, clock state and temperature, so they cannot show how two runs differ by chance.
# These are allowances for that, as half-widths of a 95% interval. A step that waits for the CPU wanders the most.
BUSY_DRIFT = 0.02
_IDLE_DRIFT = 0.04
_CPU_DRIFT = 0.10

_Figures = dict[tuple[Phase | None, Metric], Sampled]


def timed_changes(a: Summary, b: Summary, drift: float | None) -> list[Change]:
    """Includes the figures that only one run has, so that charts can show them."""
    cells_a, cells_b = ({CellId.of(c): c for c in s["cells"] if c["repeats"]} for s in (a, b))
    engines = [summary["run"]["engine"] for summary in (a, b) if summary["run"]]
    if drift is None and any(engine and engine["device"] == "cpu" for engine in engines):
        drift = _CPU_DRIFT
    keys = cells_a | cells_b
    return [change for key in keys for change in _cell_changes(key, cells_a.get(key), cells_b.get(key), drift)]


def trace_energy_changes(a: Summary, b: Summary) -> list[Change]:
    """For traces that were analyzed with a power log. A run's energy comes from its timed pass instead."""
    if a["cells"] or b["cells"]:
        return []
    rows_a, rows_b = ({key: row for key, row in rows_by_phase(s).items() if row["steps"]} for s in (a, b))
    changes = []
    for key in (key for key in rows_a if key in rows_b):
        rows = rows_a[key], rows_b[key]
        metric: Metric = "j_per_token"
        figures = [_phase_energy(row["phase"], row, row["steps"]) for row in rows]
        if not all(figures):  # the ranges have no token counts
            metric = "j_per_step"
            figures = [_from_sensor(ratio(row["energy_j"], row["steps"]), row, row["steps"], None) for row in rows]
        if figures[0] and figures[1]:
            changes.append(_change(FigureId(*key, metric), figures[0], figures[1], _IDLE_DRIFT))
    return changes


def _cell_changes(key: CellId, a: Cell | None, b: Cell | None, drift: float | None) -> list[Change]:
    cells = [cell for cell in (a, b) if cell]
    prompts = [cell["prompt_tokens"] or 0 for cell in cells]
    per_token = min(prompts) > 0 and max(prompts) > 1.02 * min(prompts)
    figures_a, figures_b = (_figures(cell, per_token) if cell else {} for cell in (a, b))
    if drift is None:
        shares = [phase["diagnosis"]["idle_share"] for cell in cells for phase in cell["phases"] if phase["diagnosis"]]
        idle = max((1.0 if share is None else share for share in shares), default=1.0)
        drift = BUSY_DRIFT + (_IDLE_DRIFT - BUSY_DRIFT) * idle
    changes = []
    for phase, metric in figures_a | figures_b:
        figure = FigureId(key, phase, metric, "token" if per_token and metric == "ttft_ms" else None)
        side_a, side_b = (figures.get((phase, metric), Sampled()) for figures in (figures_a, figures_b))
        changes.append(_change(figure, side_a, side_b, drift))
    return changes


def _change(figure: FigureId, a: Sampled, b: Sampled, drift: float) -> Change:
    if a.noise and b.noise:
        noises = [a.noise, b.noise]
    elif known := a.noise or b.noise:  # a lone repeat is taken to scatter as the other run's repeats do
        noises = [Noise(known.standard_error * (1 + max(a.n or 1, b.n or 1)) ** 0.5, known.degrees)]
    else:
        return make_change(figure, a, b, [], None, "one repeat")
    doubt = None if a.resolved and b.resolved else "sensor too coarse"
    if max(a.n or 1, b.n or 1) == 1:
        doubt = doubt or "one repeat"
    noises.append(of_half_width(drift))
    return make_change(figure, a, b, noises, "sensor" if a.by_sensor or b.by_sensor else "repeats", doubt)


def _figures(cell: Cell, ttft_per_token: bool) -> _Figures:
    repeats = cell["repeat_j_per_output_token"]
    noise = of_repeats(repeats["per_repeat"]) if repeats else None
    found: dict[tuple[Phase | None, Metric], Sampled | None] = {
        (None, "ttft_ms"): _from_repeats(cell["ttft_ms"], (cell["prompt_tokens"] or 1) if ttft_per_token else 1),
        (None, "tpot_ms"): _from_repeats(cell["tpot_ms"]),
        (None, "e2e_ms"): _from_repeats(cell["e2e_ms"]),
        (None, "tokens_per_s"): _from_repeats(cell["tokens_per_s"]),
        (None, "j_per_token"): _from_sensor(cell["j_per_output_token"], cell, cell["repeats"], noise),
    }
    for phase in cell["phases"]:
        found[phase["phase"], "j_per_token"] = _phase_energy(phase["phase"], phase, cell["repeats"])
    return {name: figure for name, figure in found.items() if figure}


def _from_repeats(stats: Stats | None, divisor: float = 1) -> Sampled | None:
    if not stats or stats["mean"] <= 0:
        return None
    return Sampled(stats["mean"] / divisor, len(stats["per_repeat"]), of_repeats(stats["per_repeat"]))


def _phase_energy(phase: Phase, energy: Energy, n: int) -> Sampled | None:
    per_token = {"prefill": energy["j_per_input_token"], "decode": energy["j_per_output_token"]}
    return _from_sensor(per_token.get(phase), energy, n, None)


def _from_sensor(value: float | None, energy: Energy, n: int, repeats: Noise | None) -> Sampled | None:
    """The sensor's interval already holds the noise between repeats, so the wider of the two counts."""
    joules, low, high = energy["energy_j"], energy["energy_low_j"], energy["energy_high_j"]
    if not value or value < 0 or not joules:
        return None
    if low is None or high is None:
        return Sampled(value, n, repeats, resolved=False)
    sensor = of_half_width((high - low) / 2 / joules)
    noise = repeats if repeats and repeats.standard_error > sensor.standard_error else sensor
    return Sampled(value, n, noise, by_sensor=noise is sensor, resolved=energy["resolved"] is not False)
