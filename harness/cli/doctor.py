"""`harness doctor`: what is installed, what works, and the fix for what does not."""

import json
from collections.abc import Callable
from pathlib import Path

import click

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.text import printable


@click.command("doctor")
@click.option("--nsys-path", metavar="PATH", help="The nsys program, or its install folder.")
@click.option("--format", "output_format", type=click.Choice(["table", "json"]), default="table")
def command(nsys_path: str | None, output_format: str) -> None:
    """Check what is installed and what works.

    The exit status is 1 if `harness profile --nsys` could not run here on any engine. What is merely
    missing, such as a GPU or one engine, is a note.
    """
    from harness.analysis.runfolder.engines import ENGINES
    from harness.capture import preflight

    def nsys() -> str:
        found = preflight.check_nsys(nsys_path)
        return f"{found.version} at {found.path}; {preflight.check_trace(found)}"

    needed: dict[str, Callable[[], str]] = {"platform": preflight.check_platform, "nsys": nsys}
    optional: dict[str, Callable[[], str]] = {
        "GPU power": preflight.check_power,
        "torch on GPU": preflight.check_torch_gpu,
        "engine hf": lambda: preflight.check_libraries(ENGINES["hf"].libraries, "hf"),
        "engine vllm": lambda: preflight.check_libraries(ENGINES["vllm"].libraries, "vllm"),
        "engine ollama": preflight.check_ollama,
        "quantization": lambda: preflight.check_libraries(("bitsandbytes", "accelerate"), "hf,quant"),
        "disk": lambda: preflight.check_space(Path.cwd()),
    }
    results = []
    for name, check in (needed | optional).items():
        try:
            status, detail = "ok", check()
        except HarnessError as error:
            status, detail = "failed" if name in needed else "note", str(error)
        results.append({"check": name, "status": status, "detail": detail})
        if output_format == "table":
            click.echo(f"{status:<7}{name:<15}{printable(detail)}")
    if output_format == "json":
        click.echo(json.dumps({"schema": 1, "checks": results}, indent=2))
    if any(result["status"] == "failed" for result in results):
        raise click.exceptions.Exit(1)
