"""Charts across the loads of a run, and the waterfalls of single requests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, cast

from harness.analysis.base import numbers
from harness.analysis.base.stats import known
from harness.analysis.base.text import listed
from harness.analysis.report import common
from harness.analysis.report.charts.model import CAUSE_COLOURS, PHASE_COLOURS, Chart, ChartAxis, Series
from harness.analysis.report.charts.sweeps import is_wide
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.serving import TIME_CAUSES, Load
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.timeline import Life, Story, Timeline
from harness.analysis.serving.featured import featured_load

_Point = tuple[float | None, float | None, float | None]  # a value and the ends of its error bar
_Measures = Mapping[str, Callable[[Load], _Point]]  # by the series' name
_Intensity = Literal["rate", "concurrency", "speed"]
_Latency = Literal["ttft_ms", "tpot_ms", "e2e_ms"]

_INTENSITIES: dict[_Intensity, str] = {
    "rate": "Offered rate (requests/s)",
    "concurrency": "Concurrent requests",
    "speed": "Replay speed (×)",
}
_LATENCIES: dict[_Latency, tuple[str, str]] = {
    "ttft_ms": ("Time to first token", "TTFT (ms)"),
    "tpot_ms": ("Time per output token", "TPOT (ms)"),
    "e2e_ms": ("End-to-end time", "End-to-end (ms)"),
}
_MOST_TICKS = 8
_MOST_BARS = 40


def latency(summary: Summary) -> list[Chart]:
    """Latency, the share within the SLO, and throughput, against what the loads vary."""
    slo = summary["slo"]
    note = "Completed requests, with 95% intervals. A missing whisker means too few requests to bound it."
    charts = [
        _against(summary, key.removesuffix("_ms"), *names, _percentiles(key), note, limit=slo[key] if slo else None)
        for key, names in _LATENCIES.items()
    ]
    within: _Measures = {"within the SLO": lambda load: _scaled(load["slo_share"], 100)}
    rates: _Measures = {
        "completed": lambda load: _scaled(load["requests_per_s"]),
        "within the SLO": lambda load: _scaled(load["goodput_per_s"]),
    }
    tokens: _Measures = {"Output tokens/s": lambda load: _scaled(load["tokens_per_s"])}
    whole = "Over a load's whole time, until its last request ended."
    share = 100 * slo["share"] if slo else None
    return [
        *charts,
        _against(summary, "slo", "Requests within the SLO", "% of requests", within, "A failure is a miss.", share),
        _against(summary, "goodput", "Throughput and goodput" if slo else "Throughput", "Requests/s", rates, whole),
        _against(summary, "tokens", "Token throughput", "Output tokens/s", tokens, whole),
    ]


def energy(summary: Summary) -> list[Chart]:
    note = "All of the load's joules, idle power included, with their 95% interval."
    per_request: _Measures = {"J/request": lambda load: _joules(load, load["j_per_request"])}
    per_token: _Measures = {"J/output token": lambda load: _joules(load, load["j_per_output_token"])}
    costs: _Measures = {
        "GPU time": lambda load: _scaled(load["gpu_cost_per_million_tokens"]),
        "energy": lambda load: _scaled(load["energy_cost_per_million_tokens"]),
    }
    if any(load["gpu_cost_per_million_tokens"] and load["energy_cost_per_million_tokens"] for load in summary["loads"]):
        costs = {"total": lambda load: _scaled(load["cost_per_million_tokens"]), **costs}
    priced = "In the currency of the given prices."
    return [
        _against(summary, "energy_per_request", "Energy per request", "J/request", per_request, note),
        _against(summary, "energy_per_token", "Energy per output token", "J/output token", per_token, note),
        _against(summary, "cost", "Cost", "Cost per million output tokens", costs, priced),
    ]


def causes(summary: Summary) -> list[Chart]:
    def chart(name: str, until: str, key: Literal["ttft_split", "e2e_split"]) -> Chart:
        splits = {
            common.cell_of(load): cast(dict[str, float], load[key])
            for load in summary["loads"][:_MOST_BARS]
            if load[key]
        }
        series = [
            Series.of_cells(common.CAUSE_NAMES[cause], list(splits), times_ms, colour=CAUSE_COLOURS[cause])
            for cause in TIME_CAUSES
            if any(times_ms := [split[f"{cause}_ms"] for split in splits.values()])
        ]
        title, axis = f"Time until the {until} token, by cause", ChartAxis("Mean time (ms)")
        return Chart(name, title, ChartAxis(""), axis, series, "stacked", common.CAUSES_NOTE)

    return [chart("load_ttft_causes", "first", "ttft_split"), chart("load_e2e_causes", "last", "e2e_split")]


def _scaled(value: float | None, factor: float = 1) -> _Point:
    return None if value is None else value * factor, None, None


def _joules(load: Load, each_j: float | None) -> _Point:
    total, low, high = load["energy_j"], load["energy_low_j"], load["energy_high_j"]
    if each_j is None or not total or low is None or high is None:
        return each_j, None, None
    return each_j, each_j * low / total, each_j * high / total


def _percentiles(key: _Latency) -> _Measures:
    def measure(name: str) -> Callable[[Load], _Point]:
        def point(load: Load) -> _Point:
            stats = cast(dict[str, Any], load[key] or {})
            return stats.get(name), stats.get(f"{name}_low"), stats.get(f"{name}_high")

        return point

    return {name: measure(name) for name in ("median", "p90", "p99")}


def _against(
    summary: Summary, name: str, title: str, unit: str, measures: _Measures, note: str, limit: float | None = None
) -> Chart:
    every = summary["loads"]
    counts: dict[_Intensity, int] = {each: sum(load[each] is not None for load in every) for each in _INTENSITIES}
    key: _Intensity = max(counts, key=counts.__getitem__)
    loads = sorted((load for load in every if load[key] is not None), key=lambda load: load[key] or 0)
    x = [float(load[key] or 0) for load in loads]
    series = []
    for slot, (label, measure) in enumerate(measures.items() if loads else ()):
        y, low, high = zip(*map(measure, loads), strict=True)
        if known(y):
            series.append(
                Series(
                    label,
                    x,
                    y,
                    low,
                    high,
                    [load["name"] for load in loads],
                    slot=slot,
                    cells=[common.cell_of(load) for load in loads],
                )
            )
    values = [value for one in series for value in known([*one.y, *one.low, *one.high])] + known([limit])
    log = is_wide(values) and name != "slo"
    if series and limit is not None:
        span = [x[0], x[-1]] if x[0] < x[-1] else [0.9 * x[0], 1.1 * x[0]]
        label = f"SLO, {limit:,g}{'%' if name == 'slo' else ' ms'}"
        series.append(Series(label, span, [limit, limit], style="guide"))
    if series and key == "rate" and summary["capacity"] and (rate := summary["capacity"]["rate"]):
        label = f"capacity, {'' if summary['capacity']['next_rate'] else 'at least '}{rate:,g}/s"
        series.append(Series(label, [rate, rate], [min(values) if log else 0, max(values)], style="mark"))
    ticks = sorted(set(x))
    x_axis = ChartAxis(_INTENSITIES[key], log=is_wide(x), ticks=ticks if _are_apart(ticks) else ())
    note = " ".join([note, *_doubts(loads, of_tokens="token" in title.lower() or name == "cost")])
    return Chart(f"load_{name}", title, x_axis, ChartAxis(unit, log=log), series, note=note)


def _are_apart(ticks: Sequence[float]) -> bool:
    """A capacity search ends with rates so close that their labels would collide."""
    return len(ticks) <= _MOST_TICKS and all(
        high / low > 1.5 if is_wide(ticks) else high - low > 0.08 * (ticks[-1] - ticks[0])
        for low, high in pairwise(ticks)
    )


def _doubts(loads: Sequence[Load], *, of_tokens: bool) -> Iterator[str]:
    doubts: dict[str, Callable[[Load], object]] = {
        "The client was the limit": lambda load: load["client_limited"],
        "The queue was still growing": lambda load: load["queue_growing"],
        "The load was cut short": lambda load: load["status"] == "cut",
        "Requests failed": lambda load: load["failed"],
        "Token counts are estimates": lambda load: of_tokens and load["tokens_estimated"],
    }
    for doubt, applies in doubts.items():
        if names := [load["name"] for load in loads if applies(load)]:
            yield f"{doubt} at {listed(names, 4)}."


def waterfalls(summary: Summary, timelines: Sequence[Timeline]) -> list[Chart]:
    """Two charts for each request, of which the page shows one request's at a time. The worst load comes first."""
    featured = featured_load(summary["loads"])
    stories = [story for timeline in timelines for story in timeline.get("stories", [])]
    stories.sort(key=lambda story: (not story["asked"], not featured or story["load"] != featured["name"]))
    charts = []
    for story in stories:
        load, number = story["load"], story["request"]
        stem, title = f"request_{load}_{number}", f"Request {number} at {load}"
        own: dict[str, Any] = {
            "kind": "spans",
            "cell": CellId(load, None),
            "spare": not story["asked"] and story is not stories[0],
        }
        own["option"] = title + (f" ({story['reason']})" if story["reason"] else "")
        said = f"It {story['explanation']}. " if story["explanation"] else ""
        said += (
            ""
            if story["energy_j"] is None
            else f"It is allocated {numbers.plain(story['energy_j'], 'J').text} above idle. "
        )
        others, count = len(story["lives"]) - 1, f"{story['neighbours']:,}"
        which = f", of which {others} with long prompts are shown" if others < story["neighbours"] else ""
        note = "" if story["split"] else said
        note += f"As the client saw it, up to its end. Requests that awaited a first token meanwhile: {count}{which}."
        axes = ChartAxis(""), ChartAxis("Time from its planned start (ms)")
        rows = [_row(life, story) for life in story["lives"]]
        charts.append(Chart(stem, f"{title}, among the others", *axes, _lives(story), note=note, order=rows, **own))
        if story["split"]:
            axes, note = (ChartAxis(""), ChartAxis("Time, summed (ms)")), said + common.CAUSES_NOTE
            charts.append(Chart(f"{stem}_causes", f"{title}, by cause", *axes, _by_cause(story), note=note, **own))
    return charts


