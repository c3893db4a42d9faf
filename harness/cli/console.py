"""The terminal. Results go to stdout and messages to stderr, and neither's encoding or reader can end a command."""

import io
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import click

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import printable


def say(message: str) -> None:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def warn(notices: Sequence[Notice], *, details: bool = False) -> None:
    """The few that matter most and a count of the rest, or with `details` all."""
    if not notices:
        return
    from harness.analysis.report import triage

    shown = [notice["message"] for notice in notices] if details else triage.most_pressing(notices)
    for message in shown:
        say(f"Warning: {message}")
    if len(shown) < sum(map(triage.asks_something, notices)):
        rest = len(notices) - len(shown)
        say(f"{rest:,} more warning{'s' * (rest > 1)}; --details or --format json lists them all.")


def prepare_streams() -> None:
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        sys.stdout = _outliving_its_reader(sys.stdout)
    if sys.stderr is sys.__stderr__ and sys.stderr is not None:
        sys.stderr = _outliving_its_reader(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names come in any script; a console's encoding may lack it
        sys.stdout.reconfigure(errors="backslashreplace")


class _Pipe(io.FileIO):
    """Drops what is written once `head` or a pager has quit: the files and the exit status are still wanted."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())  # children started from now on inherit it too
            return len(data)


def _outliving_its_reader(stream: TextIO) -> TextIO:
    if not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        return stream
    stream.flush()
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
