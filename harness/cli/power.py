"""`harness power`: summarize a power log, or record one while a command runs."""

import json
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from harness.analysis.base.errors import HarnessError, UsageError
from harness.cli.console import say, warn
from harness.cli.power_options import log_options

if TYPE_CHECKING:
    from harness.analysis.powerlog import LogOptions
    from harness.analysis.powerlog.totals import LogTotals
    from harness.power.monitor import PowerMonitor

_RECORDING_OPTIONS = ("output", "name", "gpus", "interval", "idle", "input_text", "output_text")
_USAGE = "Use `harness power LOG`, or `harness power [-o DIR] -- COMMAND...`."


class _SplitAtDashes(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["workload"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


@click.command("power", cls=_SplitAtDashes)
@click.argument("logs", nargs=-1, metavar="LOG | -- COMMAND...")
@click.option("--format", "output_format", type=click.Choice(["table", "json", "csv", "md"]), default="table")
@click.option("--tokens", type=click.IntRange(0, 10**15), metavar="N", help="Output tokens, for tokens/s and J/token.")
@click.option("-o", "--output", type=click.Path(path_type=Path, file_okay=False), default=".", help="Where to write.")
@click.option("--name", default="run", metavar="NAME", help="Write NAME_power_log.csv and NAME_io_log.csv (run).")
@click.option("--gpus", metavar="LIST", help="UUIDs or nvidia-smi's indexes (all that CUDA_VISIBLE_DEVICES leaves).")
@click.option("--interval", default=0.075, metavar="SECONDS", help="The time between polled readings (0.075).")
@click.option("--idle", default=0.5, metavar="SECONDS", help="First measure idle power for this long (0.5).")
@click.option("--input-text", help="The prompt, for the io log.")
@click.option("--output-text", help="The answer, for the io log.")
@log_options
@click.pass_context
def command(
    context: click.Context,
    logs: Sequence[str],
    output_format: str,
    tokens: int | None,
    output: Path,
    name: str,
    gpus: str | None,
    interval: float,
    idle: float,
    input_text: str | None,
    output_text: str | None,
    log_options: "LogOptions",
) -> None:
    """Summarize a power log, or record one while a command runs."""
    from harness.analysis.powerlog import LogOptions, read_power_log
    from harness.analysis.powerlog.totals import log_totals

    workload = context.meta["workload"]
    if len(logs) + bool(workload) != 1:
        raise UsageError("Give one log, or a command after --.", _USAGE)
    if logs:
        for option in _RECORDING_OPTIONS:
            if context.get_parameter_source(option) != ParameterSource.DEFAULT:
                raise UsageError(f"--{option.replace('_', '-')} is for recording a command, not for a log.", _USAGE)
        _print(log_totals(read_power_log(logs[0], log_options), tokens=tokens), output_format)
        return
    if log_options != LogOptions():
        raise UsageError("The options that describe a log do not apply to recording a command.", _USAGE)
    from harness.power.monitor import PowerMonitor

    chosen = None if gpus is None else [gpu.strip() for gpu in gpus.split(",")]
    monitor = PowerMonitor(name, output, gpus=chosen, interval_s=interval, idle_s=idle)
    monitor.record(tokens, input_text, output_text)
    _record(workload, monitor, output_format)


def _record(workload: Sequence[str], monitor: "PowerMonitor", output_format: str) -> None:
    from harness.launch.processes import Child, describe_exit, signals_interrupt

    if not shutil.which(workload[0]):
        raise HarnessError(f"Cannot run {workload[0]}: no such program, or it is not executable.", "Check the command.")
    child = None
    with signals_interrupt():
        monitor.start()
        try:
            child = Child(workload, stdin=True)
            status = child.process.wait()
        finally:
            try:
                with warnings.catch_warnings(action="ignore"):  # they are printed with the result
                    totals = monitor.stop()
            finally:
                if child:
                    child.kill_all()
            _print(totals, output_format)
            say(f"Wrote {', '.join(str(path) for path in (monitor.power_log, monitor.io_log) if path.exists())}")
    if status:
        raise HarnessError(f"{workload[0]} {describe_exit(status)}.", "The figures cover the time that it ran.")
    if any(notice["code"] == "power_log_incomplete" for notice in totals["warnings"]):
        raise HarnessError("The power log is incomplete.", "Check the free space and the GPU, and run it again.")


def _print(totals: "LogTotals", output_format: str) -> None:
    warn(totals["warnings"])
    if output_format == "json":
        click.echo(json.dumps(totals, indent=2))
        return
    from harness.analysis.report import power_log

    if output_format == "csv":
        click.echo(power_log.as_csv(totals), nl=False)
    elif output_format == "md":
        from harness.analysis.report.formats import markdown

        click.echo(markdown.render_tables(power_log.tables(totals)), nl=False)
    else:
        from harness.analysis.report.formats import terminal

        terminal.print_tables(power_log.tables(totals))
