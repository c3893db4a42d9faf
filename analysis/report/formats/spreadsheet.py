"""`summary.csv`: a row per load, or per cell with its phases side by side, or else per phase of the trace."""

import csv
import io
from collections.abc import Iterator
from typing import Literal

from harness.analysis.base.text import guard_cell, printable
from harness.analysis.report.tidy import TABLES, Value
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.runfolder.records import PHASES
from harness.analysis.schema.summary import Summary


def render(summary: Summary) -> str:
    text = io.StringIO()
    if summary["cells"]:
        rows = list(_cells(summary))
    elif run_kind(summary["run"]) == "load":
        rows = _plain("loads", summary)
    else:
        rows = _plain("phases", summary)
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _plain(name: Literal["loads", "phases"], summary: Summary) -> list[list[Value]]:
    return [list(TABLES[name].columns), *map(TABLES[name].values, summary[name])]


def _cells(summary: Summary) -> Iterator[list[Value]]:
    """The columns are the same for every run, so that files can be joined end to end."""
    table, of_phase = TABLES["cells"], TABLES["cell_phases"]
    left_out = ("scenario", "batch_size", "phase", "diagnosis_")
    kept = {name: at for at, name in enumerate(of_phase.columns) if not name.startswith(left_out)}
    wanted = [(phase, name) for phase in PHASES for name in kept if phase == "mixed" or not name.startswith("split_")]
    yield [*table.columns, *(f"{phase}_{name}" for phase, name in wanted)]
    for cell in summary["cells"]:
        found = {row["phase"]: of_phase.values(row) for row in cell["phases"]}
        yield [*table.values(cell), *(found[phase][kept[name]] if phase in found else None for phase, name in wanted)]


def _as_text(value: Value) -> Value:
    if isinstance(value, bool):
        return str(value).lower()
    return guard_cell(printable(value)) if isinstance(value, str) else value
