"""Changes in the timed pass: latency, throughput, energy and memory."""

from collections.abc import Collection

from harness.analysis.base.stats import ratio
from harness.analysis.cells.views import rows_by_phase
from harness.analysis.compare.change import COARSE_IN_BASELINE, FigureId, make_change
from harness.analysis.compare.figures import FIGURES
from harness.analysis.compare.samples import Noise, Sampled, from_sensor, of_half_width, phase_energy
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.comparison import Change, Metric
from harness.analysis.schema.summary import Cell, Summary

# Repeats share one process, clock state and temperature, so they cannot show how two runs differ by chance.
# These are allowances for that, as half-widths of a 95% interval. A step that waits for the CPU wanders the most.
BUSY_DRIFT = 0.02
IDLE_DRIFT = 0.04
CPU_DRIFT = 0.10

_Figures = dict[tuple[Phase | None, Metric], Sampled]


def timed_changes(a: Summary, b: Summary, drift: float | None, gated: Collection[Metric]) -> list[Change]:
    """Includes the figures that only one run has, so that charts can show them."""
    cells_a, cells_b = ({CellId.of(c): c for c in s["cells"] if c["repeats"]} for s in (a, b))
    engines = [summary["run"]["engine"] for summary in (a, b) if summary["run"]]
    if drift is None and any(engine and engine["device"] == "cpu" for engine in engines):
        drift = CPU_DRIFT
    keys = cells_a | cells_b
    changes = (change for key in keys for change in _cell_changes(key, cells_a.get(key), cells_b.get(key), drift))
    return [change for change in changes if FIGURES[change["metric"]].listed or change["metric"] in gated]


def trace_energy_changes(a: Summary, b: Summary) -> list[Change]:
    """For traces that were analyzed with a power log. A run's energy comes from its timed pass instead."""
    if a["cells"]:
        return []
    rows_a, rows_b = ({key: row for key, row in rows_by_phase(s).items() if row["steps"]} for s in (a, b))
    changes = []
    for key, row_a in rows_a.items():
        rows = [row_a, *([rows_b[key]] if key in rows_b and not b["cells"] else [])]
        metric: Metric = "j_per_token"
        figures = [phase_energy(row["phase"], row, row["steps"]) for row in rows]
        if not all(figures):  # the ranges have no token counts
            metric = "j_per_step"
            figures = [from_sensor(ratio(row["energy_j"], row["steps"]), row, row["steps"]) for row in rows]
        if figures[0]:
            side_b = figures[1] if figures[1:] else None
            changes.append(_change(FigureId(*key, metric), figures[0], side_b or Sampled(), IDLE_DRIFT))
    return changes


def _cell_changes(key: CellId, a: Cell | None, b: Cell | None, drift: float | None) -> list[Change]:
    cells = [cell for cell in (a, b) if cell]
    prompts = [cell["prompt_tokens"] or 0 for cell in cells]
    per_token = min(prompts) > 0 and max(prompts) > 1.02 * min(prompts)
    figures_a, figures_b = (_figures(cell, per_token) if cell else {} for cell in (a, b))
    if drift is None:
        shares = [phase["diagnosis"]["idle_share"] for cell in cells for phase in cell["phases"] if phase["diagnosis"]]
        idle = max((1.0 if share is None else share for share in shares), default=1.0)
        drift = BUSY_DRIFT + (IDLE_DRIFT - BUSY_DRIFT) * idle
    # A summary without this key left the waits between steps out of a phase's joules.
    two_rules = len({"energy_time_ms" in cell for cell in cells}) > 1
    changes = []
    for phase, metric in figures_a | figures_b:
        figure = FigureId(key, phase, metric, "token" if per_token and FIGURES[metric].of_prompt else None)
        side_a, side_b = (figures.get((phase, metric), Sampled()) for figures in (figures_a, figures_b))
        changes.append(_change(figure, side_a, side_b, drift))
        if phase and two_rules:
            changes[-1]["note"] = changes[-1]["note"] or "save the older summary again"
    return changes


def _change(figure: FigureId, a: Sampled, b: Sampled, drift: float) -> Change:
    if "assumed" in (a.basis, b.basis):  # no clock or load of the host moves such a figure
        return make_change(figure, a, b, [of_half_width(min(drift, BUSY_DRIFT))], "assumed")
    if a.noise and b.noise:
        noises = [a.noise, b.noise]
    elif known := a.noise or b.noise:  # a lone repeat is taken to scatter as the other run's repeats do
        noises = [Noise(known.standard_error * (1 + max(a.n or 1, b.n or 1)) ** 0.5, known.degrees)]
    else:
        return make_change(figure, a, b, [], None, "one repeat")
    doubt = COARSE_IN_BASELINE if not a.resolved else None if b.resolved else "sensor too coarse in B"
    if max(a.n or 1, b.n or 1) == 1:
        doubt = doubt or "one repeat"
    noises.append(of_half_width(drift))
    return make_change(figure, a, b, noises, "sensor" if "sensor" in (a.basis, b.basis) else "repeats", doubt)


def _figures(cell: Cell, per_token: bool) -> _Figures:
    found: _Figures = {}
    for metric, figure in FIGURES.items():
        if figure.read and (sampled := figure.read(cell)):
            found[None, metric] = sampled.per((cell["prompt_tokens"] or 1) if per_token and figure.of_prompt else 1)
    for phase in cell["phases"]:
        if sampled := phase_energy(phase["phase"], phase, cell["repeats"]):
            found[phase["phase"], "j_per_token"] = sampled
    return found
