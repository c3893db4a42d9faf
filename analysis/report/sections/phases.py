"""Prefill against decode: time, kernel time and energy."""

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.cells import views
from harness.analysis.report.sections import common, energy, traced
from harness.analysis.report.sections.common import JOULES, about, about_row, tabulate
from harness.analysis.report.table import Table
from harness.analysis.schema.summary import Cell, CellPhase, PhaseRow, Summary

_INFERRED = "* Some or all of this phase is inferred from timing, not read from a range around each launch."
_REASONS = {"no_range": "launched outside every phase range", "no_launch": "without a launch call in the trace"}
_STATUS = {"pending": "not run", "out_of_memory": "out of memory"}


def overview(summary: Summary, *, brief: bool) -> list[Table]:
    title = "Prefill and decode" if any(row["steps"] for row in summary["phases"]) else "Work outside any phase"
    main = _per_generation(summary, brief) if views.done_cells(summary) else _as_traced(summary, title)
    return common.present(main, _mixed_split(summary), _unfinished(summary))


def details(summary: Summary) -> list[Table]:
    return common.present(
        energy.power(summary, brief=False),
        _steps(summary),
        _as_traced(summary, "Phases in the traced pass") if views.done_cells(summary) else None,
        traced.activity(summary),
        traced.warm_ups(summary, brief=False),
    )


def _about_phase(cell: Cell, row: CellPhase) -> dict[str, str | Number]:
    return about(cell["scenario"], cell["batch_size"], row["phase"] + "*" * row["inferred"])


def _verdict(row: CellPhase | PhaseRow) -> str:
    return row["bound"] or ("" if row["phase"] == "other" else numbers.UNKNOWN.text)


def _per_generation(summary: Summary, brief: bool) -> Table | None:
    every = [(s.cell, row, s) for s in views.subjects(summary) if s.cell for row in s.cell["phases"]]
    pairs = [(cell, row) for cell, row, subject in every if not (brief and common.is_trifling(row, subject))]
    rows = [row for _, row in pairs]
    has_trace = any(row["kernel_ns"] is not None for row in rows)
    return tabulate(
        "Prefill and decode, per generation",
        (
            _about_phase(cell, row)
            | {
                "Time": "" if row["phase"] == "other" and row["time_ms"] is None else common.time(row),
                "Kernel time": common.kernel_time(row),
                "Share": common.kernel_share(row),
                JOULES: common.joules(row),
                "Bound": _verdict(row),
            }
            for cell, row in pairs
        ),
        "Time and joules are from the timed pass. Kernel time and each phase's share of it are from the traced pass."
        if has_trace
        else "From the timed pass. Kernel time needs --nsys and a GPU.",
        "~ Estimated: scaled up from a few traced steps. --trace-all measures them all."
        * any(row["estimated"] and row["kernel_ns"] is not None for row in rows),
        "Work outside the phases is not shown where it is under 1%." * (len(pairs) < len(every)),
        _INFERRED * any(row["inferred"] for row in rows),
        *common.energy_signs(rows),
        optional=() if has_trace else ("Kernel time", "Share"),
    )


def _as_traced(summary: Summary, title: str) -> Table | None:
    rows = views.measured_rows(summary)
    total, has_kernels = summary["total"], views.has_kernels(summary)
    return tabulate(
        title,
        (
            about_row(row)
            | {
                "Steps": numbers.count(row["steps"]),
                "Time": numbers.nanoseconds(row["window_ns"]) if row["steps"] else "",
                "Host time": numbers.nanoseconds(None if has_kernels else row["host_ns"]),
                "Kernel time": numbers.nanoseconds(row["kernel_ns"] if has_kernels else None),
                "Share": numbers.share(row["share"]),
                JOULES: common.joules(row),
                "Bound": _verdict(row),
            }
            for row in rows
        ),
        "As traced, summed over steps and GPUs, without warm-ups. Share is of the cell's kernel time.",
        "Time runs from each step's first to its last work on the GPU. Tracing lengthens it, so it is not the "
        "engine's latency." * any(row["window_ns"] for row in rows),
        f"The whole trace has {total['kernels']:,} kernels and {numbers.nanoseconds(total['kernel_ns']).text} of "
        "kernel time."
        if total and has_kernels
        else "",
        *_other_reasons(rows),
        _INFERRED * any(row["inferred_kernels"] for row in rows),
        *common.energy_signs(rows),
        optional=("Time", "Host time", "Bound"),
    )


def _other_reasons(rows: list[PhaseRow]) -> list[str]:
    counts = {reason: sum(row["reasons"].get(reason, 0) for row in rows) for reason in _REASONS}
    parts = [f"{n:,} kernel{'s' * (n > 1)} {_REASONS[reason]}" for reason, n in counts.items() if n]
    return [f"In other: {'; '.join(parts)}."] if parts else []


def _mixed_split(summary: Summary) -> Table | None:
    return tabulate(
        "Mixed steps, split by estimate",
        (
            about(subject.scenario, subject.batch_size)
            | {
                "Prefill kernel time": numbers.marked(numbers.nanoseconds(split["prefill_ns"]), "~"),
                "Decode kernel time": numbers.marked(numbers.nanoseconds(split["decode_ns"]), "~"),
                "Prefill joules": numbers.marked(numbers.plain(split["prefill_j"]), "~"),
                "Decode joules": numbers.marked(numbers.plain(split["decode_j"]), "~"),
            }
            for subject in views.subjects(summary)
            for row in subject.phases
            if (split := row["split"])
        ),
        "~ A mixed step serves both phases in the same kernels. These parts are not in the prefill and decode rows.",
    )


def _unfinished(summary: Summary) -> Table | None:
    return tabulate(
        "Cells without a result",
        (
            about(cell["scenario"], cell["batch_size"])
            | {"Status": _STATUS.get(cell["status"], cell["status"]), "Cause": cell["error"] or ""}
            for cell in summary["cells"]
            if cell["status"] != "done"
        ),
        optional=["Cause"],
    )


def _steps(summary: Summary) -> Table | None:
    return tabulate(
        "Steps and tokens, per generation",
        (
            _about_phase(cell, row)
            | {
                "Steps": numbers.count(row["steps"]),
                "Prefill tokens": numbers.count(row["prefill_tokens"]),
                "Decode tokens": numbers.count(row["decode_tokens"]),
                "Requests per step": numbers.count(row["step_batch_size"]),
                "Context tokens per step": numbers.count(row["context_tokens"]),
                "Traced / timed": numbers.ratio(row["tracing_slowdown"]),
            }
            for cell in views.done_cells(summary)
            for row in cell["phases"]
            if row["phase"] != "other"
        ),
        "From the timed pass.",
        optional=["Traced / timed"],
    )
