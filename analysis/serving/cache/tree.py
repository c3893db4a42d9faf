"""The text that a load's requests share, as a tree of lines. A line is a text that some requests begin to follow.

A conversation is one line, and branches from its system prompt's. So a turn is on two lines, however long its history.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from harness.analysis.trace.arrays import Ints, firsts, stack

NOBODY = -1
_MOST_DOUBLINGS = 32  # pointers that are still unsettled then go round in a circle


@dataclass(frozen=True)
class LineUses:
    """Each is a request that has a line's tokens from `start`, where the line branches off, up to `end`."""

    request: Ints
    line: Ints
    start: Ints
    end: Ints


@dataclass(frozen=True)
class SharedText:
    """Of each request. A line is named by its first request."""

    parent: Ints  # the request that first had the last of its shared tokens, or NOBODY
    shared_tokens: Ints
    line: Ints
    line_end: Ints  # beyond this, its tokens are in no other request

    @classmethod
    def of(cls, reuses: Ints, reusable_tokens: Ints, tokens: Ints) -> Self:
        """`reuses` has places in these arrays, and `tokens` each request's prompt and answer."""
        parent = first_holders(reuses, reusable_tokens)
        shared_tokens = np.where(parent == NOBODY, 0, reusable_tokens)
        children = np.flatnonzero(parent != NOBODY)[::-1]
        children = children[np.lexsort((-shared_tokens[children], parent[children]))]
        heirs = children[firsts(parent[children])]  # each shares the most with its parent, and goes on with its line
        line, line_end = np.arange(len(parent), dtype=np.int32), tokens.copy()
        line[heirs] = parent[heirs]
        while (line[line] != line).any():
            line = line[line]
        line_end[parent[heirs]] = np.minimum(shared_tokens[heirs], tokens[parent[heirs]])
        return cls(parent, shared_tokens, line, line_end)

    def uses(self, requests: Ints) -> LineUses:
        """Of these requests, which it numbers by their order here."""
        number, line, end = np.arange(len(requests), dtype=np.int32), self.line[requests], self.line_end[requests]
        found = []
        while True:
            start = self.shared_tokens[line]
            has_some = end > start
            found.append(LineUses(number[has_some], line[has_some], start[has_some], end[has_some]))
            if not (branches := start > 0).any():
                return stack(found)
            number, end = number[branches], np.minimum(end, start)[branches]
            line = self.line[self.parent[line[branches]]]


def first_holders(reuses: Ints, reusable_tokens: Ints) -> Ints:
    """A request that itself reused all that is wanted of it stands for the one that it reused."""
    parent = np.where(reusable_tokens > 0, reuses, NOBODY)
    unsettled = np.arange(len(parent))
    for _ in range(_MOST_DOUBLINGS):
        above = parent[unsettled]
        only_passes_on = (parent[above] != NOBODY) & (reusable_tokens[above] >= reusable_tokens[unsettled])
        unsettled = unsettled[(above != NOBODY) & only_passes_on]
        parent[unsettled] = parent[parent[unsettled]]
    parent[unsettled] = NOBODY
    return parent
