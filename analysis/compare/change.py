"""Makes a Change from two figures and their noise, with its error (Welch's t), and names it for people."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.base import kernel_names, numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.stats import student_95, student_p
from harness.analysis.base.text import shortened
from harness.analysis.compare.figures import FIGURES
from harness.analysis.compare.samples import Noise, Sampled
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.comparison import Change, Metric, NoiseBasis, Part, Per

# Notes on a change that is not judged, and yet no loss to the gate.
SMALLER_STEPS = "smaller steps"
COARSE_IN_BASELINE = "sensor too coarse"
OVERLOADED_BASELINE = "A was overloaded"
OTHER_STEPS = "steps of other sizes"
BASELINE_NEVER_MISSED = "no clear miss above it in A"
NO_LOSS = (BASELINE_NEVER_MISSED, SMALLER_STEPS, COARSE_IN_BASELINE, OVERLOADED_BASELINE, OTHER_STEPS)
_MANY_DEGREES = 1e6
_LARGEST_LOG = 100
_TELLS_NOTHING = 10  # an interval's half-width, as a change: that is +1,000%


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    p_value: float


def combined(noises: Sequence[Noise]) -> Noise:
    variance = sum(noise.standard_error**2 for noise in noises)
    spread = sum((noise.standard_error**2 / variance) ** 2 / noise.degrees for noise in noises) if variance else 0
    return Noise(math.sqrt(variance), 1 / max(spread, 1 / _MANY_DEGREES))


def _p_value(difference: float, noise: Noise) -> float:
    return (
        student_p(difference / noise.standard_error, noise.degrees) if noise.standard_error else float(not difference)
    )


def of_difference(difference: float, noises: Sequence[Noise]) -> Interval:
    noise = combined(noises)
    half_width = student_95(noise.degrees) * noise.standard_error
    return Interval(difference - half_width, difference + half_width, _p_value(difference, noise))


def of_change(a: float, b: float, relative_noises: Sequence[Noise]) -> Interval:
    """The interval of b / a - 1. It is found on a log scale, so swapping a and b gives the reciprocal."""
    logs = of_difference(math.log(b / a), relative_noises)
    return Interval(grown(logs.low), grown(logs.high), logs.p_value)


def grown(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, _LARGEST_LOG))


@dataclass(frozen=True)
class FigureId:
    cell: CellId
    phase: Phase | None
    metric: Metric
    per: Per | None = None


def make_change(
    figure: FigureId,
    a: Sampled,
    b: Sampled,
    noises: Sequence[Noise],
    basis: NoiseBasis | None,
    doubt: str | None = None,
) -> Change:
    """`verdicts.judge` adds the interval, unless there is no `basis`, and the verdict, unless there is a `doubt`."""
    log_ratio = math.log(b.value / a.value) if a.value and b.value else None
    noise = combined(noises) if basis and log_ratio is not None else None
    return Change(
        scenario=figure.cell.scenario,
        batch_size=figure.cell.batch_size,
        phase=figure.phase,
        metric=figure.metric,
        per=figure.per,
        a=a.value,
        b=b.value,
        a_n=a.n,
        b_n=b.n,
        change=b.value / a.value - 1 if a.value and b.value is not None else None,
        low=None,
        high=None,
        detectable=None,
        standard_error=noise.standard_error if noise else None,
        degrees=noise.degrees if noise else None,
        p_value=_p_value(log_ratio or 0, noise) if noise else None,
        basis=basis if noise else None,
        verdict=None,
        undecided=False,
        judged=False,
        note="one run only" if a.value is None or b.value is None else doubt,
    )


def figure_name(change: Change) -> str:
    """As in "decode kernel time per step"."""
    per = {"step": "per step", "token": "per token"}.get(change["per"] or "")
    return " ".join(filter(None, (change["phase"], FIGURES[change["metric"]].name, per)))


def capitalized(name: str) -> str:
    """A percentile keeps its small p."""
    return name if name[1].isdigit() else name[0].upper() + name[1:]


def shown(metric: Metric, value: float | None) -> Number:
    return FIGURES[metric].shown(value)


def signed_time(time_ns: float) -> str:
    return ("+" if time_ns > 0 else "-" if time_ns < 0 else "") + numbers.nanoseconds(abs(time_ns)).text


def _is_vast(change: Change) -> bool:
    """As with two repeats or steps that differ much."""
    return (1 + (change["high"] or 0)) > (1 + _TELLS_NOTHING) * (1 + (change["change"] or 0))


def shown_detectable(change: Change) -> Number:
    if (change["detectable"] or 0) > _TELLS_NOTHING:
        return Number(f"over {_TELLS_NOTHING:,.0%}", change["detectable"])
    return numbers.share(change["detectable"])


def shown_interval(change: Change) -> Number:
    if change["low"] is None:
        return numbers.UNKNOWN
    if change["verdict"] not in ("better", "worse") and _is_vast(change):
        return Number("too wide to tell", change["low"])
    return Number(f"{numbers.change(change['low']).text} to {numbers.change(change['high']).text}", change["low"])


def kernel_name(part: Part, length: int) -> str:
    return shortened(kernel_names.with_arguments(part["name"], part["function"]), length)


def place(change: Change) -> str:
    return f" in {CellId.of(change).label}" if change["scenario"] else ""


def described(change: Change) -> str:
    """As in "in chat bs=8 from 3.1 ms to 3.7 ms: +20.0% (+17.6% to +22.4%)"."""
    values = f"from {shown(change['metric'], change['a']).text} to {shown(change['metric'], change['b']).text}"
    return f"{place(change)} {values}: {numbers.change(change['change']).text} ({shown_interval(change).text})".strip()


def undecided_sentence(change: Change) -> str:
    return (
        f"{capitalized(figure_name(change))} is undecided {described(change)}. "
        f"The smallest change that these runs could detect is {shown_detectable(change).text}."
    )


def detectable_range(changes: Sequence[Change]) -> str:
    """Of changes that have a verdict."""
    finest, *_, coarsest = sorted([*changes, changes[0]], key=lambda change: change["detectable"] or 0)
    least, most = (shown_detectable(change).text for change in (finest, coarsest))
    rest = "" if least == most else f" at best, and {most} for {figure_name(coarsest)}{place(coarsest)}"
    return f"The smallest change that these runs could detect is {least}{rest}."
