"""Splits a change in a phase's kernel time by class, and by kernel."""

from dataclasses import dataclass

from harness.analysis.base.stats import known
from harness.analysis.compare.change import Interval, of_difference, part_status
from harness.analysis.compare.samples import Noise, ScaledRow, of_half_width, of_mean
from harness.analysis.schema.comparison import Part
from harness.analysis.schema.trace import ClassRow, KernelRow


@dataclass(frozen=True)
class _Names:
    name: str
    short_name: str
    function: str
    kernel_class: str


@dataclass(frozen=True)
class _PartInRun:
    """A class or a kernel, per GPU and per the phase's `per`."""

    names: _Names
    time_ns: float
    kernels: float
    noise_ns: Noise | None


def class_changes(a: ScaledRow, b: ScaledRow, drift: float) -> list[Part]:
    return _parts(_classes(a), _classes(b), drift)


def kernel_changes(a: ScaledRow, b: ScaledRow, drift: float) -> list[Part]:
    return _parts(_kernels(a), _kernels(b), drift)


def _classes(side: ScaledRow) -> dict[str, _PartInRun]:
    parts = {}
    for row in side.row["classes"]:
        name = row["kernel_class"]
        parts[name] = _in_run(_Names(name, name, name, name), row, side)
    return parts


def _kernels(side: ScaledRow) -> dict[str, _PartInRun]:
    parts = {}
    for row in side.row["top_kernels"]:
        names = _Names(row["name"], row["short_name"], row["function"], row["kernel_class"])
        parts[names.name] = _in_run(names, row, side)
    return parts


def _in_run(names: _Names, row: ClassRow | KernelRow, side: ScaledRow) -> _PartInRun:
    steps = side.row["steps"]
    noise_ns = None
    if row["step_sd_ns"] is not None and steps > 1:
        noise_ns = of_mean(row["step_sd_ns"] * steps / side.divisor, steps)
    return _PartInRun(names, row["kernel_ns"] / side.divisor, row["kernels"] / side.divisor, noise_ns)


def _parts(in_a: dict[str, _PartInRun], in_b: dict[str, _PartInRun], drift: float) -> list[Part]:
    parts = [_part(in_a.get(name), in_b.get(name), drift) for name in in_a | in_b]
    return sorted(parts, key=lambda part: -abs(part["delta_ns"]))


def _part(a: _PartInRun | None, b: _PartInRun | None, drift: float) -> Part:
    present = known([a, b])
    names = present[0].names
    a_ns = a.time_ns if a else 0.0
    b_ns = b.time_ns if b else 0.0
    interval = _interval(b_ns - a_ns, present, drift)
    return Part(
        name=names.name,
        short_name=names.short_name,
        function=names.function,
        kernel_class=names.kernel_class,
        status=part_status(in_a=a is not None, in_b=b is not None),
        a_ns=a_ns,
        b_ns=b_ns,
        a_kernels=a.kernels if a else 0.0,
        b_kernels=b.kernels if b else 0.0,
        delta_ns=b_ns - a_ns,
        low_ns=interval.low if interval else None,
        high_ns=interval.high if interval else None,
    )


def _interval(delta_ns: float, present: list[_PartInRun], drift: float) -> Interval | None:
    """None unless each run that has the part shows its noise."""
    noises = known(part.noise_ns for part in present)
    if len(noises) < len(present):
        return None
    longest_ns = max(part.time_ns for part in present)
    return of_difference(delta_ns, [*noises, of_half_width(drift * longest_ns)])
