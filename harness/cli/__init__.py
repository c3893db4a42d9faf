"""The `harness` command. Each subcommand is the `command` of the module with its name, imported only when it runs.

A command parses flags, calls the library and prints. Read `analyze`, then `profile` with `profile_options`. `load`
with `load_options`, `watch`, `predict`, `tune`, `compare`, `power` and `doctor` follow the same pattern. `options` has
the flags that commands share, and `console` the terminal.
"""

import atexit
import gc
import importlib
import os
import sys
from typing import NoReturn, cast

import click

from harness import __version__
from harness.analysis.base.errors import EndedAsAsked, HarnessError
from harness.analysis.base.scratch import clear_abandoned
from harness.cli.console import prepare_streams, say
from harness.launch.signals import signals_interrupt

_COMMANDS = {
    "profile": "Run a profile or trace a command, then analyze it.",
    "load": "Load a live server, then analyze its requests.",
    "watch": "Watch a server that is in use, and send it nothing.",
    "predict": "Predict a loaded server under other traffic and settings.",
    "tune": "Try settings, and confirm the best in fresh runs.",
    "analyze": "Give every kernel and joule of a run or trace to a phase.",
    "compare": "Show what changed between runs or traces.",
    "power": "Summarize a power log, or record one.",
    "doctor": "Check what is installed and what works.",
}


def _note_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta["debug"] = True


def _debug_option() -> click.Option:
    return click.Option(
        ["--debug"], is_flag=True, expose_value=False, callback=_note_debug, help="Show a traceback on failure."
    )


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command = cast(click.Command, importlib.import_module(f"harness.cli.{cmd_name}").command)
        if not any(param.name == "debug" for param in command.params):
            command.params.append(_debug_option())
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            with signals_interrupt(ctrl_c=False):  # so that SIGTERM too removes temporary files
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            _fail("Interrupted.", 1)
        except EndedAsAsked as ending:
            say(str(ending))
            sys.exit(ending.exit_status)
        except Exception as error:
            if ctx.meta.get("debug"):
                raise
            if isinstance(error, HarnessError):
                _fail(str(error), error.exit_status)
            if isinstance(error, OSError):
                where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | os.PathLike) else ""
                _fail(f"{error.strerror or error}{where}. Check the path, its permissions and the free space.", 1)
            _fail(f"Unexpected {type(error).__name__}: {error}. Run again with --debug and report the traceback.", 1)


def _fail(message: str, status: int) -> NoReturn:
    say(f"Error: {message}")
    sys.exit(status)


@click.group(cls=_Commands, params=[_debug_option()], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="harness")
def main() -> None:
    """Where an LLM's GPU time and energy go, prefill or decode, and why."""
    atexit.register(gc.freeze)  # so that Python skips a full garbage collection on its way out
    prepare_streams()
    clear_abandoned()
