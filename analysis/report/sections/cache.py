"""The prefix cache of each load, and its conversations by turn."""

from collections.abc import Sequence
from typing import TypeVar

from harness.analysis.base import numbers
from harness.analysis.base.numbers import Number
from harness.analysis.report import common
from harness.analysis.report.charts.model import Chart, ChartAxis, Series, percent
from harness.analysis.report.table import Table
from harness.analysis.schema.cache import MISS_CAUSES, NEEDED_SHARE, LoadCache, MissCause, misses_by_cause
from harness.analysis.schema.serving import Conversations, Load, Percentiles, TurnRow
from harness.analysis.schema.summary import Summary
from harness.analysis.serving.cache.notable import shares_text
from harness.analysis.serving.featured import featured_load

_CAUSES: dict[MissCause, tuple[str, str]] = {  # its name and its colour
    "evicted": ("Evicted", "#D1495B"),
    "other_replica": ("Other replica", "#7B5CD6"),
    "not_computed": ("Not yet computed", "#6FBFC9"),
    "retokenized": ("Retokenized", "#E79AC9"),
    "rounding": ("Block rounding", "#B5C25A"),
    "caching_off": ("Caching off", "#8C6D46"),
    "unexplained": ("Unexplained", "#5F6F86"),
}
_HIT_COLOUR, _NEW_COLOUR = "#009E73", "#C5CDD9"
_MOST_BARS, _MOST_LINES = 40, 4
_PERCENT = ChartAxis("% of prompt tokens")
_NEEDED_NOTE = f"Needed is the cache that would get {NEEDED_SHARE:.0%} of the hits that no limit would: an estimate."

_Part = TypeVar("_Part")
_Cached = Sequence[tuple[Load, LoadCache]]
_Talking = Sequence[tuple[Load, Conversations]]


def tables(summary: Summary) -> list[Table]:
    cached, talking = _cached(summary), _talking(summary)
    return common.present(
        _table("Prefix cache", [_worth(load, cache) for load, cache in cached], _NEEDED_NOTE, _worth_note(cached)),
        _table("Why reusable tokens were missed", _misses(cached)),
        _table("Conversations", [_whole(load, conversations) for load, conversations in talking], "Times are medians."),
    )


def turns(summary: Summary, *, brief: bool) -> Table | None:
    talking = _few(_talking(summary), summary, 1) if brief else _talking(summary)
    return _table("Turns", [_turn(load, turn) for load, conversations in talking for turn in conversations["turns"]])


def charts(summary: Summary) -> list[Chart]:
    cached, talking = _cached(summary), _few(_talking(summary), summary, _MOST_LINES)
    return [
        _tokens_chart(_few(cached, summary, _MOST_BARS)),
        _sizes_chart(_few(cached, summary, _MOST_LINES)),
        _ttft_chart(talking),
        _turn_hits_chart(talking),
    ]


def _cached(summary: Summary) -> _Cached:
    return [(load, load["cache"]) for load in summary["loads"] if load["cache"] and shares_text(load)]


def _talking(summary: Summary) -> _Talking:
    return [(load, load["conversations"]) for load in summary["loads"] if load["conversations"]]


def _few(pairs: Sequence[tuple[Load, _Part]], summary: Summary, most: int) -> list[tuple[Load, _Part]]:
    featured = featured_load(summary["loads"])
    return common.first_few(pairs, most, keeping=next((pair for pair in pairs if pair[0] is featured), None))


def _table(title: str, rows: Sequence[common.Entries], *notes: str) -> Table | None:
    return common.tabulate(title, rows, *notes, optional=list(rows[0]) if rows else ())


def _worth(load: Load, cache: LoadCache) -> common.Entries:
    return {
        **common.about_load(common.cell_of(load)),
        "Hit": numbers.share(load["cached_share"]),
        "Possible": numbers.share(cache["reusable_share"]),
        "Cache tokens": numbers.count(cache["capacity_tokens"]),
        "Needed": numbers.count(cache["needed_tokens"]),
        "Time saved": numbers.milliseconds(cache["saved_ms"]),
        "Time lost": numbers.milliseconds(cache["lost_ms"]),
        "J saved": numbers.plain(cache["saved_j"]),
        "J lost": numbers.plain(cache["lost_j"]),
    }


def _worth_note(cached: _Cached) -> str:
    if not any(cache["saved_ms"] or cache["lost_ms"] or cache["saved_j"] or cache["lost_j"] for _, cache in cached):
        return ""
    return "Time and joules are of prefill over the whole load, estimated from the run's own fits."


def _misses(cached: _Cached) -> list[common.Entries]:
    missing = [(load, cache, misses_by_cause(cache)) for load, cache in cached if cache["missed_tokens"]]
    causes = [cause for cause in MISS_CAUSES if any(counts.get(cause) for *_, counts in missing)]
    return [
        {
            **common.about_load(common.cell_of(load)),
            "Missed": numbers.count(cache["missed_tokens"]),
            **{_CAUSES[cause][0]: numbers.count(counts.get(cause)) for cause in causes},
        }
        for load, cache, counts in missing
    ]


