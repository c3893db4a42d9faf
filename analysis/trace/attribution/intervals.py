"""Lookups and unions on many intervals at once. An interval holds its start and not its end."""

import numpy as np

from harness.analysis.base.errors import HarnessError
from harness.analysis.trace.arrays import FOREVER, Ints, factorize, firsts, is_sorted, pick, running_total


class Lanes:
    """Lays the timelines of several groups (threads, processes) end to end, so that one search serves them all."""

    def __init__(self, group: Ints, start: Ints, end: Ints) -> None:
        self._groups = factorize(group)[0]
        self._before = int(start.min()) - 1 if len(start) else 0
        self._after = int(np.where(end == FOREVER, start, end).max(initial=self._before)) + 1
        self._width = self._after - self._before + 2
        _check_fits(self._width * len(self._groups))

    def place(self, group: Ints, time: Ints) -> Ints:
        """Positions on the one axis. Those of a group that has no intervals are negative."""
        positions = np.maximum(time, self._before)
        if positions.max(initial=self._before) > self._after:
            np.minimum(positions, self._after, out=positions)
            positions += time == FOREVER
        if len(group) and group.min() == group.max():
            group = group[:1]
        lane = np.searchsorted(self._groups, group)
        positions += np.where(pick(self._groups, lane, FOREVER) == group, lane, -1) * self._width - self._before
        return positions

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The reverse of `place`."""
        lane, offset = np.divmod(positions, self._width)
        return self._groups[lane], np.where(offset == self._width - 1, FOREVER, offset + self._before)


def _check_fits(length: float) -> None:
    if length >= FOREVER:
        raise HarnessError(
            "The trace's threads or steps together span more than 146 years, so its times are damaged.",
            "Export it again from the report.",
        )


def nesting_order(start: Ints, end: Ints) -> Ints:
    """The order of opening. Of two intervals that open together the longer is the outer, and so comes first."""
    order = np.argsort(start, kind="stable")
    tied = ~firsts(start[order])
    tied[:-1] |= tied[1:]
    ties = order[tied]
    order[tied] = ties[np.lexsort((-end[ties], start[ties]))]
    return order


class Innermost:
    """Finds the latest opened of a group's intervals that is open at a time."""

    def __init__(self, group: Ints, start: Ints, end: Ints) -> None:
        self._axis = Lanes(group, start, end)
        low, high = self._axis.place(group, start), self._axis.place(group, end)
        order = nesting_order(low, high)
        order = order[(low < high)[order]]
        self._edges, owners = _flatten_nested(low[order], high[order]) or _flatten(low[order], high[order])
        self._owners = np.append(-1, pick(order, owners, -1))

    def at(self, group: Ints, time: Ints) -> Ints:
        """An index into the intervals, or -1."""
        positions = self._axis.place(group, time)
        if not len(positions) or not is_sorted(positions):
            return self._owners[np.searchsorted(self._edges, positions, "right")]
        # Times in order mostly far outnumber the edges among them, so the edges are looked up instead.
        low, high = np.searchsorted(self._edges, positions[[0, -1]], "right")
        bounds = np.searchsorted(positions, self._edges[low:high])
        return np.repeat(self._owners[low : high + 1], np.diff(bounds, prepend=0, append=len(positions)))

    def stretches(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The group, start, end and index of each stretch in which one interval is the innermost."""
        owners = self._owners[1:]
        held = np.flatnonzero((owners[:-1] >= 0) & (self._edges[:-1] < self._edges[1:]))
        group, start = self._axis.locate(self._edges[held])
        return group, start, self._axis.locate(self._edges[held + 1])[1], owners[held]


def _flatten_nested(start: Ints, end: Ints) -> tuple[Ints, Ints] | None:
    """`_flatten` without a loop, for intervals that close in the reverse order of opening, as push/pop ranges do."""
    size = len(start)
    closing = size - 1 - np.argsort(end[::-1], kind="stable")
    edges = np.concatenate((end[closing], start))
    order = np.argsort(edges, kind="stable")
    interval, opens = np.concatenate((closing, np.arange(size)))[order], order >= size
    depth = np.cumsum(np.where(opens, 1, -1))
    # The innermost interval is the one that last opened at the present depth.
    by_depth = np.argsort(depth, kind="stable")
    owners = np.empty_like(interval)
    owners[by_depth] = interval[by_depth[np.maximum.accumulate(opens[by_depth] * np.arange(2 * size))]]
    owners[depth == 0] = -1
    return (edges[order], owners) if (opens[1:] | (owners[:-1] == interval[1:])).all() else None


def _flatten(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The times at which the innermost interval changes, and which one it is from then on."""
    ends = [*end.tolist(), FOREVER + 1]
    edges: list[int] = []
    owners: list[int] = []
    visible = [-1]  # open intervals that no later one outlasts
    for index, opened in enumerate([*start.tolist(), FOREVER]):
        while ends[visible[-1]] <= opened:
            edges.append(ends[visible.pop()])
            owners.append(visible[-1])
        if opened < FOREVER:
            while ends[visible[-1]] <= ends[index]:
                visible.pop()
            visible.append(index)
            edges.append(opened)
            owners.append(index)
    return np.array(edges), np.array(owners)


def trim(group: Ints, start: Ints, end: Ints) -> Ints:
    """Move each start past what earlier intervals of its group cover, but not past its own end.

    The intervals come in order of start within each group. What is left of them is disjoint and has the same union.
    """
    if not len(start):
        return start
    order = np.argsort(group.astype(np.min_scalar_type(-int(np.abs(group).max()) - 1)), kind="stable")
    low, high = start[order], end[order]
    heads = np.flatnonzero(firsts(group[order]))
    extents = np.maximum.reduceat(high, heads) - low[heads]
    _check_fits(extents.sum(dtype=float))
    shift = np.repeat(running_total(extents)[:-1] - low[heads], np.diff(heads, append=len(low)))
    reach = np.maximum.accumulate(high + shift)
    np.clip(reach[:-1] - shift[1:], low[1:], high[1:], out=low[1:])
    reach[order] = low
    return reach
