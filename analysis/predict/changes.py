"""Other settings for an engine, by the names of vLLM's flags, with what vLLM derives from them and what it refuses."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from harness.analysis.base.errors import UsageError
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate, EngineSettings
from harness.analysis.runfolder.vllm_command import count_of

GivenValue = str | int | float | bool

DRAFT_TOKENS = "num-speculative-tokens"  # 0 is no speculation

_SWITCHES = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
_MOST_STEP_TOKENS = 2**21  # a simulation keeps a table with a row for each size of step


class UnknownSetting(UsageError):
    """The simulation has no setting of this name. vLLM may have."""


class RefusedSettings(UsageError):
    """vLLM would not start with these."""


def _count(text: str) -> int:
    if (count := count_of(text)) is None:
        raise ValueError("a whole number, such as 2048 or 2K")
    return count


def _positive_count(text: str) -> int:
    if not (count := _count(text)):
        raise ValueError("a number from 1 up")
    return count


def _step_tokens(text: str) -> int:
    if (count := _positive_count(text)) > _MOST_STEP_TOKENS:
        raise ValueError(f"a number from 1 to {_MOST_STEP_TOKENS:,}")
    return count


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) <= 1:
        raise ValueError("a share above 0 and up to 1, such as 0.9")
    return float(text)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[text.lower()]


_READERS: dict[str, Callable[[str], GivenValue]] = {
    "max-num-seqs": _positive_count,
    "max-num-batched-tokens": _step_tokens,
    "max-cudagraph-capture-size": _step_tokens,
    "kv-cache-memory-bytes": _positive_count,
    "gpu-memory-utilization": _share,
    "long-prefill-token-threshold": _count,
    "enable-prefix-caching": _switch,
    "enforce-eager": _switch,
    "max-model-len": _positive_count,
}
SETTING_NAMES = tuple(_READERS)  # each is a flag of vLLM's
_READERS[DRAFT_TOKENS] = _count


def with_changes(settings: EngineSettings, changes: Mapping[str, GivenValue]) -> EngineSettings:
    """Raises UnknownSetting, RefusedSettings, CannotSimulate, or UsageError for a value that cannot be read."""
    read = dict(read_setting(name, value) for name, value in changes.items())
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
    """Each of SETTING_NAMES, and the length of any drafts, as vLLM would resolve it."""
    values = {name: getattr(settings, name.replace("-", "_")) for name in SETTING_NAMES}
    if settings.drafts:
        values[DRAFT_TOKENS] = settings.drafts.tokens
    return values | {"max-cudagraph-capture-size": max(settings.graph_sizes, default=0)}


def setting_name(given_name: str) -> str:
    """As in SETTING_NAMES, or DRAFT_TOKENS. Raises UnknownSetting."""
    name = given_name.strip().lstrip("-").replace("_", "-")
    if name not in _READERS:
        near = get_close_matches(name, _READERS, 1, 0.8)
        remedy = f"Did you mean {near[0]}?" if near else f"These can: {', '.join(_READERS)}."
        raise UnknownSetting(f"{given_name!r} is not a setting that can be predicted.", remedy)
    return name


def read_setting(given_name: str, value: GivenValue) -> tuple[str, GivenValue]:
    name = setting_name(given_name)
    try:
        return name, _READERS[name](str(value).strip())
    except ValueError as error:
        raise UsageError(f"{name} cannot be {value!r}.", f"Give {error}.") from error


def _cache_blocks(before: EngineSettings, after: EngineSettings) -> int:
    """Memory that the utilization adds or takes all goes to the cache, or comes from it."""
    if after.kv_cache_memory_bytes:
        if after.kv_cache_memory_bytes == before.kv_cache_memory_bytes:
            return before.cache_blocks
        return after.kv_cache_memory_bytes // _known(before.block_bytes, "the bytes of a block of the KV cache")
    if after.gpu_memory_utilization == before.gpu_memory_utilization:
        return before.cache_blocks
    if before.gpu_memory_utilization is None or after.gpu_memory_utilization is None:
        raise CannotSimulate("The run does not record its gpu-memory-utilization.", MEASURE_IT)
    added_share = after.gpu_memory_utilization - before.gpu_memory_utilization
    added_bytes = round(added_share * _known(before.gpu_memory_bytes, "the GPU's memory"))
    return before.cache_blocks + added_bytes // _known(before.block_bytes, "the bytes of a block of the KV cache")


def _known(size_bytes: int | None, what: str) -> int:
    if not size_bytes:
        raise CannotSimulate(f"The run does not tell {what}, so the new cache's size is unknown.", MEASURE_IT)
    return size_bytes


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