def _median(times: Percentiles | None) -> Number:
    return numbers.milliseconds(times["median"] if times else None)


def _whole(load: Load, conversations: Conversations) -> common.Entries:
    return {
        **common.about_load(common.cell_of(load)),
        "Started": numbers.count(conversations["started"]),
        "Completed": numbers.count(conversations["completed"]),
        "Turns not sent": numbers.count(conversations["not_sent"]),
        "Whole time": _median(conversations["duration_ms"]),
        "Without think time": _median(conversations["answering_ms"]),
    }


def _turn(load: Load, turn: TurnRow) -> common.Entries:
    first, last = turn["turn"], turn["last_turn"]
    return {
        **common.about_load(common.cell_of(load)),
        "Turn": Number(str(first) if first == last else f"{first}-{last}", first),
        "Completed": numbers.count(turn["completed"]),
        "Mean prompt": numbers.plain(turn["prompt_tokens"]),
        "TTFT median": _median(turn["ttft_ms"]),
        "TTFT p90": numbers.milliseconds(turn["ttft_ms"]["p90"] if turn["ttft_ms"] else None),
        "Hit": numbers.share(turn["cached_share"]),
        "Possible": numbers.share(turn["reusable_share"]),
    }


def _tokens_chart(cached: _Cached) -> Chart:
    known = [(load, cache) for load, cache in cached if cache["missed_tokens"] is not None]
    cells = [common.cell_of(load) for load, _ in known]
    new_tokens = [max((load["prompt_tokens"] or 0) - (cache["reusable_tokens"] or 0), 0) for load, cache in known]
    parts: dict[tuple[str, str], Sequence[float | None]] = {
        ("Hit", _HIT_COLOUR): [cache["hit_tokens"] for _, cache in known],
        **{_CAUSES[cause]: [misses_by_cause(cache).get(cause) for _, cache in known] for cause in MISS_CAUSES},
        ("New text", _NEW_COLOUR): new_tokens,
    }
    series = [Series.of_cells(name, cells, y, colour=colour) for (name, colour), y in parts.items() if any(y)]
    note = "A cache without a limit would have hit all but the new text."
    return Chart("cache_tokens", "Prompt tokens: hit, missed and new", ChartAxis(""), _PERCENT, series, "shares", note)


def _sizes_chart(cached: _Cached) -> Chart:
    series = []
    for slot, (load, cache) in enumerate(cached):
        if sizes := cache["by_size"]:
            tokens, shares = [size["tokens"] for size in sizes], [100 * size["cached_share"] for size in sizes]
            series.append(Series(load["name"], tokens, shares, slot=slot, cells=[common.cell_of(load)] * len(sizes)))
    ran = [(load, cache["capacity_tokens"]) for load, cache in cached if cache["by_size"]]
    largest = max((cache["by_size"][-1]["tokens"] for _, cache in cached if cache["by_size"]), default=0)
    if ran := [(load, tokens) for load, tokens in ran if tokens and tokens <= largest]:
        x, y = [tokens or 0 for _, tokens in ran], [percent(load["cached_share"]) for load, _ in ran]
        series.append(Series("as it ran", x, y, style="points", colour=_HIT_COLOUR, slot=len(cached)))
    axis = ChartAxis("KV cache of each replica (tokens)", from_zero=True)
    note = "Estimated, for the requests at the times and on the replicas that they had."
    return Chart("cache_sizes", "Hits by the cache's size", axis, _PERCENT, series, note=note)


def _turn_axis(talking: _Talking) -> ChartAxis:
    last = max((turn["turn"] for _, conversations in talking for turn in conversations["turns"]), default=1)
    return ChartAxis("Turn", ticks=list(range(1, last + 1, 1 + last // 12)))


def _ttft_chart(talking: _Talking) -> Chart:
    series = []
    for load, conversations in talking:
        times = {turn["turn"]: turn["ttft_ms"] for turn in conversations["turns"] if turn["ttft_ms"]}
        series.append(
            Series(
                load["name"],
                list(times),
                [one["median"] for one in times.values()],
                [one["median_low"] for one in times.values()],
                [one["median_high"] for one in times.values()],
                cells=[common.cell_of(load)] * len(times),
            )
        )
    return Chart("turn_ttft", "Time to first token by turn", _turn_axis(talking), ChartAxis("Median TTFT (ms)"), series)


def _turn_hits_chart(talking: _Talking) -> Chart:
    series = []
    for slot, (load, conversations) in enumerate(talking):
        rows = conversations["turns"]
        x, cells = [turn["turn"] for turn in rows], [common.cell_of(load)] * len(rows)
        hit, possible = [percent(t["cached_share"]) for t in rows], [percent(t["reusable_share"]) for t in rows]
        series.append(Series(f"{load['name']}: hit", x, hit, slot=slot, cells=cells))
        series.append(Series(f"{load['name']}: possible", x, possible, style="guide"))
    return Chart("turn_hits", "Prefix cache hits by turn", _turn_axis(talking), _PERCENT, series)
