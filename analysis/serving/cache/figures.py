"""A load's `cache`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from harness.analysis.base.stats import ratio
from harness.analysis.runfolder.limits import EngineLimits
from harness.analysis.schema.cache import NEEDED_SHARE, CacheBasis, CacheSize, LoadCache, PrefillPrice
from harness.analysis.schema.serving import CostModel
from harness.analysis.serving.cache.distances import Reuses
from harness.analysis.serving.cache.misses import LoadReuse, MissCounts, made_whole
from harness.analysis.serving.cache.price import measured_price, total
from harness.analysis.serving.cache.requests import CacheRequests, PrefixUse, prompt_lengths
from harness.analysis.serving.replicas import ServedSteps
from harness.analysis.serving.requests import TimedRequests
from harness.analysis.trace.arrays import Ints

_NO_PRICE = PrefillPrice(token_s=None, pair_s=None, token_j=None, pair_j=None)
_SIZES = 25
_FEWEST_FOR_BLOCK = 4  # different hits
_USUAL_BLOCK, _LARGEST_BLOCK = 16, 256


@dataclass(frozen=True)
class _Hits:
    """Of a load's completed requests."""

    basis: CacheBasis | None
    each: Ints | None  # of all its requests; None where the server told only a share
    tokens: int | None


@dataclass(frozen=True)
class CacheAnalyst:
    """Holds what a run's loads share."""

    limits: EngineLimits
    served: Sequence[ServedSteps | None]
    cost_model: CostModel | None
    predicted_price: PrefillPrice | None = None  # a prediction's model knows it better than its steps show

    def of(self, use: PrefixUse, cached_share: float | None) -> LoadCache | None:
        """None where neither the hits nor the sharing is known."""
        timed, served = use.timed, use.served
        done, knows_sharing = timed.completed, bool(timed.column("reusable_tokens").notna().any())
        prompt_tokens = int(prompt_lengths(timed)[done].sum())
        if not prompt_tokens or (cached_share is None and not knows_sharing):
            return None
        limits = self._limits(timed)
        hits, planned = _hits(use, cached_share, prompt_tokens), use.sharing.reusable_tokens
        figures: dict[str, Any] = dict.fromkeys(LoadCache.__annotations__)
        figures |= {
            "basis": hits.basis,
            "hit_tokens": hits.tokens,
            "capacity_tokens": limits.cache_tokens,
            "by_size": [],
        }
        if hits.each is not None:
            hit_tokens = hits.each[done]
            figures |= self._worth("saved", np.zeros_like(hit_tokens), hit_tokens)
            if knows_sharing:
                figures |= self._worth("lost", hit_tokens, np.maximum(planned[done], hit_tokens))
        if knows_sharing:
            figures |= _against_possible(hits, planned, timed, prompt_tokens)
            reuse = None
            if planned[done].any():
                block_tokens = limits.block_tokens or _block_shown(hits.each, planned)
                reuse = LoadReuse.of(CacheRequests.of(use), block_tokens)
                figures |= _sizes(reuse.reuses, limits, prompt_tokens, figures["other_hit_tokens"] or 0)
            if (missed_tokens := figures["missed_tokens"]) is not None:
                causes = made_whole(_causes(reuse, hits, limits, missed_tokens, served), missed_tokens)
                figures |= {f"{cause}_tokens": tokens for cause, tokens in causes.items()}
        return cast(LoadCache, figures)

    def _limits(self, timed: TimedRequests) -> EngineLimits:
        """The hook's word, else that of the server's metrics."""
        own, told = self.limits, timed.entry["metrics"]
        if not told or own.cache_tokens:
            return own
        tokens, block_tokens, caching = told["cache_tokens"], told["cache_block_tokens"], told["prefix_caching"]
        return replace(own, cache_tokens=tokens, block_tokens=block_tokens, prefix_caching=caching)

    def _worth(self, name: str, start: Ints, end: Ints) -> dict[str, float | None]:
        price = self._price if (end > start).any() else _NO_PRICE  # which spares the fit
        time_s = total(start, end, price["token_s"], price["pair_s"])
        energy_j = total(start, end, price["token_j"], price["pair_j"])
        return {f"{name}_ms": None if time_s is None else 1e3 * time_s, f"{name}_j": energy_j}

    @cached_property
    def _price(self) -> PrefillPrice:
        steps = (replica.joined for load in self.served if load for replica in load.replicas)
        return self.predicted_price or measured_price(steps, self.cost_model)


