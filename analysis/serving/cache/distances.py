"""How large a cache would have kept each reused token, for all sizes at once.

An engine evicts what has been free the longest, and a text's end before its start. So a token stays while the cache
can hold it, the tokens before it, and every other token that any request has held since it was freed.
"""

from dataclasses import dataclass

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.serving.cache.tree import LineUses
from harness.analysis.trace.arrays import Ints, firsts, running_total, stack, sum_by, take


@dataclass(frozen=True)
class Handovers:
    """Each is a run of a request's tokens, from `start` up to `end`, that `holder` was the last to have."""

    request: Ints
    holder: Ints
    start: Ints
    end: Ints


@dataclass(frozen=True)
class Reuses(Handovers):
    needed_tokens: Ints  # the smallest cache that would have kept all of them. Each token less loses the last

    def kept_until(self, cache_tokens: float) -> Ints:
        """Where those end that a cache of this size would have kept."""
        return np.asarray(self.end - np.clip(self.needed_tokens - int(cache_tokens), 0, self.end - self.start))

    def hit_tokens(self, cache_tokens: float) -> int:
        return int((self.kept_until(cache_tokens) - self.start).sum())

    def size_for(self, share: float) -> int:
        """The smallest cache that keeps this share of them."""
        wanted_tokens, too_small, enough = share * (self.end - self.start).sum(), 0, int(self.needed_tokens.max())
        while enough - too_small > 1:
            middle = (too_small + enough) // 2
            if self.hit_tokens(middle) >= wanted_tokens:
                enough = middle
            else:
                too_small = middle
        return enough


def reuses_in(uses: LineUses, start_s: Floats, end_s: Floats, held_tokens: Ints) -> Reuses:
    """In one cache. Its requests are in order of their starts, and each holds its tokens until its end."""
    uses = take(uses, np.lexsort((uses.request, uses.line)))
    handed = _handovers(uses)
    del uses  # there are several for each request
    handed = take(handed, np.lexsort((handed.start, handed.request)))
    tokens, count = handed.end - handed.start, len(start_s)
    moments = np.empty(2 * count, np.int32)  # all differ, and a request that ends as another starts comes after it
    moments[np.argsort(np.concatenate([start_s, end_s]), kind="stable")] = np.arange(2 * count)
    started, ended = moments[:count], moments[count:]

    freed = np.minimum(ended[handed.holder], started[handed.request])  # a holder that still runs hands them straight on
    counted_twice = _earlier_and_greater(freed, tokens)  # first, so that its memory does not add to the others'
    never_reused = held_tokens - sum_by(handed.holder, tokens, count)
    freed_by_moment = np.cumsum(sum_by(freed, tokens, 2 * count) + sum_by(ended, never_reused, 2 * count))
    held_since = running_total(held_tokens)[handed.request] + handed.end - freed_by_moment[freed]
    return Reuses(**vars(handed), needed_tokens=np.maximum(held_since - counted_twice, handed.end))


def _handovers(uses: LineUses) -> Handovers:
    """Sorted along its line, each looks at the one before, then at the last that went further, and so on."""
    back = np.where(firsts(uses.line), -1, np.arange(len(uses.line), dtype=np.int32) - 1)
    covered, looking, found = uses.start.copy(), np.flatnonzero(back >= 0).astype(np.int32), []
    while True:
        seen = back[looking]
        reach = np.minimum(uses.end[seen], uses.end[looking])
        adds = reach > covered[looking]
        at = looking[adds]
        found.append(Handovers(uses.request[at], uses.request[seen[adds]], covered[at], reach[adds]))
        covered[at] = reach[adds]
        looking = looking[uses.end[seen] <= uses.end[looking]]
        back[looking] = back[back[looking]]  # what that one has passed went no further than it did
        if not len(looking := looking[back[looking] >= 0]):
            return stack(found)


def _earlier_and_greater(keys: Ints, weights: Ints) -> Ints:
    """For each element, the summed weights of those before it that have a greater key: a radix sort that counts."""
    place, sums = np.arange(len(keys), dtype=np.int32), np.zeros(len(keys), np.int64)
    keys, weights = keys.astype(np.int32), weights.astype(np.int32)
    for bit in reversed(range(int(keys.max(initial=0)).bit_length())):
        is_high = (keys & (1 << bit)) > 0
        high_before = running_total(weights * is_high)[:-1]
        high_before -= np.maximum.accumulate(high_before * firsts(keys >> (bit + 1)))  # within its group
        np.add(sums, high_before, out=sums, where=~is_high)
        del high_before
        order = np.argsort(is_high, kind="stable")
        for column in keys, weights, place, sums:
            column[:] = column[order]
    in_order = np.empty_like(sums)
    in_order[place] = sums
    return in_order
