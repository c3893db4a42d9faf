"""`harness compare`: what changed between runs or traces."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.analysis.base.errors import HarnessError, UsageError
from harness.cli.console import say, warn
from harness.cli.progress import progress_on_stderr

if TYPE_CHECKING:
    from harness.analysis.compare import Comparison

_PATH = click.Path(path_type=Path, readable=False)  # whoever opens the file gives the better message
_TRIPPED = 3


@click.command("compare")
@click.argument("sources", metavar="A B [C...]", nargs=-1, required=True, type=_PATH)
@click.option("--fail-over", type=float, metavar="PERCENT", help="Exit 3 if worse than A by this much beyond noise.")
@click.option("--drift", type=float, metavar="PERCENT", help="How far two runs of one set-up may differ by chance.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "md", "html"]),
    default="table",
    show_default=True,
    help="What to print.",
)
@click.option("-o", "--output", type=_PATH, metavar="DIR", help="Also write compare.html, .md and .json here.")
@click.option("--label", "labels", multiple=True, help="A run's name in the output; give one per run, in order.")
@click.option("--phase", "phases", multiple=True, metavar="NAME=REGEX", help="Take matching ranges as that phase.")
@click.option("--kernel-classes", type=_PATH, metavar="FILE", help="More kernel classes, in TOML.")
@click.option("--nsys-path", metavar="PATH", help="The nsys that converts a .nsys-rep, .qdrep or .qdstrm.")
def command(sources: Sequence[Path], output_format: str, output: Path | None, **given: Any) -> None:
    """Compare run folders, traces or saved summaries with the first, A.

    With --fail-over, exits 3 if TTFT, TPOT, J/token or a phase's kernel time per step got worse or a cell of A
    failed, and 1 if nothing can be judged.
    """
    from harness.analysis.compare import compare
    from harness.analysis.evidence.options import Options
    from harness.analysis.trace import parse_phase_option

    if output and (output.is_file() or output.suffix in (".html", ".md", ".json")):
        raise UsageError(f"-o takes a folder, not the file {output}.", "For one file, use --format and redirect it.")
    patterns = tuple(map(parse_phase_option, given["phases"]))
    with progress_on_stderr() as progress:
        comparison = compare(
            *sources,
            fail_over_pct=given["fail_over"],
            drift_pct=given["drift"],
            labels=given["labels"],
            options=Options(
                phase_patterns=patterns, kernel_classes=given["kernel_classes"], nsys_path=given["nsys_path"]
            ),
            progress=progress,
        )
    _print(comparison, output_format)
    if output:
        _write(comparison, output)
    if (gate := comparison["gate"]) and gate["status"] == "undecided":
        raise HarnessError(gate["message"])
    if gate and gate["status"] == "tripped":
        if output_format != "table":
            say(gate["message"])
        sys.exit(_TRIPPED)


def _print(comparison: "Comparison", output_format: str) -> None:
    from harness.analysis.report.comparison import render

    if output_format == "table":
        render.print_comparison(comparison)
    else:
        as_text = {"json": render.as_json, "md": render.as_markdown, "html": render.as_page}[output_format]
        click.echo(as_text(comparison).encode(errors="replace"), nl=False)  # UTF-8, whatever the console's encoding
    sys.stdout.flush()
    warn(comparison["warnings"])


def _write(comparison: "Comparison", folder: Path) -> None:
    from harness.analysis.base.files import write_atomically
    from harness.analysis.report.comparison import render

    folder.mkdir(parents=True, exist_ok=True)
    for suffix, as_text in (("html", render.as_page), ("md", render.as_markdown), ("json", render.as_json)):
        write_atomically(folder / f"compare.{suffix}", as_text(comparison))
    say(f"Open {folder / 'compare.html'}; compare.md and compare.json are beside it.")