def _row(life: Life, story: Story) -> str:
    tokens = "" if life["prompt_tokens"] is None else f": {life['prompt_tokens']:,} tokens"
    return f"{'► ' * (life['request'] == story['request'])}request {life['request']}{tokens}"


def _lives(story: Story) -> list[Series]:
    """The others' bars are cut off at the end of this request."""
    [own] = [life for life in story["lives"] if life["request"] == story["request"]]
    colours = {
        "until its first token": PHASE_COLOURS["prefill"],
        "another's, until its first token": CAUSE_COLOURS["others_prefill"],
        "streaming": PHASE_COLOURS["decode"],
        "another's streaming": "#F3D9A0",
        "failed": CAUSE_COLOURS["preemption"],
    }
    waiting, other_waiting, streaming, other_streaming, failed = colours
    spans: dict[str, list[tuple[str, float, float]]] = {name: [] for name in colours}
    for life in story["lives"]:
        row, first_ms = _row(life, story), life["first_ms"]
        if first_ms is not None:
            spans[waiting if life is own else other_waiting].append((row, life["planned_ms"], first_ms))
        rest = failed if not life["completed"] else streaming if life is own else other_streaming
        spans[rest].append((row, life["planned_ms"] if first_ms is None else first_ms, life["end_ms"]))
    return [
        Series(
            name,
            [row for row, _, _ in kept],
            [min(end, own["end_ms"]) - start for _, start, end in kept],
            labels=[numbers.milliseconds(end - start).text for _, start, end in kept],
            starts=[start for _, start, _ in kept],
            colour=colours[name],
        )
        for name, every in spans.items()
        if (kept := [span for span in every if span[1] < own["end_ms"]])
    ]


def _by_cause(story: Story) -> list[Series]:
    split = cast(dict[str, float], story["split"])
    parts = {cause: time_ms for cause in TIME_CAUSES if (time_ms := split[f"{cause}_ms"]) > 1e-6}
    return [
        Series(name, [f"{name}: {text}"], [time_ms], labels=[text], starts=[start_ms], colour=CAUSE_COLOURS[cause])
        for (cause, time_ms), start_ms in zip(parts.items(), accumulate(parts.values(), initial=0.0), strict=False)
        for name, text in [(common.CAUSE_NAMES[cause], numbers.milliseconds(time_ms).text)]
    ]
