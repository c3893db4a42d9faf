"""The prefix cache and the conversations of two loads. They explain a change in TTFT or joules, and are not judged."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from harness.analysis.base import numbers
from harness.analysis.compare import notes
from harness.analysis.compare.change import FigureId, bare_change, size_of
from harness.analysis.compare.load_pairs import LoadPair
from harness.analysis.compare.samples import Sample
from harness.analysis.compare.wording import place
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Metric
from harness.analysis.schema.serving import Load
from harness.analysis.serving.cache.notable import shares_text

_NOTABLE_POINTS = 0.05


def _of_cache(key: str, load: Load) -> float | None:
    return cast(dict[str, float | None], load["cache"] or {}).get(key)


def _conversation_ms(load: Load) -> float | None:
    whole = load["conversations"]["duration_ms"] if load["conversations"] else None
    return whole["median"] if whole else None


def _later_turns_ttft_ms(load: Load) -> float | None:
    later = [turn for turn in load["conversations"]["turns"] if turn["turn"] > 1] if load["conversations"] else []
    times = [turn["ttft_ms"] for turn in later if turn["ttft_ms"]]
    return sum(one["n"] * one["mean"] for one in times) / sum(one["n"] for one in times) if times else None


_READERS: dict[Metric, Callable[[Load], float | None]] = {
    "cached_share": lambda load: load["cached_share"],
    "reusable_share": partial(_of_cache, "reusable_share"),
    "evicted_tokens": partial(_of_cache, "evicted_tokens"),
    "other_replica_tokens": partial(_of_cache, "other_replica_tokens"),
    "needed_tokens": partial(_of_cache, "needed_tokens"),
    "cache_saved_ms": partial(_of_cache, "saved_ms"),
    "cache_lost_ms": partial(_of_cache, "lost_ms"),
    "cache_saved_j": partial(_of_cache, "saved_j"),
    "cache_lost_j": partial(_of_cache, "lost_j"),
    "later_turns_ttft_ms": _later_turns_ttft_ms,
    "conversation_median_ms": _conversation_ms,
}
CACHE_DETAILS = _READERS.keys() - {"cached_share"}  # too many for a table with a column for each figure


def cache_changes(pair: LoadPair) -> Iterator[Change]:
    """Of the figures that both loads have, unless both are 0."""
    if not pair.b or not any(load["conversations"] or shares_text(load) for load in (pair.a, pair.b)):
        return
    for metric, read in _READERS.items():
        a, b = read(pair.a), read(pair.b)
        if a is not None and b is not None and (a or b):
            figure = FigureId(CellId.of_load(pair.name), None, metric)
            yield bare_change(figure, Sample(a, pair.a["completed"]), Sample(b, pair.b["completed"]), notes.ONLY_SHOWN)


def hits_that_moved(changes: Sequence[Change]) -> list[str]:
    """A sentence on the load where they moved most."""
    hits = [change for change in changes if change["metric"] == "cached_share"]
    largest = max(hits, key=lambda change: abs(size_of(change) or 0), default=None)
    if not largest or abs(size_of(largest) or 0) < _NOTABLE_POINTS:
        return []
    before, after = numbers.share(largest["a"]).text, numbers.share(largest["b"]).text
    return [f"The prefix cache's hits{place(largest)} went from {before} to {after} of the prompt tokens."]
