"""Watts and joules per token, by phase."""

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.cells import views
from harness.analysis.report import common
from harness.analysis.report.common import JOULES, about, tabulate
from harness.analysis.report.table import Table
from harness.analysis.schema.energy import Energy
from harness.analysis.schema.summary import Summary


def _figures(phase: str, row: Energy) -> dict[str, str | Number]:
    def figure(value: float | None) -> Number:
        return common.doubted(row, numbers.plain(value))

    return {
        "Joules above idle": figure(row["above_idle_j"]),
        "Mean W": figure(row["mean_w"]),
        "Peak W": figure(row["peak_w"]),
        "J/input token": figure(row["j_per_input_token"]) if phase in ("prefill", "all") else "",
        "J/output token": figure(row["j_per_output_token"]) if phase in ("decode", "all") else "",
    }


def power(summary: Summary, *, brief: bool) -> Table | None:
    timed = bool(views.done_cells(summary))
    rows = [
        (cell.id, name, row)
        for cell in views.cells(summary)
        for name, row in [*((view.phase, view.row) for view in cell.phases), ("all", cell.timed)]
        if row and row["energy_j"] is not None and not (brief and name == "other")
    ]
    return tabulate(
        "Energy and power",
        (
            about(cell, name) | ({} if brief else {JOULES: common.joules(row)}) | _figures(name, row)
            for cell, name, row in rows
        ),
        "Per generation, from the timed pass." if timed else "As traced, summed over steps.",
        *common.energy_signs([row for _, _, row in rows]),
    )
