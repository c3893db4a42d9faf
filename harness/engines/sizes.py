"""Sizes that are summed over an engine's workers."""

from collections.abc import Iterable, Sequence

from harness.analysis.base.stats import total
from harness.analysis.runfolder.manifest import EngineInfo


def total_bytes(sizes: Iterable[int | None]) -> int | None:
    """Their `total`, as a whole number: unknown if any of them is."""
    summed = total(sizes)
    return None if summed is None else int(summed)


def joined_ranks(parts: Sequence[EngineInfo], ranks: int) -> EngineInfo:
    """Each part describes a rank as if it were the only one. Sizes are unknown if some are on other machines."""
    engine = parts[0].copy()
    engine["gpu_uuids"] = [uuid for part in parts for uuid in part["gpu_uuids"] or ()]
    if ranks > 1:
        parts = parts if len(parts) == ranks else []
        engine["model"]["parameters"] = None  # ranks repeat some
        engine["model"]["weight_bytes"] = total_bytes([part["model"]["weight_bytes"] for part in parts])
        engine["allocated_bytes"] = total_bytes([part["allocated_bytes"] for part in parts])
        engine["reserved_bytes"] = total_bytes([part["reserved_bytes"] for part in parts])
    return engine
