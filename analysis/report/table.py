"""A table that the terminal, Markdown and the page all draw. It holds plain text, which each renderer escapes."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Number:
    """A figure as it is shown, with the value that it sorts by."""

    text: str
    value: float | None


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Number]]
    notes: Sequence[str] = ()  # what is measured, estimated or unknown in it
