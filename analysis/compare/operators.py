"""Splits a change in a phase's kernel time by operator, which works where the two runs share no kernel's name."""

from dataclasses import dataclass

from harness.analysis.compare.change import part_status
from harness.analysis.compare.samples import ScaledRow
from harness.analysis.schema.comparison import OperatorChange
from harness.analysis.schema.operators import Operator
from harness.analysis.schema.summary import PhaseRow

_MOST_UNKNOWN = 0.25  # of a phase's kernel time


@dataclass(frozen=True)
class _OperatorInRun:
    """Per GPU and per the phase's `per`."""

    time_ns: float
    kernels: float
    roofline_share: float | None


_ABSENT = _OperatorInRun(0.0, 0.0, None)


def operator_changes(a: ScaledRow, b: ScaledRow) -> list[OperatorChange]:
    """They add up to the phase's change. There are none unless most of the operators are known in both runs."""
    if not _mostly_known(a.row) or not _mostly_known(b.row):
        return []
    in_a, in_b = _operators(a), _operators(b)
    changes = [_change(operator, in_a.get(operator), in_b.get(operator)) for operator in in_a | in_b]
    return sorted(changes, key=lambda change: -abs(change["delta_ns"]))


def _mostly_known(row: PhaseRow) -> bool:
    if not any(one["step_ns"] for one in row["operators"]):
        return False
    unknown_ns = sum(one["kernel_ns"] for one in row["operators"] if one["operator"] == "unknown")
    return unknown_ns <= _MOST_UNKNOWN * row["kernel_ns"]


def _operators(side: ScaledRow) -> dict[Operator, _OperatorInRun]:
    operators = {}
    for row in side.row["operators"]:
        time_ns, kernels = row["kernel_ns"] / side.divisor, row["kernels"] / side.divisor
        operators[row["operator"]] = _OperatorInRun(time_ns, kernels, row["roofline_share"])
    return operators


def _change(operator: Operator, a: _OperatorInRun | None, b: _OperatorInRun | None) -> OperatorChange:
    status = part_status(in_a=a is not None, in_b=b is not None)
    a, b = a or _ABSENT, b or _ABSENT
    return OperatorChange(
        operator=operator,
        status=status,
        a_ns=a.time_ns,
        b_ns=b.time_ns,
        delta_ns=b.time_ns - a.time_ns,
        a_kernels=a.kernels,
        b_kernels=b.kernels,
        a_roofline_share=a.roofline_share,
        b_roofline_share=b.roofline_share,
    )
