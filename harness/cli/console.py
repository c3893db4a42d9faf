"""Messages for the person at the terminal. They go to stderr, so that stdout holds only results."""

from collections.abc import Iterable

import click

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import printable


def say(message: str) -> None:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def warn(notices: Iterable[Notice]) -> None:
    for notice in notices:
        say(f"Warning: {notice['message']}")
