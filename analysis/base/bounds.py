"""Figures that are known only to lie between two ends, as people read them."""

import math
from collections.abc import Mapping
from typing import Any

from harness.analysis.base import numbers
from harness.analysis.base.numbers import UNKNOWN, Number


def between(low: float, high: float | None, unit: str = "") -> Number:
    """A bucket's ends, with their own digits: 100–250 ms, ≤10 ms or >60,000 ms."""
    if high is None:
        return Number(f">{low:,.10g} {unit}".rstrip(), low)
    text = f"{low:,.10g}–{high:,.10g}" if low else f"≤{high:,.10g}"
    return Number(f"{text} {unit}".rstrip(), (low + high) / 2)


def in_bucket(stats: Mapping[str, Any] | None, rank: str, unit: str = "") -> Number:
    """The median, p90 or p99 of a histogram."""
    return between(stats[f"{rank}_low"], stats[f"{rank}_high"], unit) if stats else UNKNOWN


def share_between(low: float | None, high: float | None, limit: float | None = None) -> Number:
    """Rounded outwards, as in 94.2–97.5%, but never across the limit."""
    if low is None or high is None or low == high:
        return numbers.share_against(low, limit)
    for scale in (10**decimals for decimals in range(1, 8)):
        ends = math.floor(round(100 * scale * low, 6)) / scale, math.ceil(round(100 * scale * high, 6)) / scale
        if limit is None or [numbers.reaches(end, limit) for end in ends] == [low >= limit, high >= limit]:
            break
    return Number(f"{ends[0]:.10g}–{ends[1]:.10g}%", (low + high) / 2)
