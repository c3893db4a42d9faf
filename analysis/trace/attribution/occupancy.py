"""When each GPU was busy and when it waited. This is the one part of the analysis that needs all work in time order."""

import numpy as np

from harness.analysis.trace.arrays import FOREVER, Bools, Ints, firsts, max_by, min_by, running_total, sum_by
from harness.analysis.trace.attribution.intervals import trim


class BusyTime:
    """The time that a GPU's kernels cover, for any grouping of their pieces. They come in order of start."""

    def __init__(self, start: Ints, end: Ints, piece: Ints, pieces: int) -> None:
        reach = np.maximum.accumulate(end)
        joined = np.flatnonzero(start[1:] < reach[:-1]) + 1  # these overlap an earlier kernel
        covered = end - start
        covered[joined] = np.maximum(end[joined] - reach[joined - 1], 0)
        self.total_ns = int(covered.sum())
        # A burst of overlapping kernels from one piece covers the same time however the pieces are grouped.
        tangled = np.zeros(0, np.intp)
        if len(changes := joined[piece[joined] != piece[joined - 1]]):
            opens = np.ones(len(start), bool)
            opens[joined] = False
            burst = np.cumsum(opens, dtype=np.int32)
            shared = np.zeros(burst[-1] + 1, bool)
            shared[burst[changes]] = True
            tangled = np.flatnonzero(shared[burst])
        covered[tangled] = 0
        self._plain_ns = sum_by(piece, covered, pieces)
        self._start, self._end, self._piece = start[tangled], end[tangled], piece[tangled]

    def by(self, group_of_piece: Ints, size: int) -> Ints:
        """A group of -1 is left out."""
        group = group_of_piece.astype(np.int32)[self._piece]
        tangled_ns = sum_by(group, self._end - trim(group, self._start, self._end), size + 1)
        total: Ints = sum_by(group_of_piece, self._plain_ns, size + 1) + tangled_ns
        return total[:size]


class Gaps:
    """The stretches between a GPU's first and last work in which neither a kernel nor a copy ran."""

    def __init__(self, start: Ints, end: Ints) -> None:
        reach = np.maximum.accumulate(end)[:-1]
        self.precedes = idle = start[1:] > reach  # for each work but the first: whether a gap does
        self.ends = start[1:][idle]
        lengths = reach[idle]
        del reach
        self.lengths = np.subtract(self.ends, lengths, out=lengths)
        self._before = running_total(self.lengths)

    def within(self, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """The gaps between two moments at which work starts or ends, as a range of indexes."""
        return np.searchsorted(self.ends, start, "right"), np.searchsorted(self.ends, end, "right")

    def idle_ns(self, low: Ints, high: Ints) -> Ints:
        idle: Ints = self._before[high] - self._before[low]
        return idle

    def longest_ns(self, group: Ints, low: Ints, high: Ints, size: int) -> Ints:
        """For each group of ranges, which come in order of `low`; -FOREVER where it has no gap."""
        low = trim(group, low, high)  # or overlapping windows would be searched again and again
        some = np.flatnonzero(low < high)
        some = some[np.argsort(low[some], kind="stable")]
        if not len(some):
            return np.full(size, -FOREVER)
        # reduceat leaves out its upper bound, which must yet be a valid index; so the last gap is taken apart.
        last = high[some] - 1
        longest = np.maximum.reduceat(self.lengths, np.column_stack((low[some], last)).ravel())[::2]
        return max_by(group[some], np.maximum(longest, self.lengths[last]), size)


class StepWindows:
    """The first to last work of each step that used one GPU, in order of start."""

    def __init__(self, step: Ints, first: Ints, last: Ints, steps: int) -> None:
        """From pieces of work, whose step may be -1."""
        start, end = min_by(step, first, steps + 1)[:-1], max_by(step, last, steps + 1)[:-1]
        used = np.flatnonzero(start < FOREVER)
        self.step = used[np.argsort(start[used], kind="stable")]
        self.start, self.end = start[self.step], end[self.step]

    def follows(self, scenario_range: Ints) -> tuple[Bools, Ints]:
        """Whether the window before is of the same scenario range, and when the windows before had ended."""
        ended = np.minimum(np.append(FOREVER, np.maximum.accumulate(self.end))[:-1], self.start)
        return ~firsts(scenario_range[self.step]), ended
