"""Nested dicts as flat lists."""

from collections.abc import Iterator, Mapping
from typing import Any


def flattened(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is no dict, None included, under its dotted key."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
