"""Other settings for vLLM, by the names of its flags, with what it derives from them and what it refuses."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.analysis.predict.flag_values import (
    DRAFT_TOKENS,
    GivenValue,
    Reader,
    RefusedSettings,
    known_bytes,
    read_count,
    read_positive_count,
    read_share,
    read_step_tokens,
    read_switch,
)
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate, EngineSettings
from harness.analysis.runfolder.limits import EngineOptions

READERS: dict[str, Reader] = {
    "max-num-seqs": read_positive_count,
    "max-num-batched-tokens": read_step_tokens,
    "max-cudagraph-capture-size": read_step_tokens,
    "kv-cache-memory-bytes": read_positive_count,
    "gpu-memory-utilization": read_share,
    "long-prefill-token-threshold": read_count,
    "enable-prefix-caching": read_switch,
    "enforce-eager": read_switch,
    "max-model-len": read_positive_count,
    DRAFT_TOKENS: read_count,
}


def with_changes(settings: EngineSettings, changes: Mapping[str, GivenValue]) -> EngineSettings:
    read = dict(changes)
    settings = _with_draft_tokens(settings, int(read.pop(DRAFT_TOKENS, settings.num_speculative_tokens)))
    fields: dict[str, Any] = {name.replace("-", "_"): value for name, value in read.items()}
    if "max_cudagraph_capture_size" in fields and settings.cudagraph_capture_sizes:
        raise RefusedSettings(
            "vLLM refuses max-cudagraph-capture-size beside the server's own list of graph sizes.", "Leave it out."
        )
    changed = replace(settings, **fields)
    if "max_num_seqs" in fields:
        changed = replace(changed, slots_given=True)
    elif not settings.slots_given:
        changed = replace(changed, max_num_seqs=min(changed.max_num_seqs, changed.max_num_batched_tokens))
    changed = replace(changed, cache_blocks=_cache_blocks(settings, changed))
    _check(changed)
    return changed


def _with_draft_tokens(settings: EngineSettings, tokens: int) -> EngineSettings:
    """Without a draft, the cache gets the room of its layers and its weights."""
    drafts = settings.drafts
    if tokens == settings.num_speculative_tokens:
        return settings
    if not drafts or tokens > drafts.tokens:
        measured = drafts.words if drafts else "does not speculate"
        raise CannotSimulate(
            f"The run's server {measured}, so nothing tells how many of {tokens:,} drafted tokens would be accepted.",
            "Measure the longest drafts with `harness load`, and predict shorter ones from that run.",
        )
    if tokens:
        return replace(settings, drafts=drafts.shortened(tokens))
    blocks, block_bytes = settings.cache_blocks, settings.block_bytes
    if block_bytes and not settings.kv_cache_memory_bytes:
        blocks += drafts.weight_bytes // block_bytes
    return replace(
        settings,
        drafts=None,
        async_scheduling=settings.async_scheduling or drafts.stops_overlap,
        cache_blocks=int(blocks / (1 - drafts.cache_share)),
        block_bytes=block_bytes and round(block_bytes * (1 - drafts.cache_share)),
    )


def by_name(settings: EngineSettings) -> dict[str, GivenValue | None]:
    values = {name: getattr(settings, name.replace("-", "_")) for name in READERS if name != DRAFT_TOKENS}
    if settings.drafts:
        values[DRAFT_TOKENS] = settings.drafts.tokens
    return values | {"max-cudagraph-capture-size": max(settings.graph_sizes, default=0)}


def as_options(settings: EngineSettings, measured: EngineSettings, recorded: EngineOptions) -> EngineOptions:
    before = by_name(measured)
    options: dict[str, Any] = {
        key: value
        for name, value in by_name(settings).items()
        if name != DRAFT_TOKENS and ((key := name.replace("-", "_")) in recorded or value != before[name])
    }
    options["cudagraph_capture_sizes"] = list(settings.graph_sizes)
    options["cudagraph_mode"] = settings.cudagraph_mode if settings.graph_sizes else "NONE"
    if settings.async_scheduling != measured.async_scheduling:
        options["async_scheduling"] = settings.async_scheduling
    if "draft_slots" in recorded:
        options["draft_slots"] = settings.drafts.budget_tokens if settings.drafts else 0
    return options


def _cache_blocks(before: EngineSettings, after: EngineSettings) -> int:
    """Memory that the utilization adds or takes all goes to the cache, or comes from it."""
    if after.kv_cache_memory_bytes:
        if after.kv_cache_memory_bytes == before.kv_cache_memory_bytes:
            return before.cache_blocks
        return after.kv_cache_memory_bytes // known_bytes(before.block_bytes, "the bytes of a block of the KV cache")
    if after.gpu_memory_utilization == before.gpu_memory_utilization:
        return before.cache_blocks
    if before.gpu_memory_utilization is None or after.gpu_memory_utilization is None:
        raise CannotSimulate("The run does not record its gpu-memory-utilization.", MEASURE_IT)
    added_share = after.gpu_memory_utilization - before.gpu_memory_utilization
    added_bytes = round(added_share * known_bytes(before.gpu_memory_bytes, "the GPU's memory"))
    return before.cache_blocks + added_bytes // known_bytes(before.block_bytes, "the bytes of a block of the KV cache")


def _check(settings: EngineSettings) -> None:
    slots, budget, longest = settings.max_num_seqs, settings.max_num_batched_tokens, settings.max_model_len
    if slots > budget:
        raise RefusedSettings(
            f"vLLM refuses more slots ({slots:,}) than its token budget ({budget:,}).",
            "Lower max-num-seqs, or raise max-num-batched-tokens.",
        )
    if settings.token_budget <= 0:
        raise RefusedSettings(
            f"vLLM refuses a token budget ({budget:,}) that the drafts of its {slots:,} slots use up.",
            "Lower max-num-seqs, or raise max-num-batched-tokens.",
        )
    if budget < longest and not settings.enable_chunked_prefill:
        raise RefusedSettings(
            f"Without chunked prefill, vLLM refuses a token budget ({budget:,}) below max-model-len ({longest:,}).",
            "Raise max-num-batched-tokens.",
        )
    if settings.long_prefill_token_threshold > longest:
        raise RefusedSettings(
            f"vLLM refuses a long-prefill-token-threshold above max-model-len ({longest:,}).", "Lower the threshold."
        )
    if settings.cache_tokens < longest:
        raise RefusedSettings(
            f"vLLM refuses a KV cache ({max(settings.cache_tokens, 0):,} tokens) below max-model-len ({longest:,}).",
            "Give the cache more memory, or lower max-model-len.",
        )
    room_bytes = (settings.gpu_memory_bytes or math.inf) - settings.weight_bytes
    if (settings.kv_cache_memory_bytes or 0) >= room_bytes:
        raise RefusedSettings(
            f"kv-cache-memory-bytes is more than the {room_bytes:,} bytes that the weights leave of the GPU.",
            "Lower it.",
        )
