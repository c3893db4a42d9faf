"""What a manifest holds under `watch`: what a watched server said of itself when the watch began."""

from typing import Any, TypedDict


class CacheFacts(TypedDict):
    """Of one engine, as its metrics tell."""

    cache_tokens: int | None
    cache_block_tokens: int | None
    prefix_caching: bool | None


class WatchRecord(TypedDict):
    engine: str  # vllm, sglang or llama.cpp
    options: dict[str, Any]  # the few settings that bear on its limits, by its own names
    slots: int | None  # of one engine
    cache: CacheFacts
