"""A change as people read it, in the headlines, the gate's message and the report's tables."""

from collections.abc import Sequence
from typing import Literal

from harness.analysis.base import kernel_names, numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.text import shortened
from harness.analysis.compare.change import size_of
from harness.analysis.compare.figures import FIGURES
from harness.analysis.compare.significance import stands_out
from harness.analysis.runfolder.cell import CellId
from harness.analysis.schema.comparison import Change, Part

_TELLS_NOTHING = 10  # an interval's half-width, as a change: that is +1,000%


def figure_name(change: Change) -> str:
    """As in "decode kernel time per step"."""
    name = FIGURES[change["metric"]].name
    if change["phase"]:
        name = f"{change['phase']} {name}"
    if change["per"] in ("step", "token"):
        name = f"{name} per {change['per']}"
    return name


def capitalized(name: str) -> str:
    """A percentile keeps its small p."""
    if name[1].isdigit():
        return name
    return name[0].upper() + name[1:]


def labelled(label: str, sentence: str) -> str:
    """A sentence about one of several runs."""
    return f"{label}: {sentence}"


def shown(change: Change, run: Literal["a", "b"]) -> Number:
    if wanted := change["wanted"]:
        return numbers.share_against(change[run], wanted[run])
    return FIGURES[change["metric"]].shown(change[run])


def signed_time(time_ns: float) -> str:
    size = numbers.nanoseconds(abs(time_ns)).text
    if time_ns > 0:
        return f"+{size}"
    if time_ns < 0:
        return f"-{size}"
    return size


def shown_size(change: Change) -> Number:
    size = size_of(change)
    if change["points"] and size is not None:
        return Number(f"{100 * size:+.1f} points", size)
    return numbers.change(size)


def interval_ends(change: Change) -> tuple[float | None, float | None]:
    """In the unit of `shown_size`."""
    if points := change["points"]:
        return points["low"], points["high"]
    return change["low"], change["high"]


def _detectable(change: Change) -> float:
    return change["detectable"] or 0


def shown_detectable(change: Change) -> Number:
    if _detectable(change) > _TELLS_NOTHING:
        return Number(f"over {_TELLS_NOTHING:,.0%}", change["detectable"])
    if change["points"] and change["detectable"] is not None:
        return Number(f"{100 * change['detectable']:.1f} points", change["detectable"])
    return numbers.share(change["detectable"])


def _is_vast(change: Change) -> bool:
    """As with two repeats or steps that differ much."""
    measured_ratio = 1 + (change["change"] or 0)
    highest_ratio = 1 + (change["high"] or 0)
    return highest_ratio > (1 + _TELLS_NOTHING) * measured_ratio


def shown_interval(change: Change) -> Number:
    low, high = interval_ends(change)
    if low is None:
        return numbers.UNKNOWN if high is None else Number(f"{numbers.change(high).text} or less", high)
    if high is None:
        return Number(f"{numbers.change(low).text} or more", low)
    if change["points"]:
        return Number(f"{100 * low:+.1f} to {100 * high:+.1f}", low)
    if _is_vast(change) and not stands_out(change):
        return Number("too wide to tell", change["low"])
    return Number(f"{numbers.change(change['low']).text} to {numbers.change(change['high']).text}", change["low"])


def kernel_name(part: Part, length: int) -> str:
    return shortened(kernel_names.with_arguments(part["name"], part["function"]), length)


def place(change: Change) -> str:
    return f" in {CellId.of(change).label}" if change["scenario"] else ""


def described(change: Change) -> str:
    """As in "in chat bs=8 from 3.1 ms to 3.7 ms: +20.0% (+17.6% to +22.4%)"."""
    values = f"from {shown(change, 'a').text} to {shown(change, 'b').text}"
    size = f"{shown_size(change).text} ({shown_interval(change).text})"
    return f"{place(change)} {values}: {size}".strip()


def undecided_sentence(change: Change) -> str:
    return (
        f"{capitalized(figure_name(change))} is undecided {described(change)}. "
        f"The smallest change that these runs could detect is {shown_detectable(change).text}."
    )


def too_noisy_sentence(change: Change) -> str:
    least = shown_detectable(change).text
    return f"The smallest change that could be detected in {figure_name(change)}{place(change)} is {least}."


def detectable_range(changes: Sequence[Change]) -> str:
    """Of changes that have a verdict."""
    changes = [change for change in changes if not change["points"]] or changes  # points are another unit
    finest = min(changes, key=_detectable)
    # Among equals the first is named if it is one of them, and else the last.
    coarsest = max([changes[0], *reversed(changes)], key=_detectable)
    least, most = shown_detectable(finest).text, shown_detectable(coarsest).text
    sentence = f"The smallest change that these runs could detect is {least}"
    if most != least:
        sentence += f" at best, and {most} for {figure_name(coarsest)}{place(coarsest)}"
    return f"{sentence}."
