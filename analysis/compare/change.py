"""Makes a Change from two figures and their noise, and names it for people."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.base import kernel_names, numbers
from harness.analysis.base.numbers import Number
from harness.analysis.base.text import shortened
from harness.analysis.compare.interval import Noise, of_change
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
