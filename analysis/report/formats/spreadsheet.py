"""`summary.csv`: a row per cell of a run, with its phases side by side, or else a row per phase of the trace."""

import csv
import io
from collections.abc import Iterator, Sequence

from harness.analysis.base.text import guard_cell, printable
from harness.analysis.report.tidy import TABLES, Layout, Value
from harness.analysis.runfolder.records import PHASES
from harness.analysis.schema.summary import CellPhase, Summary


def render(summary: Summary) -> str:
    text = io.StringIO()
    layout = TABLES["phases"].layout
    rows = _cells(summary) if summary["cells"] else [list(layout.columns), *map(layout.values, summary["phases"])]
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _cells(summary: Summary) -> Iterator[Sequence[Value]]:
    """The columns are the same for every run, so that files can be joined end to end."""
    layout, of_phase = TABLES["cells"].layout, Layout((CellPhase,))
    kept = {name: at for at, name in enumerate(of_phase.columns) if not name.startswith(("phase", "diagnosis_"))}
    wanted = [(phase, name) for phase in PHASES for name in kept if phase == "mixed" or not name.startswith("split_")]
    yield [*layout.columns, *(f"{phase}_{name}" for phase, name in wanted)]
    for cell in summary["cells"]:
        found = {row["phase"]: of_phase.values(row) for row in cell["phases"]}
        yield [*layout.values(cell), *(found[phase][kept[name]] if phase in found else None for phase, name in wanted)]


def _as_text(value: Value) -> Value:
    if isinstance(value, bool):
        return str(value).lower()
    return guard_cell(printable(value)) if isinstance(value, str) else value
