"""What the host was doing while the GPU waited, and what the GPU's counters measured while it worked."""

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.cells import views
from harness.analysis.cells.views import PhaseView
from harness.analysis.report import common
from harness.analysis.report.common import about, estimate, tabulate
from harness.analysis.report.table import Table
from harness.analysis.runfolder.manifest import run_kind
from harness.analysis.schema.counters import Counters
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.trace import IDLE_CAUSES


def _per_step(view: PhaseView, amount: float | None) -> float | None:
    return None if amount is None else amount / (view.row["steps"] or 1)


def idle(summary: Summary) -> Table | None:
    return tabulate(
        "What the CPU does while the GPU waits",
        (
            about(view.cell, view.phase)
            | {
                cause.replace("_", " ").capitalize(): numbers.nanoseconds(_per_step(view, times.get(cause, 0)))
                for cause in IDLE_CAUSES
            }
            for view in views.phases(views.cells(summary))
            if view.row["steps"]
            if (times := {row["cause"]: row["idle_ns"] for row in view.row["idle_causes"] or []})
        ),
        "Per step, summed over GPUs.",
        "The trace's causes, cut down to the timed pass's idle time."
        if views.done_cells(summary)
        else "As traced. Tracing slows every launch, and a graph's most.",
        "Between steps includes any time in which the server had no request."
        if run_kind(summary["run"]) == "load"
        else "",
    )


def _size(size_bytes: float | None) -> Number:
    return numbers.prefixed(size_bytes, "B")


def _activity(counters: Counters) -> common.Entries:
    return {
        "DRAM active": numbers.share(counters["dram_active"]),
        "Tensor active": numbers.share(counters["tensor_active"]),
        "SMs active": numbers.share(counters["sm_active"]),
    }


def counters(summary: Summary) -> Table | None:
    return tabulate(
        "Measured by the GPU's counters",
        (
            about(view.cell, view.phase)
            | {
                "Read": _size(_per_step(view, measured["dram_read_bytes"])),
                "Written": _size(_per_step(view, measured["dram_write_bytes"])),
                "Least bytes": estimate(_size(view.rates["bytes_per_step"] if view.rates else None)),
                **_activity(measured),
                "Compute used": estimate(numbers.share(view.rates["compute_share"] if view.rates else None)),
            }
            for view in views.phases(views.cells(summary))
            if (measured := view.row["counters"])
        ),
        "Bytes are per step, and in all for `other`. Activity is a share of the peak while the GPU is busy.",
        "~ The estimate from the model, for comparison.",
    )


def operator_counters(summary: Summary) -> Table | None:
    return tabulate(
        "Counters of the operators with long kernels",
        (
            about(view.cell, view.phase)
            | {
                "Operator": row["operator"],
                "Read": _size(_per_step(view, measured["dram_read_bytes"])),
                "Written": _size(_per_step(view, measured["dram_write_bytes"])),
                "Least bytes": estimate(_size(_per_step(view, row["bytes"]))),
                **_activity(measured),
            }
            for view in views.phases(views.cells(summary))
            for row in view.row["operators"] or []
            if (measured := row["counters"])
        ),
        "Per step. Only operators whose kernels last ten samples or more. ~ The estimate from the model.",
    )
