"""What is left to gain from each of a phase's operators, once the phase has its verdict."""

from collections.abc import Sequence

from harness.analysis.operators.fit import PROJECTIONS
from harness.analysis.schema.diagnosis import Bound
from harness.analysis.schema.operators import OperatorRow

_OVER_PEAK = 1.1  # the cache serves some reads, so a product may pass its floor a little


def with_gains(rows: Sequence[OperatorRow], bound: Bound | None) -> list[OperatorRow]:
    if _beats_floors(rows):
        return [{**row, "headroom_ns": None, "step_headroom_ns": None, "gain_ns": None} for row in rows]
    if bound == "host":  # a GPU that waits for the host would only wait longer
        return [{**row, "gain_ns": 0.0} if row["gain_ns"] else row for row in rows]
    return list(rows)


def _beats_floors(rows: Sequence[OperatorRow]) -> bool:
    """Then the model or the peaks are not as assumed."""
    products = [row for row in rows if row["operator"] in PROJECTIONS and row["floor_ns"]]
    floor_ns = sum(row["floor_ns"] or 0 for row in products)
    kernel_ns = sum(row["kernel_ns"] for row in products)
    return floor_ns > _OVER_PEAK * kernel_ns
