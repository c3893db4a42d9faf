"""A load's prefix cache as it appears in the JSON output, where unknown is None."""

from typing import Literal, TypedDict, cast, get_args

NEEDED_SHARE = 0.95  # of the hits that a cache without a limit would have

CacheBasis = Literal["steps", "usage", "metrics"]  # our record, each answer's count, or the server's counters
MissCause = Literal["evicted", "other_replica", "not_computed", "retokenized", "rounding", "caching_off", "unexplained"]
MISS_CAUSES: tuple[MissCause, ...] = get_args(MissCause)


class CacheMisses(TypedDict):
    """Why reusable tokens were computed again. Those that are known add up to `missed_tokens`."""

    evicted_tokens: int | None
    other_replica_tokens: int | None  # only another replica had them
    not_computed_tokens: int | None  # the request that first had them was still in its prefill
    retokenized_tokens: int | None  # an answer came back in the next prompt as other tokens
    rounding_tokens: int | None  # a hit is of whole blocks, and leaves a token to compute
    caching_off_tokens: int | None
    unexplained_tokens: int | None


class CacheSize(TypedDict):
    tokens: int
    cached_share: float  # of prompt tokens: an estimate


class PrefillPrice(TypedDict):
    """The GPU's time and joules above idle for a token of a prompt, and for each token before it that it attends to."""

    token_s: float | None
    pair_s: float | None
    token_j: float | None
    pair_j: float | None


class LoadCache(CacheMisses):
    """Totals over the completed requests. `hit_tokens` and `missed_tokens` add up to `reusable_tokens`."""

    basis: CacheBasis | None  # of the hits; None if the server did not tell them
    reusable_share: float | None  # of prompt tokens: what a cache without a limit would have hit
    reusable_tokens: int | None
    hit_tokens: int | None
    missed_tokens: int | None
    other_hit_tokens: int | None  # those hits that the load did not plan, as of a chat template or a repeated prompt
    capacity_tokens: int | None  # these two are of each replica
    needed_tokens: int | None  # the cache that would get NEEDED_SHARE of the hits that no limit would
    by_size: list[CacheSize]
    saved_ms: float | None  # the GPU's prefill time that all hits saved, and that the misses cost
    lost_ms: float | None
    saved_j: float | None  # above idle
    lost_j: float | None


def misses_by_cause(misses: CacheMisses) -> dict[MissCause, int]:
    """The tokens of each cause that is known."""
    counts = cast(dict[str, int | None], misses)
    return {cause: tokens for cause in MISS_CAUSES if (tokens := counts[f"{cause}_tokens"]) is not None}
