"""Makes a Change from two figures and their noise, with its interval (Welch's t), and names it for people."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.base import kernel_names, numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.stats import student_95, student_p
from harness.analysis.base.text import shortened
from harness.analysis.runfolder.cell import CellId
from harness.analysis.runfolder.records import Phase
from harness.analysis.schema.comparison import Basis, Change, Metric, Part, Per

METRIC_NAMES: dict[Metric, str] = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "e2e_ms": "end-to-end time",
    "tokens_per_s": "throughput",
    "j_per_token": "J/token",
    "j_per_step": "J/step",
    "kernel_ns": "kernel time",
}
_GATED = ("ttft_ms", "tpot_ms", "j_per_token", "j_per_step", "kernel_ns")
_Z95 = 1.96
_MANY_DEGREES = 1e6


@dataclass(frozen=True)
class Noise:
    """One independent source of error."""

    standard_error: float
    degrees: float = math.inf


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    p_value: float


def of_mean(sd: float, n: int) -> Noise:
    return Noise(sd / math.sqrt(n), n - 1)


def of_repeats(values: Sequence[float]) -> Noise | None:
    """The relative error of their mean."""
    if len(values) < 2 or min(values) <= 0:
        return None
    return of_mean(statistics.stdev(values) / statistics.fmean(values), len(values))


def of_half_width(half_width: float) -> Noise:
    """An error that is known as the half-width of a 95% interval."""
    return Noise(half_width / _Z95)


def of_difference(difference: float, noises: Sequence[Noise]) -> Interval:
    variance = sum(noise.standard_error**2 for noise in noises)
    if not variance:
        return Interval(difference, difference, float(not difference))
    spread = sum((noise.standard_error**2 / variance) ** 2 / noise.degrees for noise in noises)
    degrees = 1 / max(spread, 1 / _MANY_DEGREES)
    half_width = student_95(degrees) * math.sqrt(variance)
    p_value = student_p(difference / math.sqrt(variance), degrees)
    return Interval(difference - half_width, difference + half_width, p_value)


def of_change(a: float, b: float, relative_noises: Sequence[Noise]) -> Interval:
    """The interval of b / a - 1. It is found on a log scale, so swapping a and b gives the reciprocal."""
    logs = of_difference(math.log(b / a), relative_noises)
    return Interval(math.expm1(logs.low), math.expm1(min(logs.high, 100)), logs.p_value)


@dataclass(frozen=True)
class FigureId:
    cell: CellId
    phase: Phase | None
    metric: Metric
    per: Per | None = None


@dataclass(frozen=True)
class Sampled:
    """A figure in one run."""

    value: float | None = None
    n: int | None = None  # repeats or steps
    noise: Noise | None = None
    by_sensor: bool = False
    resolved: bool = True


def make_change(
    figure: FigureId, a: Sampled, b: Sampled, noises: Sequence[Noise], basis: Basis | None, doubt: str | None = None
) -> Change:
    """With no `basis` there is no interval. A `doubt` keeps the interval, but withholds the verdict."""
    interval = of_change(a.value, b.value, noises) if basis and a.value and b.value else None
    change = Change(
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
        low=interval.low if interval else None,
        high=interval.high if interval else None,
        p_value=interval.p_value if interval else None,
        basis=basis if interval else None,
        verdict=None,
        judged=False,
        note="one run only" if a.value is None or b.value is None else doubt,
    )
    if interval and not doubt:
        worse = (interval.low > 0) != (figure.metric == "tokens_per_s")
        change["verdict"] = "within_noise" if interval.low <= 0 <= interval.high else "worse" if worse else "better"
        change["judged"] = figure.metric in _GATED
    return change


def figure_name(change: Change) -> str:
    """As in "decode kernel time per step"."""
    per = {"step": "per step", "token": "per token"}.get(change["per"] or "")
    return " ".join(filter(None, (change["phase"], METRIC_NAMES[change["metric"]], per)))


def shown(metric: Metric, value: float | None) -> Number:
    if metric == "kernel_ns":
        return numbers.nanoseconds(value)
    if metric.endswith("_ms"):
        return numbers.milliseconds(value)
    return numbers.plain(value, "J" if metric.startswith("j_") else "tokens/s")


def signed_time(time_ns: float) -> str:
    return ("+" if time_ns > 0 else "-" if time_ns < 0 else "") + numbers.nanoseconds(abs(time_ns)).text


def shown_interval(change: Change) -> Number:
    if change["low"] is None:
        return numbers.UNKNOWN
    return Number(f"{numbers.change(change['low']).text} to {numbers.change(change['high']).text}", change["low"])


def kernel_name(part: Part, length: int) -> str:
    return shortened(kernel_names.with_arguments(part["name"], part["short_name"]), length)


def place(change: Change) -> str:
    return f" in {CellId.of(change).label}" if change["scenario"] else ""


def described(change: Change) -> str:
    """As in "in chat bs=8 from 3.1 ms to 3.7 ms: +20.0% (+17.6% to +22.4%)"."""
    values = f"from {shown(change['metric'], change['a']).text} to {shown(change['metric'], change['b']).text}"
    return f"{place(change)} {values}: {numbers.change(change['change']).text} ({shown_interval(change).text})".strip()
