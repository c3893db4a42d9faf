"""What only a trace shows: the GPU's activity, the warm-ups, and where each cell lies."""

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.stats import known
from harness.analysis.cells import views
from harness.analysis.report import common
from harness.analysis.report.common import JOULES, about, about_row, tabulate
from harness.analysis.report.table import Table
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.summary import Summary


def activity(summary: Summary) -> Table | None:
    return tabulate(
        "GPU activity, as traced",
        (
            about_row(row)
            | {
                "Prefill tokens": numbers.count(row["prefill_tokens"]) if row["steps"] else "",
                "Decode tokens": numbers.count(row["decode_tokens"]) if row["steps"] else "",
                "Kernels": numbers.count(row["kernels"]),
                "Busy": numbers.nanoseconds(row["busy_ns"]),
                "Idle": numbers.nanoseconds(row["idle_ns"]) if row["steps"] else "",
                "Copies": numbers.count(row["copies"]),
                "Copy time": numbers.nanoseconds(row["copy_ns"]),
            }
            for row in views.measured_rows(summary)
            if row["kernels"] or row["copies"]
        ),
        "Summed over the traced steps. Idle is the time within steps with no kernel or copy; tracing adds to it.",
        optional=["Idle", "Prefill tokens", "Decode tokens"],
    )


def warm_ups(summary: Summary, *, brief: bool) -> Table | None:
    if brief and views.done_cells(summary):
        return None
    rows, has_kernels = [row for row in summary["phases"] if row["warmup"]], views.has_kernels(summary)
    return tabulate(
        "Warm-ups",
        (
            about_row(row)
            | {
                "Steps": numbers.count(row["steps"]),
                "Kernels": numbers.count(row["kernels"] if has_kernels else None),
                "Kernel time": numbers.nanoseconds(row["kernel_ns"] if has_kernels else None),
                JOULES: common.joules(row),
            }
            for row in rows
        ),
        "As traced. They count in the trace's total, and in no other table of phases.",
        *common.energy_signs(rows),
        optional=[JOULES],
    )


def spans(summary: Summary) -> Table | None:
    slowdowns = {CellId.of(cell): cell["tracing_slowdown"] for cell in summary["cells"]}
    rows = []
    for cell in views.traced_cells(summary):
        traced = known(view.traced for view in cell.phases)
        first_ns = min(known(row["first_ns"] for row in traced), default=None)
        last_ns = max(known(row["last_ns"] for row in traced), default=None)
        if first_ns is not None:
            span = {"From": _instant(first_ns), "To": _instant(last_ns)}
            rows.append(about(cell.id) | span | {"Traced / timed": numbers.ratio(slowdowns.get(cell.id))})
    return tabulate(
        "Where to look in Nsight",
        rows,
        "Seconds on the trace's timeline.",
        "Traced / timed is how many times longer the cell's steps took under tracing."
        if any(slowdowns.values())
        else "How much tracing slowed the work is unknown: that takes a timed pass of the same steps.",
        optional=["Traced / timed"],
    )


def _instant(time_ns: int | None) -> Number:
    return numbers.UNKNOWN if time_ns is None else Number(f"{time_ns / 1e9:.4f} s", time_ns)
