"""Flags that commands share. The library is imported only once a command runs, since numpy would slow --help."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

if TYPE_CHECKING:
    from harness.analysis.report.plot_options import PlotOptions

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_Record = TypeVar("_Record")

PATH = click.Path(path_type=Path, readable=False)  # whoever opens the file gives the better message
_MARKS = {"point": ".", "comma": ","}


class CommandWithWorkload(click.Command):
    """What follows `--` is the user's command, which click would take for arguments. It becomes `workload`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else None
        ctx.params["workload"] = None if at is None else args[at + 1 :]
        return super().parse_args(ctx, args[:at])


def format_option(*others: str) -> Decorator:
    choices = click.Choice(["table", "json", *others])
    return click.option(
        "--format", "output_format", type=choices, default="table", show_default=True, help="What to print."
    )


def _phase_patterns(_: click.Context, __: click.Parameter, given: Sequence[str]) -> tuple[object, ...]:
    from harness.analysis.trace.dialects import parse_phase_option

    return tuple(map(parse_phase_option, given))


def _stacked(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def take(record: type[_Record], given: dict[str, Any]) -> _Record:
    """Make a dataclass of the flags that are named as its fields, and remove them from `given`."""
    return record(**{field.name: given.pop(field.name) for field in fields(cast(Any, record))})


def _positive(flag: str, name: str, metavar: str, text: str) -> Decorator:
    return click.option(flag, name, type=click.FloatRange(0, min_open=True), metavar=metavar, help=text)


details_option = click.option("--details", is_flag=True, help="Print every table and warning, not one screen.")
plot_flags = _stacked(
    click.option("--plots", type=click.Choice(["svg", "png", "pdf"]), help="Also save each chart into plots/."),
    click.option("--charts", metavar="NAMES", help="Save only these, such as ttft,roofline or 'phase_*'."),
    click.option("--plot-size", metavar="W[xH]", help="Of each plot, in inches or with a unit: 3.3x2.2, 8.5cm."),
    click.option("--bare", is_flag=True, help="Save plots with no title or footer."),
)


def take_plot_options(given: dict[str, Any]) -> "PlotOptions | None":
    from harness.analysis.report.plot_options import plot_options

    return plot_options(*map(given.pop, ("plots", "charts", "plot_size", "bare")))


infer_phases_option = click.option(
    "--infer-phases", is_flag=True, help="Find steps and phases from the kernels, in a trace with no phase ranges."
)
trace_options = _stacked(
    click.option(
        "--phase",
        "phase_patterns",
        multiple=True,
        callback=_phase_patterns,
        metavar="NAME=REGEX",
        help="Take matching ranges as that phase.",
    ),
    infer_phases_option,
    click.option("--kernel-classes", type=PATH, metavar="FILE", help="More kernel classes, in TOML."),
    click.option("--nsys-path", metavar="PATH", help="The nsys that converts a .nsys-rep, .qdrep or .qdstrm."),
)
# The fields of LogOptions: what a power log does not say itself.
log_options = _stacked(
    click.option("--power-unit", type=click.Choice(["W", "mW", "uW", "kW"]), help="The unit of the log's power."),
    click.option(
        "--time-unit", type=click.Choice(["s", "ms", "us", "ns", "min", "h", "d"]), help="The unit of the log's times."
    ),
    click.option(
        "--power-column",
        multiple=True,
        callback=lambda _, __, names: names or None,
        metavar="NAME",
        help="The log's column of power draw; repeat it for a column per GPU.",
    ),
    click.option("--time-column", metavar="NAME", help="The log's column of times."),
    click.option(
        "--power-zone", "zone", metavar="ZONE", help="The zone of the log's dates, such as Europe/Berlin or +02:00."
    ),
    click.option("--power-offset", "offset_s", default=0.0, metavar="SECONDS", help="Add this to the log's times."),
    click.option(
        "--power-interval",
        "interval_s",
        type=float,
        metavar="SECONDS",
        help="The time between samples, in place of the log's times.",
    ),
    click.option(
        "--decimal-mark",
        type=click.Choice(list(_MARKS)),
        callback=lambda _, __, name: _MARKS.get(name),
        help="How to read 1,234 and 1.234 in the log.",
    ),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2025 in the log."),
)
# The fields of DiagnosisOptions.
diagnosis_options = _stacked(
    click.option(
        "--model",
        metavar="MODEL",
        help="The traced model, for FLOP/s and bytes/s: a built-in shape, a config.json, a folder or a hub name.",
    ),
    _positive("--weight-bits", "weight_bits", "BITS", "Bits per weight, where the config does not tell."),
    _positive("--peak-tflops", "peak_tflops", "TFLOPS", "One GPU's dense peak in TFLOP/s, instead of the table's."),
    _positive("--peak-gb-per-s", "peak_gb_per_s", "GB/S", "One GPU's memory bandwidth, instead of the table's."),
    _positive("--max-ttft", "max_ttft_ms", "MS", "Advise only batch sizes whose mean TTFT is within this."),
    _positive("--max-tpot", "max_tpot_ms", "MS", "Advise only batch sizes whose mean TPOT is within this."),
)
# The fields of Prices.
price_options = _stacked(
    click.option("--gpu-hour-price", type=float, metavar="PRICE", help="One GPU's, for the cost of a million tokens."),
    click.option("--kwh-price", type=float, metavar="PRICE", help="Electricity's, for the cost of a million tokens."),
)