def _hits(use: PrefixUse, cached_share: float | None, prompt_tokens: int) -> _Hits:
    if (each := use.hits) is not None:
        return _Hits("steps" if use.served else "usage", each, int(each[use.timed.completed].sum()))
    if cached_share is None:
        return _Hits(None, None, None)
    return _Hits("metrics", None, round(min(cached_share, 1) * prompt_tokens))


def _against_possible(hits: _Hits, planned: Ints, timed: TimedRequests, prompt_tokens: int) -> dict[str, Any]:
    """What was hit was reusable, whether or not the load meant it to be."""
    planned_tokens = int(planned[timed.completed].sum())
    if hits.each is None:
        reusable_tokens = max(planned_tokens, hits.tokens or 0)
    else:
        reusable_tokens = int(np.maximum(planned, hits.each)[timed.completed].sum())
    figures = {"reusable_tokens": reusable_tokens, "reusable_share": ratio(reusable_tokens, prompt_tokens)}
    if hits.tokens is None:
        return figures
    return figures | {
        "missed_tokens": reusable_tokens - hits.tokens,
        "other_hit_tokens": reusable_tokens - planned_tokens,
    }


def _causes(
    reuse: LoadReuse | None, hits: _Hits, limits: EngineLimits, missed_tokens: int, served: ServedSteps | None
) -> MissCounts:
    if limits.prefix_caching is False:
        return {"caching_off": missed_tokens}
    if not reuse:
        return {}
    knows_replicas = served is not None or bool(reuse.requests.replica.any())
    if hits.each is not None:
        found = reuse.misses(hits.each, limits.cache_tokens, knows_replicas=knows_replicas)
    else:
        found = reuse.misses(reuse.expected_hits(limits.cache_tokens), limits.cache_tokens, knows_replicas=False)
        found["retokenized"] = None
    if not hits.tokens and limits.prefix_caching is None:
        return {**found, "evicted": None, "caching_off": None}
    return found


def _block_shown(hits: Ints | None, planned: Ints) -> int:
    """What all hits are multiples of. A few may be so by chance, and count only if one looks rounded as is usual."""
    if hits is None or not hits.any():
        return 1
    lengths = np.unique(hits[hits > 0])
    common_tokens = int(np.gcd.reduce(lengths))
    if len(lengths) >= _FEWEST_FOR_BLOCK and common_tokens <= _LARGEST_BLOCK:
        return common_tokens
    looks_rounded = (hits > 0) & (hits < planned) & (planned <= hits + _USUAL_BLOCK)
    return _USUAL_BLOCK if common_tokens % _USUAL_BLOCK == 0 and looks_rounded.any() else 1


def _sizes(reuses: Reuses, limits: EngineLimits, prompt_tokens: int, other_hit_tokens: int) -> dict[str, Any]:
    if not len(reuses.request):
        return {}
    block_tokens = limits.block_tokens or 1
    needed_tokens = -(-reuses.size_for(NEEDED_SHARE) // block_tokens) * block_tokens
    largest = min(max(int(reuses.needed_tokens.max()), limits.cache_tokens or 0), 2 * needed_tokens)
    sizes = np.unique([*np.linspace(0, largest, _SIZES + 1)[1:].round(), needed_tokens]).astype(int).tolist()
    by_size = [
        CacheSize(tokens=size, cached_share=min((reuses.hit_tokens(size) + other_hit_tokens) / prompt_tokens, 1))
        for size in sizes
    ]
    return {"needed_tokens": needed_tokens, "by_size": by_size}
