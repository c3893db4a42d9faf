"""Prefill against decode: time, kernel time and energy."""

from collections.abc import Sequence
from typing import cast

from harness.analysis.report import numbers
from harness.analysis.report.sections import common
from harness.analysis.report.sections.common import about, about_row, tabulate
from harness.analysis.report.table import Number, Table
from harness.analysis.summary import Cell, CellPhase, PhaseRow, Summary

_JOULES = "Joules (95%)"
_INFERRED = "* Some or all of this phase is inferred from timing, not read from a range around each launch."
_REASONS = {"no_range": "launched outside every phase range", "no_launch": "without a launch call in the trace"}
_STATUS = {"pending": "not run", "out_of_memory": "out of memory"}


def overview(summary: Summary) -> list[Table]:
    main = _per_generation(summary) if common.done_cells(summary) else _as_traced(summary, "Prefill and decode")
    return common.present(main, _mixed_split(summary), _unfinished(summary))


def details(summary: Summary) -> list[Table]:
    traced = _as_traced(summary, "Phases in the traced pass") if common.done_cells(summary) else None
    warm = warm_ups(summary, brief=False)
    return common.present(energy(summary, brief=False), _steps(summary), traced, activity(summary), warm)


def _about_phase(cell: Cell, row: CellPhase) -> dict[str, str | Number]:
    return about(cell["scenario"], cell["batch_size"], row["phase"] + "*" * row["inferred"])


def _verdict(row: CellPhase | PhaseRow) -> str:
    return row["bound"] or ("" if row["phase"] == "other" else numbers.UNKNOWN.text)


def _per_generation(summary: Summary) -> Table | None:
    pairs = [(cell, row) for cell in common.done_cells(summary) for row in cell["phases"]]
    rows = [row for _, row in pairs]
    traced = any(row["kernel_ns"] is not None for row in rows)
    return tabulate(
        "Prefill and decode, per generation",
        (
            _about_phase(cell, row)
            | {
                "Time": numbers.milliseconds(row["time_ms"]),
                "Kernel time": common.kernel_time(row),
                "Share": common.kernel_share(row),
                _JOULES: common.joules(row),
                "Bound": _verdict(row),
            }
            for cell, row in pairs
        ),
        "Time and joules are from the timed pass. Kernel time and each phase's share of it are from the traced pass."
        if traced
        else "From the timed pass. Kernel time needs --nsys and a GPU.",
        "~ Estimated: scaled up from a few traced steps. --trace-all measures them all."
        * any(row["estimated"] and row["kernel_ns"] is not None for row in rows),
        _INFERRED * any(row["inferred"] for row in rows),
        *common.energy_signs(rows),
        optional=() if traced else ("Kernel time", "Share"),
    )


def _as_traced(summary: Summary, title: str) -> Table | None:
    rows = common.measured_rows(summary)
    total = summary["total"]
    return tabulate(
        title,
        (
            about_row(row)
            | {
                "Steps": numbers.count(row["steps"]),
                "Time": numbers.nanoseconds(row["window_ns"]) if row["steps"] else "",
                "Kernel time": numbers.nanoseconds(row["kernel_ns"]),
                "Share": numbers.share(row["share"]),
                _JOULES: common.joules(row),
                "Bound": _verdict(row),
            }
            for row in rows
        ),
        "As traced, summed over steps and GPUs, without warm-ups. Time runs from each step's first to its last work "
        "on the GPU; tracing lengthens it, so it is not the engine's latency. Share is of the cell's kernel time.",
        f"The whole trace has {total['kernels']:,} kernels and {numbers.nanoseconds(total['kernel_ns']).text} of "
        "kernel time."
        if total and total["kernels"]
        else "",
        *_other_reasons(rows),
        _INFERRED * any(row["inferred_kernels"] for row in rows),
        *common.energy_signs(rows),
        optional=("Time", "Bound"),
    )


def _other_reasons(rows: list[PhaseRow]) -> list[str]:
    counts = {reason: sum(row["reasons"].get(reason, 0) for row in rows) for reason in _REASONS}
    parts = [f"{kernels:,} kernels {_REASONS[reason]}" for reason, kernels in counts.items() if kernels]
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
            for subject in common.subjects(summary)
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


def energy(summary: Summary, *, brief: bool) -> Table | None:
    timed = bool(common.done_cells(summary))
    rows = [
        (subject, name, row)
        for subject in common.subjects(summary)
        for name, row in [*((row["phase"], row) for row in subject.phases), ("all", subject.cell)]
        if row and row["energy_j"] is not None
    ]
    return tabulate(
        "Energy and power",
        (
            about(subject.scenario, subject.batch_size, name)
            | ({} if brief else {_JOULES: common.joules(row)})
            | {
                "Joules above idle": numbers.plain(row["above_idle_j"]),
                "Mean W": numbers.plain(row["mean_w"]),
                "Peak W": numbers.plain(row["peak_w"]),
                "J/input token": numbers.plain(row["j_per_input_token"]) if name in ("prefill", "all") else "",
                "J/output token": numbers.plain(row["j_per_output_token"]) if name in ("decode", "all") else "",
            }
            for subject, name, row in rows
        ),
        "Per generation, from the timed pass." if timed else "As traced, summed over steps.",
        *([] if brief else common.energy_signs([row for _, _, row in rows])),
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
            for cell in common.done_cells(summary)
            for row in cell["phases"]
            if row["phase"] != "other"
        ),
        "From the timed pass.",
        optional=["Traced / timed"],
    )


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
            for row in common.measured_rows(summary)
            if row["kernels"] or row["copies"]
        ),
        "Summed over the traced steps. Idle is the time within steps with no kernel or copy; tracing adds to it.",
        optional=["Idle"],
    )


def warm_ups(summary: Summary, *, brief: bool) -> Table | None:
    if brief and common.done_cells(summary):
        return None
    rows = [row for row in summary["phases"] if row["warmup"]]
    return tabulate(
        "Warm-ups",
        (
            about_row(row)
            | {
                "Steps": numbers.count(row["steps"]),
                "Kernels": numbers.count(row["kernels"]),
                "Kernel time": numbers.nanoseconds(row["kernel_ns"]),
                _JOULES: common.joules(row),
            }
            for row in rows
        ),
        "As traced. They count in the trace's total, and in no other table of phases.",
        *common.energy_signs(rows),
        optional=[_JOULES],
    )


def spans(summary: Summary) -> Table | None:
    slowdowns = {(cell["scenario"], cell["batch_size"]): cell["tracing_slowdown"] for cell in summary["cells"]}
    rows = []
    for subject in common.traced_subjects(summary):
        traced = cast(Sequence[PhaseRow], subject.phases)
        first_ns = min((row["first_ns"] for row in traced if row["first_ns"] is not None), default=None)
        last_ns = max((row["last_ns"] for row in traced if row["last_ns"] is not None), default=None)
        slowdown = slowdowns.get((subject.scenario or "", subject.batch_size or 0))
        rows.append(
            about(subject.scenario, subject.batch_size)
            | {"From": _instant(first_ns), "To": _instant(last_ns), "Traced / timed": numbers.ratio(slowdown)}
        )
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
