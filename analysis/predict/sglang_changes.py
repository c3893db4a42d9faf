"""Other settings for SGLang, by the names of its flags, with what it derives from them and what it refuses."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.analysis.predict.flag_values import (
    GivenValue,
    Reader,
    RefusedSettings,
    known_bytes,
    read_positive_count,
    read_share,
    read_step_tokens,
    read_switch,
)
from harness.analysis.predict.settings import MEASURE_IT, CannotSimulate
from harness.analysis.predict.sglang_settings import NO_GRAPHS, SglangSettings
from harness.analysis.runfolder.limits import EngineOptions, Graphs
from harness.analysis.runfolder.sglang_command import SglangCommand
from harness.analysis.runfolder.sglang_limits import USUAL_BACKENDS

_NO_CHUNKS = -1
_FEWEST_SLOTS, _MOST_SLOTS, _SLOTS_PER_CONTEXT = 2048, 4096, 512  # where SGLang chooses them
# Unless it is given a fraction, it keeps this much memory for each token of a chunk, and no less in all on a large GPU.
_CHUNK_TOKEN_BYTES, _LEAST_CHUNK_TOKENS = 1.5 * 2**20, 2048
_LEAST_KEPT_BYTES, _LARGE_GPU_BYTES = 10 * 2**30, 60 * 2**30
_SMALL_PROMPT_GRAPHS = (
    *range(4, 33, 4),
    *range(48, 257, 16),
    *range(288, 513, 32),
    *range(576, 1025, 64),
    *range(1280, 4097, 256),
)
_SMALL_DECODE_GRAPHS = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 512, 16))


def _in_digits(text: str) -> str:
    """SGLang also takes 8k and 8Ki."""
    return str(SglangCommand((f"--max-total-tokens={text}",)).settings["max_total_tokens"])


def _read_cache_tokens(text: str) -> int:
    return read_positive_count(_in_digits(text))


def _read_tokens(text: str) -> int:
    return read_step_tokens(_in_digits(text))


def _read_chunk(text: str) -> int:
    return _NO_CHUNKS if text == str(_NO_CHUNKS) else _read_tokens(text)


def _read_factor(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise ValueError("a number from 0 up, such as 1.3")
    return float(text)


def _read_sizes(text: str) -> str:
    """With commas between them, in rising order."""
    sizes = {read_step_tokens(size) for size in re.split(r"[\s,]+", text.strip("[]"))}
    return ",".join(map(str, sorted(sizes)))


READERS: dict[str, Reader] = {
    "max-running-requests": read_positive_count,
    "chunked-prefill-size": _read_chunk,
    "max-prefill-tokens": _read_tokens,
    "enable-mixed-chunk": read_switch,
    "schedule-conservativeness": _read_factor,
    "max-total-tokens": _read_cache_tokens,
    "mem-fraction-static": read_share,
    "disable-radix-cache": read_switch,
    "disable-overlap-schedule": read_switch,
    "cuda-graph-max-bs-decode": read_step_tokens,
    "cuda-graph-max-bs-prefill": read_step_tokens,
    "cuda-graph-bs-decode": _read_sizes,
    "cuda-graph-bs-prefill": _read_sizes,
    "disable-decode-cuda-graph": read_switch,
    "disable-prefill-cuda-graph": read_switch,
    "context-length": _read_cache_tokens,
}


def by_name(settings: SglangSettings) -> dict[str, GivenValue | None]:
    return {
        "max-running-requests": settings.max_num_seqs,
        "chunked-prefill-size": settings.chunk_tokens or _NO_CHUNKS,
        "max-prefill-tokens": settings.max_prefill_tokens,
        "enable-mixed-chunk": settings.enable_mixed_chunk,
        "schedule-conservativeness": settings.schedule_conservativeness,
        "max-total-tokens": settings.cache_tokens,
        "mem-fraction-static": settings.mem_fraction_static,
        "disable-radix-cache": not settings.enable_prefix_caching,
        "disable-overlap-schedule": not settings.async_scheduling,
        "cuda-graph-max-bs-decode": max(settings.decode_graphs.sizes, default=0),
        "cuda-graph-max-bs-prefill": max(settings.prompt_graphs.sizes, default=0),
        "disable-decode-cuda-graph": not settings.decode_graphs.sizes,
        "disable-prefill-cuda-graph": not settings.prompt_graphs.sizes,
        "context-length": settings.max_model_len,
    }


def as_options(settings: SglangSettings, measured: SglangSettings, recorded: EngineOptions) -> EngineOptions:
    before = by_name(measured)
    options: dict[str, Any] = {
        name.replace("-", "_"): value for name, value in by_name(settings).items() if value != before[name]
    }
    for phase, graphs in ("decode", settings.decode_graphs), ("prefill", settings.prompt_graphs):
        backend = recorded.get(f"cuda_graph_backend_{phase}")
        backend = USUAL_BACKENDS[phase] if backend in (None, "disabled") else backend
        options[f"cuda_graph_backend_{phase}"] = backend if graphs.sizes else "disabled"
        options[f"cuda_graph_bs_{phase}"] = list(graphs.sizes)
    return options | {"max_total_tokens": settings.max_total_tokens}


def with_changes(settings: SglangSettings, changes: Mapping[str, GivenValue]) -> SglangSettings:
    if not changes:
        return settings
    asked: dict[str, Any] = {**by_name(settings), "max-total-tokens": settings.max_total_tokens, **changes}
    chunk_tokens = None if asked["chunked-prefill-size"] == _NO_CHUNKS else asked["chunked-prefill-size"]
    changed = replace(
        settings,
        given=settings.given | set(changes),
        chunk_tokens=chunk_tokens,
        max_prefill_tokens=asked["max-prefill-tokens"],
        max_num_batched_tokens=min(filter(None, (chunk_tokens, asked["max-prefill-tokens"]))),
        enable_mixed_chunk=asked["enable-mixed-chunk"],
        schedule_conservativeness=asked["schedule-conservativeness"],
        max_total_tokens=asked["max-total-tokens"],
        mem_fraction_static=asked["mem-fraction-static"],
        enable_prefix_caching=not asked["disable-radix-cache"],
        async_scheduling=not asked["disable-overlap-schedule"],
        max_model_len=asked["context-length"],
    )
    changed = replace(changed, mem_fraction_static=_fraction(settings, changed))
    changed = replace(changed, cache_blocks=_cache_tokens(settings, changed) // changed.block_tokens)
    _check(changed)
    changed = replace(changed, max_num_seqs=_slots(settings, changed, asked["max-running-requests"]))
    return replace(
        changed,
        decode_graphs=_decode_graphs(settings, changed, changes),
        prompt_graphs=_prompt_graphs(settings, changed, changes),
    )


def _fraction(before: SglangSettings, after: SglangSettings) -> float | None:
    fraction, gpu_bytes = after.mem_fraction_static, after.gpu_memory_bytes
    old, new = (max(one.chunk_tokens or one.max_prefill_tokens, _LEAST_CHUNK_TOKENS) for one in (before, after))
    if old == new or "mem-fraction-static" in after.given or not (fraction and gpu_bytes):
        return fraction
    kept_bytes = (1 - fraction) * gpu_bytes + (new - old) * _CHUNK_TOKEN_BYTES
    return round(1 - max(kept_bytes, _LEAST_KEPT_BYTES if gpu_bytes > _LARGE_GPU_BYTES else 0) / gpu_bytes, 3)


def _cache_tokens(before: SglangSettings, after: SglangSettings) -> int:
    """What its fraction of the memory holds beside the weights, up to max-total-tokens."""
    limit = after.max_total_tokens or math.inf
    was_limited = before.cache_tokens + before.block_tokens > (before.max_total_tokens or math.inf)
    if before.mem_fraction_static == after.mem_fraction_static and (limit <= before.cache_tokens or not was_limited):
        return int(min(limit, before.cache_tokens))
    if was_limited and not after.on_gpu:
        return int(limit)
    if before.mem_fraction_static is None or after.mem_fraction_static is None:
        raise CannotSimulate("The run does not record its mem-fraction-static.", MEASURE_IT)
    gpu_bytes = known_bytes(before.gpu_memory_bytes, "the GPU's memory")
    token_bytes = known_bytes(before.block_bytes, "the bytes of a page of the KV cache") / before.block_tokens
    cache_bytes = before.cache_tokens * token_bytes
    if was_limited:
        cache_bytes = max(before.mem_fraction_static * gpu_bytes - before.weight_bytes, cache_bytes)
    cache_bytes += (after.mem_fraction_static - before.mem_fraction_static) * gpu_bytes
    return int(min(limit, cache_bytes / token_bytes))


def _slots(before: SglangSettings, after: SglangSettings, asked: int) -> int:
    is_same_cache = (before.cache_tokens, before.max_model_len) == (after.cache_tokens, after.max_model_len)
    if "max-running-requests" not in after.given and after.plain_cache and not is_same_cache:
        asked = min(max(_SLOTS_PER_CONTEXT * after.cache_tokens // after.max_model_len, _FEWEST_SLOTS), _MOST_SLOTS)
    return min(asked, after.cache_tokens // 2)


def _decode_graphs(before: SglangSettings, after: SglangSettings, changes: Mapping[str, GivenValue]) -> Graphs:
    """None is larger than the slots."""
    graphs, largest = before.decode_graphs, int(changes.get("cuda-graph-max-bs-decode", 0))
    if not _has_graphs(before, graphs, "decode", changes):
        return NO_GRAPHS
    sizes = set(graphs.sizes)
    if not largest and graphs.largest == before.max_num_seqs < after.max_num_seqs:  # the slots had cut them short
        largest = before.largest_decode_graph
    if largest:
        sizes = {size for size in (*_SMALL_DECODE_GRAPHS, *range(512, largest, 32), largest) if size <= largest}
    sizes = _listed("decode", changes) or sizes
    return _with_sizes(graphs, {min(size, after.max_num_seqs) for size in sizes})


def _prompt_graphs(before: SglangSettings, after: SglangSettings, changes: Mapping[str, GivenValue]) -> Graphs:
    """Unless it is told otherwise, it has them for a whole chunk."""
    graphs, largest = before.prompt_graphs, int(changes.get("cuda-graph-max-bs-prefill", 0))
    if not _has_graphs(before, graphs, "prefill", changes):
        return NO_GRAPHS
    if listed := _listed("prefill", changes):
        return _with_sizes(graphs, listed)
    follows_chunk = graphs.sizes == _prompt_sizes(before, before.chunk_tokens or 0)
    if not largest and follows_chunk and "cuda-graph-max-bs-prefill" not in after.given:
        return _with_sizes(graphs, set(_prompt_sizes(after, after.chunk_tokens or 0)))
    return _with_sizes(graphs, set(_prompt_sizes(after, largest))) if largest else graphs


def _listed(phase: str, changes: Mapping[str, GivenValue]) -> set[int]:
    return {int(size) for size in str(changes.get(f"cuda-graph-bs-{phase}", "")).split(",") if size}


def _prompt_sizes(settings: SglangSettings, largest: int) -> tuple[int, ...]:
    if "context-length" in settings.given:
        largest = min(largest, settings.max_model_len)
    largest = min(largest, settings.max_total_tokens or largest)
    return tuple(size for size in (*_SMALL_PROMPT_GRAPHS, *range(4608, largest + 1, 512)) if size <= largest)


def _has_graphs(before: SglangSettings, graphs: Graphs, phase: str, changes: Mapping[str, GivenValue]) -> bool:
    switch, size = f"disable-{phase}-cuda-graph", f"cuda-graph-max-bs-{phase}"
    if changes.get(switch):
        return False
    if not graphs.sizes and (switch in changes or size in changes or _listed(phase, changes)):
        raise CannotSimulate(f"The run's server has no {phase} graphs, so nothing tells their time.", MEASURE_IT)
    if size in changes and f"cuda-graph-bs-{phase}" in before.given and not _listed(phase, changes):
        raise RefusedSettings(
            f"SGLang ignores {size} beside the server's own list of graph sizes.", f"Set cuda-graph-bs-{phase} instead."
        )
    return bool(graphs.sizes)


def _with_sizes(graphs: Graphs, sizes: set[int]) -> Graphs:
    return replace(graphs, largest=max(sizes), sizes=tuple(sorted(sizes))) if sizes else NO_GRAPHS


def _check(settings: SglangSettings) -> None:
    if settings.chunk_tokens and settings.chunk_tokens % settings.block_tokens:
        raise RefusedSettings(
            f"SGLang refuses a chunked-prefill-size that is no multiple of its page size ({settings.block_tokens}).",
            "Round it.",
        )
    if settings.longest_request_tokens < 2:
        raise RefusedSettings(
            "These settings leave SGLang no room for a request.",
            "Raise mem-fraction-static, max-total-tokens or context-length.",
        )
