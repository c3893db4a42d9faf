"""Who had a shared text first. The record says who was sent first, but a server may take a later request before it."""

from dataclasses import dataclass

import numpy as np

from harness.analysis.powerlog.model import Floats
from harness.analysis.serving.cache.tree import NOBODY, first_holders
from harness.analysis.trace.arrays import Ints


@dataclass(frozen=True)
class Reusable:
    """Of each request: the longest start of its prompt that one before it had, and that one's place, or NOBODY."""

    reusable_tokens: Ints
    reuses: Ints


@dataclass(frozen=True)
class Service:
    """What shows the order in which a server took its requests."""

    sent_s: Floats
    first_s: Floats  # infinite for one that never got a token
    hit_tokens: Ints  # zeros where the server told none

    def took_first(self, one: int, other: int, tokens: range) -> bool:
        """Whether `one` came before `other`, where one of the two had to compute these tokens."""
        if self.sent_s[one] >= self.first_s[other]:
            return False
        own_hits, others_hits = (min(max(self.hit_tokens[at], tokens.start), tokens.stop) for at in (one, other))
        both_answered = max(self.first_s[one], self.first_s[other]) < np.inf
        if both_answered and own_hits != others_hits:  # better evidence than the clock, since one step can serve both
            return bool(own_hits < others_hits)
        return bool(self.first_s[one] < self.first_s[other])


def as_served(sent: Reusable, service: Service) -> Reusable:
    """A request that overtook the one that it was to reuse trades places with it, so the total stays as it was."""
    parent = first_holders(sent.reuses, sent.reusable_tokens)
    could_overtake = (parent != NOBODY) & (service.sent_s < service.first_s[parent])
    racers = np.flatnonzero(could_overtake)
    longest_first = racers[np.argsort(-sent.reusable_tokens[racers], kind="stable")]  # a branch before its trunk

    reusable_tokens, reuses = sent.reusable_tokens.copy(), parent.copy()
    leader = np.arange(len(parent), dtype=np.int32)  # of each one and its branches so far, the first that was served
    for racer in longest_first:
        one, other = leader[racer], leader[parent[racer]]
        only_theirs = range(reusable_tokens[other], reusable_tokens[one])
        if service.took_first(one, other, only_theirs):
            reusable_tokens[one], reuses[one] = only_theirs.start, reuses[other]
            reusable_tokens[other], reuses[other] = only_theirs.stop, one
            leader[parent[racer]] = one
    return Reusable(reusable_tokens, reuses)
