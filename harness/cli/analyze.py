"""`harness analyze`: give every kernel and joule of a run or a trace to a phase, and report."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from harness.analysis.base.errors import UsageError
from harness.cli.console import say, warn
from harness.cli.diagnosis_options import diagnosis_options
from harness.cli.power_options import log_options
from harness.cli.progress import progress_on_stderr

if TYPE_CHECKING:
    from harness.analysis.evidence.inputs import Inputs
    from harness.analysis.outputs.writing import Output
    from harness.analysis.schema.summary import Summary

_PATH = click.Path(path_type=Path, readable=False)  # whoever opens the file gives the better message


@click.command("analyze")
@click.argument("sources", metavar="RUN_DIR|TRACE...", nargs=-1, required=True, type=_PATH)
@click.option("--power", type=_PATH, metavar="LOG", help="A power log, instead of the run folder's own.")
@click.option("--phase", "phases", multiple=True, metavar="NAME=REGEX", help="Take matching ranges as that phase.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "csv", "md"]),
    default="table",
    show_default=True,
    help="What to print.",
)
@click.option("-o", "--output", type=_PATH, metavar="DIR", help="Write the files here, not into the run folder.")
@click.option("--plots", type=click.Choice(["svg", "png"]), help="Also save each chart into plots/.")
@click.option("--perfetto", is_flag=True, help="Also write perfetto.json.gz: phases, kernels and power.")
@click.option("--force", is_flag=True, help="Analyze afresh, and replace files of the same names in -o DIR.")
@click.option("--label", help="The name of the run in reports.")
@click.option("--kernel-classes", type=_PATH, metavar="FILE", help="More kernel classes, in TOML.")
@click.option("--nsys-path", metavar="PATH", help="The nsys that converts a .nsys-rep, .qdrep or .qdstrm.")
@click.option("--idle-watts", type=float, metavar="W", help="Idle power of all GPUs in use, for joules above idle.")
@log_options
@diagnosis_options
def command(
    sources: Sequence[Path],
    output_format: str,
    output: Path | None,
    plots: Literal["svg", "png"] | None,
    perfetto: bool,
    force: bool,
    **given: Any,
) -> None:
    """Analyze a run folder, a trace, or one trace per rank or node.

    Writes results.db, summary.csv, summary.json and report.html into the run folder or -o DIR.
    A trace with no -o is only printed.
    """
    from harness.analysis.evidence.inputs import find_inputs
    from harness.analysis.evidence.options import Options
    from harness.analysis.outputs.writing import Output
    from harness.analysis.trace import parse_phase_option

    options = Options(
        power=given["power"],
        log=given["log_options"],
        idle_w=given["idle_watts"],
        phase_patterns=tuple(map(parse_phase_option, given["phases"])),
        kernel_classes=given["kernel_classes"],
        diagnosis=given["diagnosis_options"],
        label=given["label"],
        nsys_path=given["nsys_path"],
    )
    inputs = find_inputs(sources, options)
    folder = output or inputs.folder
    if not folder and (plots or perfetto):
        raise UsageError(f"{'--plots' if plots else '--perfetto'} needs a folder to write into.", "Add -o DIR.")
    target = Output(folder, plots, perfetto, force, required=bool(output or plots or perfetto)) if folder else None
    _report(inputs, target, output_format)


def analyze_and_print(folder: Path, output_format: str = "table", nsys_path: str | None = None) -> "Summary":
    """What `harness analyze FOLDER` does."""
    from harness.analysis.evidence.inputs import find_inputs
    from harness.analysis.evidence.options import Options
    from harness.analysis.outputs.writing import Output

    return _report(find_inputs([folder], Options(nsys_path=nsys_path)), Output(folder), output_format)


def _report(inputs: "Inputs", output: "Output | None", output_format: str) -> "Summary":
    from harness.analysis.outputs.writing import analyze_into

    with progress_on_stderr() as progress:
        outcome = analyze_into(output, inputs, progress)
    _print(outcome.summary, output_format)
    if outcome.failure:
        raise outcome.failure
    if outcome.page:
        say(f"Open {outcome.page}; results.db, summary.csv and summary.json are beside it.")
    return outcome.summary


def _print(summary: "Summary", output_format: str) -> None:
    from harness.analysis.cells.notices import abridged

    if output_format == "table":
        from harness.analysis.report.formats.terminal import print_summary

        print_summary(summary)
    elif output_format == "json":
        from harness.analysis.schema.summary import as_json

        click.echo(as_json(summary), nl=False)
    elif output_format == "csv":
        from harness.analysis.report.formats import spreadsheet

        click.echo(spreadsheet.render(summary), nl=False)
    else:
        from harness.analysis.report.formats import markdown

        click.echo(markdown.render(summary).rstrip("\n"))
    sys.stdout.flush()
    warn(abridged(summary["warnings"]))
