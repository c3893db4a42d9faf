"""Percentiles with intervals that assume no distribution: each bound is itself one of the values, chosen by rank."""

import math
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.stats import Z95, student_95
from harness.analysis.powerlog.model import Floats
from harness.analysis.schema.serving import STRETCHES, Percentiles

SHARES = {"median": 0.5, "p90": 0.9, "p99": 0.99}
# With fewer values, the interval of the 99th percentile reaches past the largest.
FEWEST_FOR_P99 = math.ceil(Z95**2 * 0.99 / 0.01)


def over_arrivals(values: Floats) -> Percentiles | None:
    """Of values in order of arrival. Slow requests come in runs, so the scatter between stretches widens a bound."""
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    ordered = np.sort(values)

    def margin(share: float, value: float) -> float:
        if len(values) < 2 * STRETCHES:
            return 0
        below = [np.mean(batch <= value) for batch in np.array_split(values, STRETCHES)]
        return student_95(STRETCHES - 1) * float(np.std(below, ddof=1)) / math.sqrt(STRETCHES)

    return _describe(ordered, np.arange(1, len(values) + 1), float(values.mean()), len(values), margin)


def between_tokens(chunks: Iterable[NDArray[np.void]], requests: int) -> Percentiles | None:
    """Each piece's gap, divided over its tokens. A step delays many alike, so only `requests` count as independent."""
    tokens: NDArray[np.number] = np.empty(0)
    gaps_us, total_us = np.empty(0, np.uint32), 0
    for batch in chunks:
        total_us += int(batch["gap_us"].sum(dtype=np.int64))
        each_us = np.rint(batch["gap_us"] / np.maximum(batch["tokens"], 1)).astype(np.uint32)
        before_us, gaps_us = gaps_us, np.union1d(gaps_us, each_us)
        tokens = np.bincount(np.searchsorted(gaps_us, before_us), tokens, len(gaps_us))
        tokens = tokens + np.bincount(np.searchsorted(gaps_us, each_us), batch["tokens"], len(gaps_us))
    if not tokens.sum():
        return None
    return _describe(gaps_us / 1e3, np.cumsum(tokens), total_us / 1e3 / tokens.sum(), requests, lambda *_: 0)


def _describe(
    ordered: Floats,
    ranks: NDArray[np.number],
    mean: float,
    independent: int,
    least_margin: Callable[[float, float], float],
) -> Percentiles:
    """`ranks` counts the values up to and including each of `ordered`."""
    n = int(ranks[-1])

    def at(position: int) -> float:
        return float(ordered[np.searchsorted(ranks, position, side="right")])

    found: dict[str, float | None] = {"n": n, "mean": mean}
    for name, share in SHARES.items():
        position = share * (n - 1)
        below, above = at(math.floor(position)), at(math.ceil(position))
        found[name] = value = below + (above - below) * (position % 1)
        margin = max(Z95 * math.sqrt(share * (1 - share) / max(independent, 1)), least_margin(share, value))
        found[f"{name}_low"] = at(math.floor((share - margin) * (n - 1))) if share >= margin else None
        found[f"{name}_high"] = at(math.ceil((share + margin) * (n - 1))) if share + margin <= 1 else None
    return cast(Percentiles, found | {"max": float(ordered[-1])})
