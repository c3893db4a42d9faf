"""Sizes that are summed over an engine's workers."""

from collections.abc import Iterable

from harness.analysis.base.stats import total


def total_bytes(sizes: Iterable[int | None]) -> int | None:
    """Their `total`, as a whole number: unknown if any of them is."""
    summed = total(sizes)
    return None if summed is None else int(summed)
