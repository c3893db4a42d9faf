"""The settings that would get a load's missed hits back."""

import math
from collections.abc import Iterator, Sequence

from harness.analysis.diagnosis.advice.levers import PREFIX_CACHE, Levers
from harness.analysis.diagnosis.advice.setting import EngineSetting
from harness.analysis.schema.cache import NEEDED_SHARE
from harness.analysis.schema.diagnosis import Advice
from harness.analysis.schema.serving import Holdup, Load
from harness.analysis.serving.cache.notable import is_notable

_SPARE = 1.1  # times the tokens that were needed, since other arrivals need a little more or less
_CACHE_CODES = (PREFIX_CACHE, "kv_cache", "kv_cache_dtype")


def for_more_hits(load: Load, levers: Levers) -> Iterator[tuple[EngineSetting, str]]:
    """Each with its reason."""
    if not (cache := load["cache"]):
        return
    if is_notable(cache["caching_off_tokens"], load) and (setting := levers.prefix_caching_on()):
        yield setting, f"Prefix caching is off, and {cache['reusable_share']:.0%} of prompt tokens could be hits."
    has, needs = cache["capacity_tokens"], cache["needed_tokens"]
    if not (has and needs and needs > has and is_notable(cache["evicted_tokens"], load)):
        return
    reason = (
        f"The KV cache evicts text that is asked for again: it holds {has:,} tokens, and {NEEDED_SHARE:.0%} of the "
        f"possible hits take {needs:,}."
    )
    if lift := levers.cache_of(math.ceil(_SPARE * needs)):
        yield lift.setting, reason + lift.note
    if (not lift or lift.note) and (narrow := levers.narrow_cache()):
        yield narrow, reason


def prefill_holdup(load: Load) -> Holdup | None:
    """Hits can save no more than the time that requests spend on prompts, their own or others', and in the queue."""
    first, whole = load["ttft_split"], load["e2e_split"]
    if not (first and whole and load["ttft_ms"] and load["e2e_ms"]):
        return None
    before_ms, in_all_ms = (
        split["waiting_ms"] + split["own_prefill_ms"] + split["others_prefill_ms"] + split["preemption_ms"]
        for split in (first, whole)
    )
    ttft_ms = load["ttft_ms"]["mean"]
    streaming_ms = load["e2e_ms"]["mean"] - ttft_ms
    tpot_share = min(max(in_all_ms - before_ms, 0) / streaming_ms, 1) if streaming_ms > 0 else 0
    return Holdup(steps=0, ttft_share=min(before_ms / ttft_ms, 1) if ttft_ms else 0, tpot_share=tpot_share)


def without_covered(advice: Sequence[Advice]) -> list[Advice]:
    """A cache that both fills and evicts gets one piece of advice for each setting: that for the larger cache."""
    of_cache = [one for one in advice if one["code"] in _CACHE_CODES]
    largest = {one["flag"]: one for one in sorted(of_cache, key=_size)}
    return [one for one in advice if one["code"] not in _CACHE_CODES or one is largest[one["flag"]]]


def _size(advice: Advice) -> float:
    return advice["value"] if isinstance(advice["value"], int | float) else 0
