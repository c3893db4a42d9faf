"""Says whose time each moment is: a phase's, a gap's, or that of other work."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.powerlog.model import Floats

Indexes = NDArray[np.int64]

# The kinds of time, each with a power of its own. The first five are the cell's: its phases, in PHASES' order, and its
# gaps that are shorter and longer than a reading. The others are gaps between its repeats, other cells' steps, and the
# time before and after it.
PREFILL, DECODE, MIXED, PAUSE, REST, BETWEEN, FOREIGN, BEFORE, AFTER = range(9)
KINDS = 9
# Results are for each of PHASES and then for the cell's total. This matrix sums kinds of time into them.
OTHER, TOTAL = 3, 4
RESULTS = np.zeros((KINDS, TOTAL + 1))
RESULTS[range(BETWEEN), [PREFILL, DECODE, MIXED, OTHER, OTHER]] = RESULTS[:BETWEEN, TOTAL] = 1
SETTLING_S = 0.005  # this far into a gap the board may not be down to idle, and no sensor shows whether it is


@dataclass(frozen=True)
class Intervals:
    start_s: Floats
    end_s: Floats
    cell: Indexes


@dataclass(frozen=True)
class Schedule:
    """Time as one cell sees it."""

    edges_s: Floats
    shares: Floats  # of each kind in the stretch between two edges
    elapsed_s: Floats  # of each kind up to each edge
    own_s: Floats  # (start, end) of each unbroken stretch of the cell's time
    pauses_s: Floats  # the time of each stretch that is part of a pause, and that pause's whole length

    def early_in_pauses(self, within_s: float) -> float:
        """The share of the pauses' time that is this near to their start."""
        time_s, length_s = self.pauses_s
        return float(time_s @ (within_s / np.maximum(length_s, within_s)) / (time_s.sum() or 1))

    def until(self, time_s: Floats) -> Floats:
        """The seconds of each kind up to these times, along a new last axis."""
        time_s = np.clip(time_s, self.edges_s[0], self.edges_s[-1])
        at = np.minimum(np.searchsorted(self.edges_s, time_s, "right"), len(self.shares)) - 1
        elapsed: Floats = self.elapsed_s.take(at, axis=0)
        elapsed += self.shares.take(at, axis=0) * (time_s - self.edges_s[at])[..., None]
        return elapsed

    def between(self, start_s: Floats, end_s: Floats) -> Floats:
        return self.until(end_s) - self.until(start_s)


class StepTimes:
    """Steps' windows and cells' spans, cut at every edge.

    Overlapping windows share their time equally. Time in no window goes to the span that opened last.
    """

    def __init__(self, windows: Intervals, phases: Indexes, spans: Intervals) -> None:
        ends_s = [np.maximum(part.start_s, part.end_s) for part in (windows, spans)]
        self.edges_s = np.unique(np.concatenate([windows.start_s, spans.start_s, *ends_s]))
        self._first, self._last = np.searchsorted(self.edges_s, [windows.start_s, ends_s[0]])
        self._cells, self._phases = windows.cell, phases
        self.open_windows = _open(self._first, self._last, len(self.edges_s) - 1)
        idle = self.open_windows == 0
        self._owner = np.full(len(idle), -1)
        first, last = np.searchsorted(self.edges_s, [spans.start_s, ends_s[1]])
        for span in np.lexsort((-last, first)):
            self._owner[first[span] : last[span]] = spans.cell[span]
        self._owner[~idle] = -1
        gap = np.cumsum(~idle)
        self._gap_s = np.bincount(gap, np.diff(self.edges_s) * idle)[gap]  # the whole gap that a stretch is part of

    def schedule(self, cells: Sequence[int], margin_s: float, reading_s: float) -> Schedule | None:
        """The time of these cells as one, and `margin_s` on both sides. None if they have no time at all."""
        owned = np.isin(self._owner, cells)
        windows = np.flatnonzero(np.isin(self._cells, cells) & (self._last > self._first))
        touched = np.concatenate([self._first[windows], self._last[windows] - 1, np.flatnonzero(owned)])
        if not len(touched):
            return None
        first, last = touched.min(), touched.max() + 1
        low = np.searchsorted(self.edges_s, self.edges_s[first] - margin_s)
        high = np.searchsorted(self.edges_s, self.edges_s[last] + margin_s, "right") - 1
        shares = np.zeros((high - low + 2, KINDS))
        shares[0, BEFORE] = shares[-1, AFTER] = 1
        inner, running, at = shares[1:-1], self.open_windows[low:high], np.arange(low, high)
        for phase in (PREFILL, DECODE, MIXED):
            own = windows[self._phases[windows] == phase]
            inner[:, phase] = _open(self._first[own] - low, self._last[own] - low, len(at)) / np.maximum(running, 1)
        mine, gap_s = owned[low:high], self._gap_s[low:high]
        left = np.select(
            [running > 0, mine & (gap_s < max(reading_s, SETTLING_S)), mine, at < first, at >= last],
            [FOREIGN, PAUSE, REST, BEFORE, AFTER],
            BETWEEN,
        )
        inner[at - low, left] = np.round(1 - inner.sum(axis=1), 9)
        edges_s = self.edges_s[low : high + 1]
        pauses_s = np.array([np.diff(edges_s), gap_s])[:, inner[:, PAUSE] > 0]
        edges_s = np.concatenate([[edges_s[0] - margin_s], edges_s, [edges_s[-1] + margin_s]])
        elapsed_s = np.vstack([np.zeros(KINDS), np.cumsum(shares * np.diff(edges_s)[:, None], axis=0)])
        turns = np.flatnonzero(np.diff(shares[:, :BETWEEN].any(axis=1))) + 1
        return Schedule(edges_s, shares, elapsed_s, edges_s[turns].reshape(-1, 2), pauses_s)


def _open(first: Indexes, last: Indexes, stretches: int) -> Indexes:
    """How many intervals are open in each stretch."""
    change = np.bincount(first, minlength=stretches + 1) - np.bincount(last, minlength=stretches + 1)
    return np.cumsum(change)[:stretches]
