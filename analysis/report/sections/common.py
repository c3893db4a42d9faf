"""What the sections share: how a row is named, how a table is put together, and which cells a brief report details."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.text import shortened
from harness.analysis.cells.views import (
    NO_SCENARIO,
    Subject,
    featured,
    subjects,
)
from harness.analysis.report.table import Table
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import CellPhase, PhaseRow, Summary

Entries = Mapping[str, str | Number]

JOULES = "Joules (95%)"
_KEY_COLUMNS = ("Scenario", "Batch", "Phase")
_NO_BATCH = Number("–", None)
_FEW_CELLS = 6


def focus(summary: Summary) -> tuple[Summary, str]:
    """A summary cut to one scenario's smallest and largest batch if it has many cells, and a note that says so."""
    every = subjects(summary)
    if len(every) <= _FEW_CELLS:
        return summary, ""
    scenario = featured(every).scenario
    sizes = sorted((s.batch_size for s in every if s.scenario == scenario), key=lambda size: size or 0)
    kept = {(scenario, sizes[0]), (scenario, sizes[-1])}
    few = summary.copy()
    few["cells"] = [cell for cell in summary["cells"] if (cell["scenario"], cell["batch_size"]) in kept]
    few["phases"] = [row for row in summary["phases"] if (row["scenario"], row["batch_size"]) in kept]
    return few, f"Shows {len(kept)} of {len(every)} cells; report.html and --format json have them all."


def about(scenario: str | None, batch_size: int | None, phase: str | None = None) -> dict[str, str | Number]:
    """The first columns of a row."""
    entries: dict[str, str | Number] = {
        "Scenario": NO_SCENARIO if scenario is None else shortened(scenario, 200),
        "Batch": _NO_BATCH if batch_size is None else Number(str(batch_size), batch_size),
    }
    return entries if phase is None else entries | {"Phase": phase}


def about_row(row: PhaseRow) -> dict[str, str | Number]:
    return about(row["scenario"], row["batch_size"], row["phase"] + ("*" if row["inferred_kernels"] else ""))


def is_trifling(row: CellPhase | PhaseRow, subject: Subject) -> bool:
    """Whether this is an `other` row with under 1% of both the kernel time and the energy."""
    total_j = sum(one["energy_j"] or 0 for one in subject.phases)
    return row["phase"] == "other" and (row["share"] or 0) < 0.01 and (row["energy_j"] or 0) <= 0.01 * total_j


def is_inferred(row: CellPhase | PhaseRow) -> bool:
    return bool(row.get("inferred") or row.get("inferred_kernels"))


def time(row: CellPhase | PhaseRow) -> Number:
    """A cell's phase has its time in the timed pass; a trace's has the time that its steps spanned on the GPU."""
    if "time_ms" in row:
        return numbers.milliseconds(cast(CellPhase, row)["time_ms"])
    return numbers.nanoseconds(row["window_ns"])


def kernel_time(row: CellPhase | PhaseRow) -> Number:
    return numbers.marked(numbers.nanoseconds(row["kernel_ns"]), "~" * bool(row.get("estimated")))


def kernel_share(row: CellPhase | PhaseRow) -> Number:
    return numbers.marked(numbers.share(row["share"]), "~" * bool(row.get("estimated")))


def splits(subject: Subject) -> dict[str, list[tuple[Phase, Number]]]:
    """Time, kernel time and energy by phase. One that is unknown for some phase is left out: the rest is no whole."""
    quantities: dict[str, Callable[[CellPhase | PhaseRow], Number]] = {
        "Time": time,
        "Kernel time": kernel_time,
        "Energy": lambda row: doubted(row, numbers.plain(row["energy_j"], "J")),
    }
    found = {name: [(row["phase"], figure(row)) for row in subject.phases] for name, figure in quantities.items()}
    return {
        name: known
        for name, parts in found.items()
        if all(part.value is not None for phase, part in parts if phase != "other")
        and (known := [(phase, part) for phase, part in parts if part.value])
    }


def joules(row: Energy) -> Number:
    return doubted(row, numbers.interval(row["energy_j"], row["energy_low_j"], row["energy_high_j"]))


def doubted(row: Energy, figure: Number) -> Number:
    """A figure that rests on the row's joules, with the signs that `energy_signs` explains."""
    return numbers.marked(figure, after="?" * (row["resolved"] is False) + "!" * bool(row["throttled"]))


def energy_signs(rows: Sequence[Energy]) -> list[str]:
    """Notes for the signs that `doubted` puts on these rows."""
    known = [row for row in rows if row["energy_j"] is not None]
    notes = {
        "? The power sensor cannot resolve this figure.": any(r["resolved"] is False for r in known),
        "! The GPU was throttled.": any(row["throttled"] for row in known),
    }
    return [note for note, used in notes.items() if used]


def roofline_note(summary: Summary) -> str:
    rows = [row for subject in subjects(summary) for row in subject.phases]
    untraced = any(
        row["diagnosis"] and row["diagnosis"]["roofline"] and row["diagnosis"]["roofline"]["basis"] == "step"
        for row in rows
    )
    over = "the steps' whole time where there is no trace, which understates them" if untraced else "its busy time"
    return f"Rates are estimated from the model's config and the steps' token counts, per GPU, over {over}."


def tabulate(title: str, rows: Iterable[Entries], *notes: str, optional: Sequence[str] = ()) -> Table | None:
    """A table of rows that have the same keys, or None if it would say nothing.

    A column that is unknown throughout becomes a note, or goes unmentioned if it is `optional`.
    """
    records = list(rows)
    if not records:
        return None
    blank = (numbers.UNKNOWN, numbers.UNKNOWN.text, _NO_BATCH, NO_SCENARIO, "")
    columns = [name for name in records[0] if any(record[name] not in blank for record in records)]
    keys = len([name for name in columns[: len(_KEY_COLUMNS)] if name in _KEY_COLUMNS])
    if keys == len(columns):
        return None
    unknown = [name for name in records[0] if name not in (*columns, *_KEY_COLUMNS, *optional)]
    table = Table(title, columns, [[record[name] for name in columns] for record in records], keys=max(keys, 1))
    return table.noting(*notes, f"Unknown: {', '.join(unknown)}." if unknown else "")


def present(*tables: Table | None) -> list[Table]:
    return [table for table in tables if table and table.rows]
