"""`harness doctor`: what is installed, what works, and the fix for what does not."""

import json

import click

from harness.cli.options import details_option, format_option


@click.command("doctor")
@click.option("--nsys-path", metavar="PATH", help="The nsys program, or its install folder.")
@format_option()
@details_option
def command(nsys_path: str | None, output_format: str, details: bool) -> None:
    """Check what is installed and what works.

    The exit status is 1 if `harness profile --nsys` could not run here on any engine. What is merely
    missing, such as a GPU or one engine, is a note.
    """
    from harness.analysis.report.formats import screen
    from harness.capture.preflight import check_everything

    results = []
    for result in check_everything(nsys_path):
        results.append(result)
        if output_format == "table":
            screen.print_entry(f"{result['status']:<7}{result['check']:<15}", result["detail"], whole=details)
    if output_format == "json":
        click.echo(json.dumps({"schema": 1, "checks": results}, indent=2))
    if any(result["status"] == "failed" for result in results):
        raise click.exceptions.Exit(1)
