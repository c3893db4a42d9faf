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


def share_between(low: float | None, high: float | None) -> Number:
    """Rounded outwards, as in 94.2–97.5%."""
    if low is None or high is None or low == high:
        return numbers.share(low)
    ends = math.floor(round(1000 * low, 6)) / 10, math.ceil(round(1000 * high, 6)) / 10
    return Number(f"{ends[0]:g}–{ends[1]:g}%", (low + high) / 2)
