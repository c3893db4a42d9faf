"""The search for the highest rate that meets the SLO."""

import math

from harness.analysis.serving.capacity import RateOutcome, capacity

FIRST_RATE = 4.0
_LOWEST_RATE = 0.1
_CLOSE_ENOUGH = 1.1
MOST_PROBES = 20


def bracket(outcomes: list[RateOutcome]) -> tuple[float | None, float | None]:
    """The capacity so far, and the next rate tried above it, which missed the SLO or was too much for the client."""
    low = capacity(outcomes)["rate"]
    high = min((each.rate for each in outcomes if each.rate > (low or 0)), default=None)
    return low, high


def next_rate(outcomes: list[RateOutcome]) -> float | None:
    """Double or halve until one rate meets the SLO and one does not, then bisect. None ends the search."""
    low, high = bracket(outcomes)
    if high is None:
        return 2 * low if low else FIRST_RATE
    if low is None:
        return high / 2 if high / 2 >= _LOWEST_RATE else None
    if high <= _CLOSE_ENOUGH * low:
        return None
    return float(f"{math.sqrt(low * high):.3g}")
