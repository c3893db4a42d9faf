"""What is left to gain from each of a phase's operators, once the phase has its verdict."""

from collections.abc import Sequence

from harness.analysis.schema.diagnosis import Bound
from harness.analysis.schema.operators import OperatorRow


def with_gains(rows: Sequence[OperatorRow], bound: Bound | None) -> list[OperatorRow]:
    if bound == "host":  # a GPU that waits for the host would only wait longer
        return [{**row, "gain_ns": 0.0} if row["gain_ns"] else row for row in rows]
    return list(rows)
