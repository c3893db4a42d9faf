"""Why requests computed again what an earlier one had."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from harness.analysis.schema.cache import MISS_CAUSES, MissCause
from harness.analysis.serving.cache.distances import Reuses, reuses_in
from harness.analysis.serving.cache.requests import CacheRequests
from harness.analysis.serving.cache.tree import NOBODY, LineUses, SharedText
from harness.analysis.trace.arrays import Bools, Ints, max_by, pick, stack, take

# A distance is counted on the client's clock, and an engine keeps some of its cache back.
_NEARLY_FULL = 0.8
_FEWEST_MISSES = 3  # that can show a cache's size

MissCounts = dict[MissCause, int | None]  # None for a cause that could not be looked for


@dataclass(frozen=True)
class LoadReuse:
    """What a load's completed requests could have found in their own replicas' caches, in whole blocks."""

    requests: CacheRequests
    parent: Ints
    reuses: Reuses
    block_tokens: int

    @classmethod
    def of(cls, requests: CacheRequests, block_tokens: int) -> Self:
        text = SharedText.of(requests.reuses, requests.reusable_tokens, requests.computed_tokens)
        held_tokens = _whole_blocks(requests.computed_tokens + block_tokens - 1, block_tokens)
        served, found = np.flatnonzero(np.isfinite(requests.start_s)), []
        served = served[np.argsort(requests.start_s[served], kind="stable")].astype(np.int32)
        for replica in np.unique(requests.replica[served]):
            own = served[requests.replica[served] == replica]
            reuses = reuses_in(
                _in_blocks(text.uses(own), block_tokens), requests.start_s[own], requests.end_s[own], held_tokens[own]
            )
            found.append(replace(reuses, request=own[reuses.request], holder=own[reuses.holder]))
        reuses = stack(found)
        del found
        return cls(requests, text.parent, take(reuses, requests.completed[reuses.request]), block_tokens)

    @property
    def usable_tokens(self) -> Ints:
        """The longest hits that an engine's rules allow."""
        requests = self.requests
        in_parent = pick(requests.computed_tokens, self.parent, np.iinfo(np.int32).max)
        most = np.minimum.reduce([requests.reusable_tokens, requests.prompt_tokens - 1, in_parent])
        return _whole_blocks(np.maximum(most, 0), self.block_tokens)

    def expected_hits(self, cache_tokens: int | None) -> Ints:
        """Of each request, for a server that tells only their total. None is a cache without a limit."""
        reuses = self.reuses
        kept_until = reuses.kept_until(cache_tokens) if cache_tokens else reuses.end
        return np.asarray(
            np.minimum(self._longest(np.where(kept_until > reuses.start, kept_until, 0)), self.usable_tokens)
        )

    def misses(self, hits: Ints, cache_tokens: int | None, *, knows_replicas: bool) -> MissCounts:
        """A token that was missed has the first cause that applies to it."""
        requests, reuses = self.requests, self.reuses
        reusable = np.maximum(requests.reusable_tokens, hits)
        usable = np.maximum(self.usable_tokens, hits)
        never_here = np.maximum(usable - np.maximum(self._longest(reuses.end), hits), 0) * requests.completed
        was_elsewhere = (self.parent != NOBODY) & (requests.first_s[self.parent] <= requests.asked_s)

        missed_from = np.maximum(reuses.start, hits[reuses.request])
        missed = np.maximum(np.minimum(reuses.end, usable[reuses.request]) - missed_from, 0)
        maybe_in_prefill = requests.first_s[reuses.holder] > requests.asked_s[reuses.request]
        surely_in_prefill = maybe_in_prefill & self._surely_kept()
        in_answer = self._ends_in_answer(hits)[reuses.request]
        telling = (missed == 0) | ~(surely_in_prefill | in_answer)
        size = cache_tokens or _size_shown(take(reuses, telling), missed[telling])
        is_evicted = ~surely_in_prefill & (reuses.needed_tokens > _NEARLY_FULL * (size or np.inf))
        in_prefill = maybe_in_prefill & ~is_evicted if size else surely_in_prefill
        other_replica = int(never_here[was_elsewhere].sum())
        return {
            "evicted": int(missed[is_evicted].sum()) if size else None,
            "other_replica": other_replica if knows_replicas else None,
            "not_computed": int(never_here[~was_elsewhere].sum() + missed[in_prefill].sum()),
            "retokenized": int(missed[in_answer & ~is_evicted & ~in_prefill].sum()),
            "rounding": int((reusable - usable)[requests.completed].sum()),
        }

    def _surely_kept(self) -> Bools:
        """Of each reuse, whether no cache could have evicted it.

        Without steps, a request may have waited in a queue for most of its TTFT. So having been sent during its
        holder's prefill explains a miss only where an eviction does not.
        """
        requests, reuses = self.requests, self.reuses
        is_still_held = requests.end_s[reuses.holder] >= requests.start_s[reuses.request]
        fits_any_cache = reuses.needed_tokens <= requests.computed_tokens.max()
        return np.asarray(is_still_held | fits_any_cache)

    def _longest(self, ends: Ints) -> Ints:
        return np.maximum(max_by(self.reuses.request, ends, len(self.parent)), 0)

    def _ends_in_answer(self, hits: Ints) -> Bools:
        """Whether each one hit all of the prompt before it, where it also had that prompt's answer."""
        asked = self.requests.prompt_tokens[self.parent]
        has_answer = (self.parent != NOBODY) & (self.requests.reusable_tokens > asked)
        return np.asarray(has_answer & (hits > 0) & (hits >= _whole_blocks(asked, self.block_tokens)))


def made_whole(found: MissCounts, missed_tokens: int) -> MissCounts:
    """With every cause, adding up. Where they were estimated and come to too much, the first give way."""
    counts, left = dict.fromkeys(MISS_CAUSES, 0) | found, missed_tokens
    for cause in reversed(MISS_CAUSES):
        if tokens := counts[cause]:
            counts[cause] = min(tokens, left)
            left -= min(tokens, left)
    if not left:
        return {cause: tokens or 0 for cause, tokens in counts.items()}
    return {**counts, "unexplained": left}


def _size_shown(reuses: Reuses, missed: Ints) -> int | None:
    """The size of cache that would miss as much, if it would mostly miss the same tokens."""
    missed_share = missed.sum() / max((reuses.end - reuses.start).sum(), 1)
    if np.count_nonzero(missed) < _FEWEST_MISSES or missed_share == 1:
        return None
    size = reuses.size_for(1 - missed_share)
    agreed_share = np.minimum(reuses.end - reuses.kept_until(size), missed).sum() / missed.sum()
    return size if agreed_share >= (1 + missed_share) / 2 else None  # halfway from chance to certainty


def _in_blocks(uses: LineUses, block_tokens: int) -> LineUses:
    return replace(uses, start=_whole_blocks(uses.start, block_tokens), end=_whole_blocks(uses.end, block_tokens))


def _whole_blocks(tokens: Ints, block_tokens: int) -> Ints:
    return np.asarray(tokens // block_tokens * block_tokens)
