"""What each engine says about how its settings depend on each other."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from harness.analysis.runfolder.command import EngineCommand, Settings

Release = tuple[int, ...]  # empty where it is unknown


class MergeRules(NamedTuple):
    # From what is wanted, what the user has given, what the engine chose, and its release: the changes that it takes.
    # What the others depend on comes first.
    reconciled: Callable[[Settings, Settings, Settings, Release], Settings]
    # The file that must be changed by hand, or that may hold settings which these would erase or clash with.
    unseen_source: Callable[[Settings, EngineCommand], str | None]
    entangled: frozenset[str]  # the arguments that can clash with others


def sizes_up_to(largest: int, own: Iterable[int | None]) -> list[int]:
    """A step is padded to the next size, so each added one is at most half as large again as the one before."""
    kept = {size for size in own if size and size <= largest}
    steps = {factor << shift for factor in (2, 3) for shift in range(largest.bit_length())}
    return sorted({*kept, *(size for size in steps if max(kept, default=0) < size < largest), largest})
