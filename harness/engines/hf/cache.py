"""Measures a cache by the tensors that it holds, so that hybrid models' recurrent states count too."""

from collections.abc import Iterator
from typing import Any

import torch

from harness.analysis.runfolder.manifest import CacheInfo


def cache_bytes(cache: Any) -> int | None:
    if cache is None:
        return None
    return sum(tensor.nbytes for tensor in _tensors(cache, set()) if tensor.dim() > 1)  # the rest are counters


def describe_cache(cache: Any, tokens: int) -> CacheInfo:
    """`cache` holds one request of this many tokens."""
    if cache is None:
        return CacheInfo()
    info = CacheInfo(kind=type(cache).__name__)
    layers = getattr(cache, "layers", None) or []
    if layers:
        info["layers"] = len(layers)
    if keys := attention_keys(cache):
        dtype = str(keys[0].dtype).removeprefix("torch.")
        info.update(CacheInfo(tensor_shape=list(keys[0].shape), tensor_tokens=tokens, dtype=dtype))
    if len(keys) < len(layers):
        info["kind"] += f" (keys and values in {len(keys)} of {len(layers)} layers)"
    return info


def attention_keys(cache: Any) -> list[Any]:
    """One tensor for each layer that attends to earlier tokens."""
    layers = getattr(cache, "layers", None) or []
    return [layer.keys for layer in layers if torch.is_tensor(getattr(layer, "keys", None)) and layer.keys.dim() > 1]


def _tensors(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, seen)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _tensors(vars(value), seen)
