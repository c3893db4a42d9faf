"""Each pass over time: its cells, its phases, and the sensors' readings."""

from collections.abc import Sequence

from harness.analysis.base import numbers
from harness.analysis.base.stats import known
from harness.analysis.report.charts.model import Panel, Series, TimeChart
from harness.analysis.schema.summary import Summary
from harness.analysis.schema.timeline import Timeline, Track

_MOST_GPUS = 8
# A track's quantity: its panel's title, and the factor to that unit.
_PANELS = {
    "requests": ("Requests in flight", 1.0),
    "ttft_ms": ("TTFT (ms)", 1.0),
    "power_w": ("Power (W)", 1.0),
    "gpu_clock_mhz": ("GPU clock (MHz)", 1.0),
    "mem_clock_mhz": ("Memory clock (MHz)", 1.0),
    "memory_used_bytes": ("Memory used (GiB)", 2.0**-30),
}


def timelines(summary: Summary, passes: Sequence[Timeline]) -> list[TimeChart]:
    return [_timeline(summary, timeline, number) for number, timeline in enumerate(passes, 1)]


def _timeline(summary: Summary, timeline: Timeline, number: int) -> TimeChart:
    gpus = list(dict.fromkeys(track["gpu"] for track in timeline["tracks"] if track["gpu"]))
    shown = [
        track for track in timeline["tracks"] if track["gpu"] in ("", *gpus[:_MOST_GPUS]) and known(track["values"])
    ]
    panels, notes = [], []
    for quantity, (title, factor) in _PANELS.items():
        if not (tracks := [track for track in shown if track["quantity"] == quantity]):
            continue
        series = [_series(track, factor, gpus) for track in tracks]
        period_s = max(known([track["period_s"] for track in tracks]), default=None) if quantity == "power_w" else None
        levels = {value for one in series for value in known(one.y)}
        if quantity == "mem_clock_mhz" and len(levels) == 1:
            notes.append(f"The memory clock stays at {levels.pop():,.0f} MHz.")
            continue
        if quantity == "ttft_ms":
            notes.append("A request's TTFT stands at its planned time.")
            if summary["slo"] and (limit_ms := summary["slo"]["ttft_ms"]):
                span_s = [tracks[0]["time_s"][0], tracks[0]["time_s"][-1]]
                series.append(Series(f"SLO, {limit_ms:,g} ms", span_s, [limit_ms] * 2, style="guide"))
        if period_s:
            notes.append(_sensor_note(summary, period_s))
        panels.append(Panel(title, series, period_s))
    if any(len(track["values"]) < track["readings"] for track in shown if track["quantity"] in ("power_w", "ttft_ms")):
        notes.append("Of dense values, only each stretch's lowest and highest are drawn.")
    if any(band["steps"] > 1 for band in timeline["bands"]):
        notes.append("Neighbouring steps of a phase are drawn as one.")
    if len(gpus) > _MOST_GPUS:
        notes.append(f"Shows {_MOST_GPUS} of {len(gpus)} GPUs.")
    name, note = f"timeline_{number}", " ".join(notes)
    return TimeChart(name, timeline["title"], timeline["bands"], panels, note, timeline["stretches"])


def _series(track: Track, factor: float, gpus: Sequence[str]) -> Series:
    return Series(
        f"GPU {track['gpu']}" if track["gpu"] else "requests",
        track["time_s"],
        [value and value * factor for value in track["values"]],
        style="points" if track["quantity"] == "ttft_ms" else "steps",
        slot=gpus.index(track["gpu"]) if track["gpu"] else 3,
    )


def _sensor_note(summary: Summary, period_s: float) -> str:
    averaged = summary["power"] and summary["power"]["source"] == "average"
    blur = "may average over the last second" if averaged else "lags"
    return (
        f"Power was read every {numbers.milliseconds(1e3 * period_s).text}, and each reading is drawn over the period "
        f"before it. The sensor {blur}, so a reading is not the power of the step above it."
    )
