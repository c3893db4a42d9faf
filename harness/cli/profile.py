"""`harness profile`: run a profile or trace a command, then analyze the run."""

import contextlib
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.analysis.base.errors import HarnessError, UsageError
from harness.cli.console import say
from harness.cli.profile_options import keys_given, profile_options

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile


class _WithCommand(click.Command):
    """What follows `--` is the user's command, which click would take for the PROFILE argument."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["command"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


@click.command("profile", cls=_WithCommand)
@click.argument("source", metavar="[PROFILE] [-- COMMAND...]", required=False)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The run folder [default: runs/NAME-TIME].")
@profile_options
@click.option("--scenario", "only", multiple=True, metavar="NAME", help="Run only this scenario; may be repeated.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Set any key of the profile.")
@click.option(
    "--nsys-arg", "--nsys-args", "nsys_args", multiple=True, metavar="FLAGS", help="Flags that override ours."
)
@click.option("--nsys-path", metavar="PATH", help="The nsys program, or its install folder.")
@click.option("--label", help="The run's name in reports and comparisons.")
@click.option("--format", "output_format", type=click.Choice(["table", "json", "csv", "md"]), default="table")
@click.option("--resume", is_flag=True, help="Finish the run in the folder given as PROFILE or with -o.")
@click.option("--force", is_flag=True, help="Replace the run in the output folder.")
@click.option("--dry-run", is_flag=True, help="Print the plan and the nsys command, and run nothing.")
@click.option("--list", "list_only", is_flag=True, help="Name the built-in profiles and model shapes.")
@click.pass_context
def command(
    ctx: click.Context,
    /,
    source: str | None,
    output: Path | None,
    only: tuple[str, ...],
    assignments: tuple[str, ...],
    nsys_args: tuple[str, ...],
    nsys_path: str | None,
    label: str | None,
    output_format: str,
    resume: bool,
    force: bool,
    dry_run: bool,
    list_only: bool,
    **flags: Any,
) -> None:
    """Run PROFILE, then analyze it. With `--nsys -- COMMAND...`, trace your own script or server instead.

    PROFILE is a built-in name (quick by default), a .toml file, or an earlier run's folder or manifest.
    Flags override it.
    """
    from harness.capture import preflight

    if list_only:
        _print_built_in()
        return
    preflight.check_platform()

    from harness.capture import runs
    from harness.capture.recording import check_free, default_folder
    from harness.config.profilefile import DEFAULT, Overrides, load_profile
    from harness.launch.tracing import user_command

    keys, every_scenario = keys_given(flags, nsys_args)
    if (theirs := ctx.meta.get("command")) is not None:
        extra = keys.pop("trace.nsys_args", [])
        traced = keys.pop("trace.enabled", False)
        keys.pop("trace.all", None)
        if not theirs or not traced:
            raise UsageError(
                "Tracing takes --nsys and a command.", "Write `harness profile --nsys -- python script.py`."
            )
        if source or keys or every_scenario or only or assignments or resume:
            raise UsageError("A traced command takes no profile, no profile flags and no --resume.", "Leave them out.")
        folder = output or default_folder("command")
        if dry_run:
            _print_command([*user_command(_nsys_if_found(nsys_path), folder, extra), *theirs])
            return
        check_free(folder, force=force)
        _run(lambda: runs.run_command(theirs, folder, label, nsys_path, extra), folder, output_format, nsys_path)
        return

    if resume:
        output = _folder_to_resume(source, output, force=force)
    profile = load_profile(
        source or str(output if resume else DEFAULT), Overrides(keys, assignments, every_scenario, only)
    )
    folder = output or default_folder(profile.name)
    if dry_run:
        _print_plan(profile, folder, nsys_path)
    elif resume:
        _run(lambda: runs.resume_profile(profile, folder, nsys_path), folder, output_format, nsys_path)
    else:
        check_free(folder, force=force)
        _run(lambda: runs.run_profile(profile, folder, label, nsys_path), folder, output_format, nsys_path)


def _folder_to_resume(source: str | None, output: Path | None, *, force: bool) -> Path:
    from harness.analysis.runfolder.folder import MANIFEST, RunFolder

    if force:
        raise UsageError("--resume finishes a run and --force replaces it.", "Give one of them.")
    folder = output or Path(source or "")
    folder = folder.parent if folder.name == MANIFEST else folder
    if not (source or output) or not RunFolder(folder).exists():
        raise UsageError(f"There is no run to resume in {folder}.", "Write `harness profile --resume RUN_DIR`.")
    return folder


def _run(capture: Callable[[], None], folder: Path, output_format: str, nsys_path: str | None) -> None:
    """Whatever a failed run did measure is reported too, before its error."""
    from harness.capture.recording import RunFailed
    from harness.cli.analyze import analyze_and_print

    try:
        capture()
    except RunFailed as failure:
        if failure.has_results:
            with contextlib.suppress(HarnessError, OSError):
                analyze_and_print(folder, output_format, nsys_path)
        raise
    analyze_and_print(folder, output_format, nsys_path)
    say(f"Run folder: {folder}")


def _print_built_in() -> None:
    from harness.analysis.roofline.shapes import shape_names
    from harness.config.profilefile import built_in, load_profile

    for name in built_in():
        click.echo(f"{name:<13}{load_profile(name).description}")
    click.echo(f"\nShapes with random weights, for --model: {', '.join(shape_names())}")


def _print_plan(profile: "Profile", folder: Path, nsys_path: str | None) -> None:
    from harness.analysis.base.text import printable
    from harness.config import plan
    from harness.launch.tracing import sweep_command
    from harness.launch.workload import python_module

    click.echo(printable(f"Profile {profile.name}: engine {profile.engine}, model {profile.model}, into {folder}"))
    click.echo(f"Timed pass: {profile.warmups} warm-up(s) and {profile.repeats} repeat(s) of each cell")
    for cell in plan.cells(profile):
        scenario = cell.scenario
        prompt = f"{scenario.prompt_tokens} tokens" if scenario.prompt_tokens else "text"
        click.echo(printable(f"  {cell}: {prompt} in, {scenario.output_tokens} out"))
    if profile.trace.enabled:
        windows = f"the prefill, and {profile.trace.decode_steps} decode steps at the start, middle and end"
        click.echo(f"Traced pass: {windows if plan.is_windowed(profile) else 'everything'}")
        prefix = sweep_command(_nsys_if_found(nsys_path), profile, folder, on_gpu=True)
        _print_command([*prefix, *python_module("harness.engines.worker"), "SOCKET"])


def _print_command(words: list[str]) -> None:
    from harness.analysis.base.secrets import redact

    click.echo(redact(shlex.join(words)))


def _nsys_if_found(nsys_path: str | None) -> Any:
    from harness.analysis.trace.read.nsys import find_nsys

    try:
        return find_nsys(nsys_path)
    except HarnessError as error:
        say(f"Warning: {error}")
        return None
