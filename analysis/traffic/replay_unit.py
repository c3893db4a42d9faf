"""The unit of a replay's times. Tools write seconds and milliseconds under the same names, so the values count too."""

import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.analysis.base.errors import UsageError

TimeUnit = Literal["s", "ms", "us", "ns"]
Origin = Literal[
    "mooncake", "aiperf", "bailian", "burstgpt", "other"
]  # whose names a file has. GuideLLM has Mooncake's.

UNITS_S: dict[TimeUnit, float] = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPELLINGS: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "[uµμ]s|usecs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanos|nanoseconds?",
}
# After a mark or as a capital, so that `timestamps` names no unit.
_NAME_WITH_UNIT = {
    unit: re.compile(rf"(.*[A-Za-z])(?:[\W_]+|(?<=[a-z])(?=[A-Z]))(?i:{spellings})\W*")
    for unit, spellings in _SPELLINGS.items()
}
_LONGEST_NAME = 60
_UNIX_S = (1.42e9, 2.21e9)  # the years 2015 to 2039
_SPREADSHEET_DAYS = (42_005, 51_136)  # the same years, as a spreadsheet counts a date
# Gaps between requests, in the file's own unit.
_TOO_SHORT_FOR_MS = 2  # over 500 requests a second
_TOO_LONG_FOR_S = 100
_TOO_LONG_FOR_MS = 100_000
_USUAL_FOR_MS = 10  # the least, where only hash_ids speak for ms
_ROUND_MS, _HALF_SECOND_MS, _SECOND_MS, _HOUR_MS, _MINUTE_S = 50, 500, 1000, 3_600_000, 60


@dataclass(frozen=True)
class TimeClues:
    times: Sequence[float]  # the first rows', sorted
    named: TimeUnit | None  # by their column
    origin: Origin
    has_blocks: bool  # hash_ids
    has_points: bool  # some are written as 2.0 or 2.5
    may_have_more: bool  # rows than these

    @property
    def span(self) -> float:
        return self.times[-1] - self.times[0]

    def lie_within(self, bounds: tuple[float, float], scale: float = 1.0) -> bool:
        return bounds[0] <= self.times[0] * scale and self.times[-1] * scale <= bounds[1]


def split_unit(name: str) -> tuple[str, TimeUnit | None]:
    """A column's name without the unit that ends it, and that unit."""
    for unit, pattern in _NAME_WITH_UNIT.items():
        if len(name) <= _LONGEST_NAME and (found := pattern.fullmatch(name)):
            return found[1], unit
    return name, None


def is_unix_time(number: float) -> bool:
    return any(_UNIX_S[0] <= number * unit_s <= _UNIX_S[1] for unit_s in UNITS_S.values())


def settled_unit(clues: TimeClues, path: Path) -> TimeUnit | None:
    """None if no unit would make a difference. Raises if the file leaves it open."""
    unix = next((unit for unit, unit_s in UNITS_S.items() if clues.lie_within(_UNIX_S, unit_s)), None)
    if clues.named and unix and clues.named != unix:
        raise _ask(clues, path, f"are in {clues.named} by their column's name, but look like Unix time in {unix}")
    if unit := clues.named or unix:
        return unit
    if not clues.span and clues.may_have_more:
        raise _ask(clues, path, "are all equal at its start")
    if not clues.span:
        return None
    if _may_be_days(clues):
        raise _ask(clues, path, "may be dates that a spreadsheet saved as days", "If so, format them as dates. ")
    if unit := _by_custom(clues):
        return unit
    raise _ask(clues, path, "name no unit, and their values leave it open")


def _may_be_days(clues: TimeClues) -> bool:
    return clues.origin == "other" and clues.lie_within(_SPREADSHEET_DAYS) and clues.span < 31


def _by_custom(clues: TimeClues) -> TimeUnit | None:
    """What the tools with these names write, where the pace of the requests does not speak against it."""
    are_whole = all(time.is_integer() for time in clues.times)
    mean_gap = clues.span / (len(clues.times) - 1)
    gaps = [after - before for before, after in itertools.pairwise(clues.times) if after > before]
    usual_gap = statistics.median_low(gaps)
    if clues.origin == "burstgpt":
        return "s"
    if clues.origin == "aiperf":
        return "ms"
    if clues.origin == "bailian":
        return None if are_whole and usual_gap >= _TOO_LONG_FOR_S else "s"
    if not are_whole:  # AIPerf writes milliseconds with fractions, in Mooncake's layout
        return "s" if mean_gap < _TOO_SHORT_FOR_MS and not clues.has_blocks else None
    if clues.origin != "mooncake" or usual_gap >= _TOO_LONG_FOR_MS:
        return None
    if clues.has_blocks:
        makes_a_load = mean_gap >= 1 and clues.span >= _SECOND_MS
        return "ms" if mean_gap >= _USUAL_FOR_MS or makes_a_load else None
    if usual_gap >= 10 * _SECOND_MS and clues.span > _HOUR_MS:  # as likely microseconds
        return None
    return "ms" if mean_gap >= _TOO_SHORT_FOR_MS and _are_gaps_of_ms(gaps, usual_gap, clues.has_points) else None


def _are_gaps_of_ms(gaps: Sequence[float], usual_gap: float, has_points: bool) -> bool:
    """For whole numbers under the names that Mooncake and GuideLLM share. GuideLLM writes its seconds as 2.0."""

    def all_multiples_of(step: int) -> bool:
        return not any(gap % step for gap in gaps)

    if all_multiples_of(_MINUTE_S) and not all_multiples_of(_HALF_SECOND_MS):
        return False
    if has_points:
        return usual_gap >= _SECOND_MS
    return usual_gap >= _TOO_LONG_FOR_S or all_multiples_of(_ROUND_MS)


def _ask(clues: TimeClues, path: Path, doubt: str, first_remedy: str = "") -> UsageError:
    return UsageError(
        f"The times in {path} {doubt}: {len(clues.times):,} requests run from {clues.times[0]:.15g} to "
        f"{clues.times[-1]:.15g}.",
        f"{first_remedy}Add --time-unit s, ms, us or ns.",
    )
