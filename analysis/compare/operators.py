"""Explains a change in kernel time by operator, which works where the two runs share no kernel's name."""

from harness.analysis.base import numbers
from harness.analysis.compare.change import figure_name, place, signed_time
from harness.analysis.schema.comparison import OperatorChange, PhaseChange
from harness.analysis.schema.operators import OperatorRow
from harness.analysis.schema.summary import PhaseRow

_MOST_UNKNOWN = 0.25  # of a phase's kernel time
_MOST_NAMED = 3
_WORTH_NAMING = 0.1  # of the largest difference


def operator_changes(a: PhaseRow, b: PhaseRow, a_divisor: float, b_divisor: float) -> list[OperatorChange]:
    """They add up to the phase's change. None if either run has few operators, or is a summary saved without them."""
    in_a, in_b = ({one["operator"]: one for one in row.get("operators", [])} for row in (a, b))
    if not all(_known(row) for row in (a, b)):
        return []
    changes = [_change(in_a.get(name), in_b.get(name), a_divisor, b_divisor) for name in {**in_a, **in_b}]
    return sorted(changes, key=lambda change: -abs(change["delta_ns"]))


def _known(row: PhaseRow) -> bool:
    operators = row.get("operators", [])
    unknown_ns = sum(one["kernel_ns"] for one in operators if one["operator"] == "unknown")
    return any(one["step_ns"] for one in operators) and unknown_ns <= _MOST_UNKNOWN * row["kernel_ns"]


def _change(a: OperatorRow | None, b: OperatorRow | None, a_divisor: float, b_divisor: float) -> OperatorChange:
    either = a or b
    assert either
    a_ns, b_ns = a["kernel_ns"] / a_divisor if a else 0.0, b["kernel_ns"] / b_divisor if b else 0.0
    return OperatorChange(
        operator=either["operator"],
        status="added" if a is None else "removed" if b is None else "both",
        a_ns=a_ns,
        b_ns=b_ns,
        delta_ns=b_ns - a_ns,
        a_kernels=a["kernels"] / a_divisor if a else 0.0,
        b_kernels=b["kernels"] / b_divisor if b else 0.0,
        a_roofline_share=a["roofline_share"] if a else None,
        b_roofline_share=b["roofline_share"] if b else None,
    )


def operator_explanation(phase: PhaseChange) -> str:
    """The operators that moved most in the direction of the whole."""
    total = phase["kernel_time"]
    delta_ns = (total["b"] or 0) - (total["a"] or 0)
    along = [one for one in phase["operators"] if one["delta_ns"] * delta_ns > 0]
    if not along:
        return ""
    first, *rest = (one for one in along[:_MOST_NAMED] if one["delta_ns"] / along[0]["delta_ns"] >= _WORTH_NAMING)
    shares = first["a_roofline_share"], first["b_roofline_share"]
    peak = " (from {} to {} of its peak)".format(*(numbers.share(one).text for one in shares)) if all(shares) else ""
    others = "".join(f", `{one['operator']}` for {signed_time(one['delta_ns'])}" for one in rest)
    return (
        f"Of the {signed_time(delta_ns)} of {figure_name(total)}{place(total)}, "
        f"`{first['operator']}` accounts for {signed_time(first['delta_ns'])}{peak}{others}."
    )
