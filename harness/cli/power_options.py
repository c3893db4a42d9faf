"""The flags that say what a power log does not say itself, for every command that reads one."""

import functools
from collections.abc import Callable
from typing import Any

import click

_MARKS = {"point": ".", "comma": ","}
_OPTIONS = (
    click.option("--power-unit", type=click.Choice(["W", "mW", "uW", "kW"]), help="The unit of the log's power."),
    click.option(
        "--time-unit", type=click.Choice(["s", "ms", "us", "ns", "min", "h", "d"]), help="The unit of the log's times."
    ),
    click.option("--power-column", metavar="NAME", help="The log's column of power draw."),
    click.option("--time-column", metavar="NAME", help="The log's column of times."),
    click.option("--power-zone", metavar="ZONE", help="The zone of the log's dates, such as Europe/Berlin or +02:00."),
    click.option("--power-offset", type=float, default=0.0, metavar="SECONDS", help="Add this to the log's times."),
    click.option(
        "--power-interval", type=float, metavar="SECONDS", help="The time between samples, in place of the log's times."
    ),
    click.option("--decimal-mark", type=click.Choice(list(_MARKS)), help="How to read 1,234 and 1.234 in the log."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2025 in the log."),
)


def log_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags to a command, which receives them as `log_options: LogOptions`."""

    @functools.wraps(command)
    def gather(*arguments: Any, **given: Any) -> Any:
        from harness.analysis.powerlog.model import LogOptions  # numpy would slow --help

        options = LogOptions(
            power_unit=given.pop("power_unit"),
            time_unit=given.pop("time_unit"),
            zone=given.pop("power_zone"),
            offset_s=given.pop("power_offset"),
            interval_s=given.pop("power_interval"),
            power_column=given.pop("power_column"),
            time_column=given.pop("time_column"),
            decimal_mark=_MARKS.get(given.pop("decimal_mark")),
            date_order=given.pop("date_order"),
        )
        return command(*arguments, log_options=options, **given)

    decorated: Callable[..., Any] = gather
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
