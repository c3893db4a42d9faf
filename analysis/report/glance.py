"""The page's first screen: one cell's main figures, and a card for each of its phases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.stats import Stats
from harness.analysis.cells import views
from harness.analysis.cells.views import Subject
from harness.analysis.report.sections import common
from harness.analysis.schema.summary import Cell, CellPhase, PhaseRow, Summary

_MOST_CELLS = 60


@dataclass(frozen=True)
class Tile:
    name: str
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Split:
    """One quantity, as a bar of its phases."""

    name: str
    parts: Sequence[tuple[str, Number]]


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
    splits: Sequence[Split]
    cards: Sequence[Card]
    note: str


def glances(summary: Summary) -> list[Glance]:
    subjects = [
        s for s in views.subjects(summary) if s.cell or any(row["steps"] and row["kernel_ns"] for row in s.phases)
    ]
    subjects = [replace(s, phases=_main_phases(s)) for s in subjects[:_MOST_CELLS]]
    first = views.featured(subjects) if subjects else None
    return [
        Glance(
            subject.label,
            subject is first,
            _cell_tiles(subject.cell) if subject.cell else _trace_tiles(subject),
            [Split(name, parts) for name, parts in common.splits(subject).items()],
            [_card(row) for row in subject.phases if row["phase"] != "other"],
            _note(subject),
        )
        for subject in subjects
    ]


def _main_phases(subject: Subject) -> Sequence[CellPhase] | Sequence[PhaseRow]:
    return cast(Sequence[CellPhase], [row for row in subject.phases if not common.is_trifling(row, subject)])


def _note(subject: Subject) -> str:
    cell = subject.cell
    signs = common.energy_signs(subject.phases)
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


def _trace_tiles(subject: Subject) -> list[Tile]:
    rows = cast(Sequence[PhaseRow], subject.phases)
    return [
        Tile(f"Median {row['phase']} step", numbers.nanoseconds(steps["median"]).text, f"n = {steps['n']:,}")
        for row in rows
        if (steps := row["step_window_ns"])
    ]


def _card(row: CellPhase | PhaseRow) -> Card:
    diagnosis = row["diagnosis"]
    tiles = [
        Tile("Time", common.time(row).text, f"{numbers.count(row['steps']).text} step{'s' * (row['steps'] != 1)}"),
        Tile("Kernel time", common.kernel_time(row).text, _unless_unknown("{} of the cell", common.kernel_share(row))),
        _energy_tile(row),
        Tile("GPU idle", numbers.share(diagnosis["idle_share"] if diagnosis else None).text),
    ]
    verdict = f"{row['bound']}-bound" if row["bound"] else "no verdict"
    return Card(
        row["phase"],
        verdict + ", phase inferred" * common.is_inferred(row),
        tiles,
        diagnosis["evidence"][:2] if diagnosis else [],
        diagnosis["next_step"] if diagnosis else None,
    )


def _unless_unknown(pattern: str, figure: Number) -> str:
    return "" if figure.value is None else pattern.format(figure.text)


def _energy_tile(row: CellPhase | PhaseRow) -> Tile:
    energy_j, low, high = row["energy_j"], row["energy_low_j"], row["energy_high_j"]
    text = common.doubted(row, numbers.plain(energy_j, "J")).text
    if energy_j is None or low is None or high is None:
        return Tile("Energy", text)
    return Tile("Energy", text, f"95%: {numbers.digits(low, energy_j)}–{numbers.digits(high, energy_j)}")
