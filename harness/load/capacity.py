"""The search for the highest rate that meets the SLO."""

import math
from collections.abc import Mapping

FIRST_RATE = 4.0
_LOWEST_RATE = 0.1
_CLOSE_ENOUGH = 1.1
MOST_PROBES = 20


def next_rate(held: Mapping[float, bool]) -> float | None:
    """Given whether each rate so far held: double or halve until one holds and one does not, then bisect. None ends.

    A rate that held above one that did not was luck, and is ignored.
    """
    high = min((rate for rate, kept in held.items() if not kept), default=math.inf)
    low = max((rate for rate, kept in held.items() if kept and rate < high), default=0.0)
    if high == math.inf:
        return 2 * low or FIRST_RATE
    if not low:
        return high / 2 if high / 2 >= _LOWEST_RATE else None
    return float(f"{math.sqrt(low * high):.3g}") if high > _CLOSE_ENOUGH * low else None
