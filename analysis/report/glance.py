"""The page's first screen: one cell's main figures, and a card for each of its phases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.stats import Stats
from harness.analysis.cells import views
from harness.analysis.cells.views import CellView, PhaseView
from harness.analysis.report import common
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import Cell, Summary

_MOST_CELLS = 60


@dataclass(frozen=True)
class Tile:
    name: str
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Card:
    phase: str
    verdict: str
    tiles: Sequence[Tile]
    evidence: Sequence[str]
    next_step: str | None


@dataclass(frozen=True)
class Glance:
    label: str
    featured: bool
    tiles: Sequence[Tile]
    splits: Mapping[str, Sequence[tuple[str, Number]]]  # each quantity, as a bar of its phases
    cards: Sequence[Card]
    note: str


def glances(summary: Summary) -> list[Glance]:
    cells = [c for c in views.cells(summary) if c.timed or any(v.row["steps"] and v.cost_ns for v in c.phases)]
    if not cells:
        return []
    first = views.main_cells(cells)[0]
    shown = cells[:_MOST_CELLS] if first in cells[:_MOST_CELLS] else [*cells[: _MOST_CELLS - 1], first]
    return [
        Glance(
            cell.id.label,
            cell is first,
            _cell_tiles(cell.timed) if cell.timed else _trace_tiles(cell),
            common.splits(cell.main_phases),
            [_card(view) for view in cell.phases if view.phase != "other"],
            _note(cell.timed, common.energy_signs([view.row for view in cell.main_phases])),
        )
        for cell in shown
    ]


def _note(cell: Cell | None, signs: list[str]) -> str:
    if not cell:
        return " ".join(["As traced. Tracing lengthens steps, so these are not the engine's latencies.", *signs])
    sentences = {
        f"Per generation, from the timed pass: mean ± spread, n = {cell['repeats']}.": True,
        "Kernel time is from the traced pass.": any(row["kernel_ns"] is not None for row in cell["phases"]),
        f"Traced steps took {numbers.ratio(cell['tracing_slowdown']).text} as long.": cell["tracing_slowdown"],
        "~ is an estimate.": any(row["estimated"] for row in cell["phases"]),
    }
    return " ".join([*(sentence for sentence, applies in sentences.items() if applies), *signs])


def _stats_tile(name: str, stats: Stats | None, unit: str) -> Tile:
    if not stats:
        return Tile(name, numbers.UNKNOWN.text)
    spread = "" if stats["spread"] is None else f"± {numbers.spread_digits(stats['spread'], stats['mean'])}"
    return Tile(name, numbers.plain(stats["mean"], unit).text, spread)


def _cell_tiles(cell: Cell) -> list[Tile]:
    return [
        _stats_tile("TTFT", cell["ttft_ms"], "ms"),
        _stats_tile("TPOT", cell["tpot_ms"], "ms"),
        _stats_tile("Output tokens/s", cell["tokens_per_s"], ""),
        Tile("J/output token", common.doubted(cell, numbers.plain(cell["j_per_output_token"])).text),
    ]


def _trace_tiles(cell: CellView) -> list[Tile]:
    return [
        Tile(f"Median {view.phase} step", numbers.nanoseconds(steps["median"]).text, f"n = {steps['n']:,}")
        for view in cell.main_phases
        if view.traced and (steps := view.traced["step_window_ns"])
    ]


def _card(view: PhaseView) -> Card:
    row, diagnosis, share = view.row, view.diagnosis, common.kernel_share(view)
    steps = f"{numbers.count(row['steps']).text} {'step' if row['steps'] == 1 else 'steps'}"
    tiles = [
        Tile("Time", numbers.nanoseconds(view.time_ns).text, steps),
        Tile("Kernel time", common.kernel_time(view).text, "" if share.value is None else f"{share.text} of the cell"),
        _energy_tile(row),
        Tile("GPU idle", numbers.share(diagnosis["idle_share"] if diagnosis else None).text),
    ]
    verdict = f"{row['bound']}-bound" if row["bound"] else "no verdict"
    return Card(
        row["phase"],
        f"{verdict}, phase inferred" if view.inferred else verdict,
        tiles,
        diagnosis["evidence"][:2] if diagnosis else [],
        diagnosis["next_step"] if diagnosis else None,
    )


def _energy_tile(row: Energy) -> Tile:
    energy_j, low, high = row["energy_j"], row["energy_low_j"], row["energy_high_j"]
    text = common.doubted(row, numbers.plain(energy_j, "J")).text
    if energy_j is None or low is None or high is None:
        return Tile("Energy", text)
    return Tile("Energy", text, f"95%: {numbers.digits(low, energy_j)}–{numbers.digits(high, energy_j)}")
