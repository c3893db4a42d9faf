"""Each phase's step by operator: its time, its floor and what there is to gain."""

from harness.analysis.base import numbers
from harness.analysis.cells import views
from harness.analysis.report.common import Entries, about_row, tabulate
from harness.analysis.report.table import Table
from harness.analysis.schema.operators import OperatorRow
from harness.analysis.schema.summary import PhaseRow, Summary

_PER_STEP = "As traced, for one step on one GPU, the most to gain first."
_FLOOR = "The floor is the larger of FLOPs over peak and bytes over peak, both estimated."
_GAIN = "Gain is an upper bound: the time above the floor."
_HIDDEN = "A gain in brackets is none while the CPU is the limit."
_EXPERTS = "The experts' bytes depend on routing: their floor is for even routing, and their gain for the fewest bytes."
_BRIEF_OPERATORS = 8


def matched_rows(summary: Summary) -> list[PhaseRow]:
    """The rows whose products have operators. For the others, the kernel classes say as much."""
    return [row for row in views.measured_rows(summary) if any(one["step_ns"] for one in row["operators"])]


def sentences(summary: Summary) -> list[str]:
    steps = any(row["steps"] and row["kernel_ns"] > row["opaque_ns"] for row in summary["phases"])
    if matched_rows(summary) or not steps:
        return []
    unmatched = [notice["message"] for notice in summary["warnings"] if notice["code"] == "operators_unmatched"]
    return unmatched or ["The matrix products cannot be told apart without the model. Name it with --model."]


def table(summary: Summary, *, brief: bool) -> Table | None:
    rows = matched_rows(summary)
    shown = [(row, one) for row in rows for one in (_main(row) if brief else row["operators"])]
    return tabulate(
        "Operators",
        ({**about_row(row), **_entries(row, one, brief=brief)} for row, one in shown),
        f"{_PER_STEP} {_FLOOR} {_GAIN}",
        _HIDDEN if any(one["headroom_ns"] and not one["gain_ns"] for _, one in shown) else "",
        _EXPERTS if any(one["low_bytes"] for _, one in shown) else "",
        f"The {_BRIEF_OPERATORS} longest of each phase." if brief else "",
    )


def _main(row: PhaseRow) -> list[OperatorRow]:
    longest = sorted(row["operators"], key=lambda one: -one["kernel_ns"])[:_BRIEF_OPERATORS]
    return [one for one in row["operators"] if one in longest]


def _entries(row: PhaseRow, one: OperatorRow, *, brief: bool) -> Entries:
    gain = numbers.nanoseconds(one["step_headroom_ns"])
    entries: Entries = {
        "Operator": one["operator"],
        "Time": numbers.nanoseconds(one["step_ns"]),
        "Share": numbers.share(one["kernel_ns"] / max(row["kernel_ns"], 1)),
        "Floor": numbers.nanoseconds(one["step_floor_ns"]),
        "Of peak": numbers.share(one["roofline_share"]),
        "Bound": one["bound"] or numbers.UNKNOWN.text,
        "Gain": numbers.marked(gain, "(", ")") if one["headroom_ns"] and not one["gain_ns"] else gain,
    }
    if brief:
        return entries
    size = numbers.prefixed(one["step_bytes"], "B")
    if one["bytes"] and one["step_bytes"] and one["low_bytes"] and one["high_bytes"]:
        share = one["step_bytes"] / one["bytes"]
        low, high = (numbers.prefixed(end * share, "B").text for end in (one["low_bytes"], one["high_bytes"]))
        size = numbers.marked(size, after=f" ({low} to {high})")
    return {
        **entries,
        "FLOPs": numbers.prefixed(one["step_flops"] or None, "FLOP"),
        "Bytes": size,
        "Basis": one["basis"],
    }
