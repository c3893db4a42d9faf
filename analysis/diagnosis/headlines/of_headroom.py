"""What the findings of a watch say of the room for more traffic."""

import math

from harness.analysis.base import numbers
from harness.analysis.diagnosis.headlines.of_watch import clock_time, outage_words, worst_period_words
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.schema.headroom import Headroom
from harness.analysis.schema.serving import Load
from harness.analysis.schema.summary import Summary

_MOST, _MOST_BEYOND = 5, 2
_MOSTLY_IDLE = 1.25  # times the whole watch's rate
_TAKES_STEPS = (
    "How much more traffic it would take is unknown from metrics. Start it with HARNESS_STEP_LOG=DIR, and watch it "
    "with --steps DIR and --slo."
)


def with_headroom(summary: Summary, load: Load, headlines: list[str]) -> list[str]:
    """After the answer, which an outage precedes. A watch with steps also names its worst period there."""
    if not (summary["watch"] and summary["run"]):
        return headlines
    if not summary["watch"]["balancer"]:
        headlines = [f"{outage_words(summary)} {headlines[0]}".strip(), *headlines[1:]]
    if load["basis"] == "steps":
        headlines = [f"{headlines[0]} {worst_period_words(summary)}".strip(), *headlines[1:]]
    if headroom := summary["headroom"]:
        return [headlines[0], _room(summary, load, headroom), *headlines[1:]][:_MOST]
    if load["steps"]:
        return [*headlines[: _MOST - 1], "To learn how much more traffic it would take, analyze this run with --slo."]
    could_log = summary["run"]["watch"]["engine"] in ENGINES and not summary["run"]["engine"]
    return [*headlines, _TAKES_STEPS] if could_log and load["completed"] else headlines


def _times(times: float) -> str:
    """Two digits, and never more room than was found."""
    unit = 10 ** (math.floor(math.log10(times)) - 1)
    return f"{math.floor(times / unit + 1e-9) * unit:,.6g}"


def _room(summary: Summary, load: Load, headroom: Headroom) -> str:
    if not (times := headroom["times"]):
        return f"How much more traffic the server would take is unknown. {headroom['why_unknown']}"
    rate = numbers.plain(headroom["capacity_per_s"], "requests/s").text
    amount = f"{'at least ' if headroom['at_least'] else ''}{_times(times)} times today's traffic within the SLO"
    if times >= 1 and load["meets_slo"] is False and not headroom["start_ns"]:
        line = f"It has no room as it ran. Predicted without stalls and hiccups, it would take {amount}"
    else:
        line = f"Predicted: this server has room for {'' if times >= 1 else 'only '}{amount}"
    line += f"{_range(headroom)}, or {rate}."
    if headroom["start_ns"] and headroom["end_ns"]:
        when = f"{clock_time(summary, headroom['start_ns'])} to {clock_time(summary, headroom['end_ns'])}"
        line += f" That is of its busiest time, {when}."
    elif (headroom["requests_per_s"] or 0) > _MOSTLY_IDLE * (load["requests_per_s"] or 0):
        line += f" That is of the {numbers.plain(headroom['requests_per_s'], 'requests/s').text} while requests came."
    if beyond := headroom["beyond_measured"]:
        line += (
            f" Beyond the measured: {'; '.join(beyond[:_MOST_BEYOND])}{'; and more' if beyond[_MOST_BEYOND:] else ''}."
        )
    return f"{line} {_for_more(headroom)}"


def _range(headroom: Headroom) -> str:
    if headroom["at_least"]:
        return ""
    low, high = (f"{float(f'{end or 0:.2g}'):,g}" for end in (headroom["times_low"], headroom["times_high"]))
    ends = f"{low} to {high} times" if headroom["times_high"] else f"{low} times or more"
    return f" ({ends}, with the model's error)"


def _for_more(headroom: Headroom) -> str:
    if headroom["at_least"]:
        return "More would take steps unlike those that were seen: watch a busier time."
    if not (more := headroom["more"]):
        return "No setting that was simulated adds room; for more, add a replica."
    if more["times"]:
        return f"For {_times(more['times'])} times, try {more['change']}."
    return f"For more, try {more['change']}, whose gain these steps cannot tell."
