"""Prints a summary or tables to stdout. A table that is too wide is rearranged, so that no figure is ever cut."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from harness.analysis.report import sections
from harness.analysis.report.chart import PHASE_COLOURS
from harness.analysis.report.sections import setup
from harness.analysis.report.table import Table, text_of
from harness.analysis.summary import Summary
from harness.analysis.text import printable

_GAP = 2
_NARROWEST_TEXT = 24  # a column of names or sentences wraps, down to this width
_PIPE_WIDTH = 140
_PROSE_WIDTH = 120


def print_summary(summary: Summary) -> None:
    console = _console()
    _say(console, summary["label"], "bold")
    if facts := setup.in_short(summary):
        _say(console, " · ".join(facts))
    for mark in setup.marks(summary):
        _say(console, mark.sentence, "yellow")
    print_headlines(summary["findings"]["headlines"])
    print_tables(sections.tables(summary, brief=True))


def print_headlines(headlines: Sequence[str], title: str = "Findings") -> None:
    if not headlines:
        return
    console = _console()
    console.print()
    _say(console, title, "bold")
    for headline in headlines:
        _say(console, headline, bullet="- ")


def print_tables(tables: Iterable[Table]) -> None:
    console = _console()
    for table in tables:
        console.print()
        _say(console, table.title, "bold")
        for number, part in enumerate(_parts(table, console.width)):
            if number:
                console.print()
            _print_part(console, part)
        for note in table.notes:
            _say(console, note, "dim")


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    return console


def _say(console: Console, text: str, style: str = "", bullet: str = "") -> None:
    width = max(1, min(console.width, _PROSE_WIDTH) - len(bullet))
    for number, line in enumerate(Text(printable(text), style).wrap(console, width, overflow="fold")):
        line.rstrip()
        console.print(Text(" " * len(bullet) if number else bullet) + line, soft_wrap=True)


def _parts(table: Table, width: int) -> list[Table]:
    """The table, cut between columns into as few parts as fit. Each part repeats the key columns."""
    keys = list(range(min(table.keys, len(table.columns))))
    least = _least_widths(table)
    if _has_groups(table):
        least[0] = 0
    parts = [keys.copy()]
    for column in range(len(keys), len(table.columns)):
        if len(parts[-1]) > len(keys) and _total([least[at] for at in [*parts[-1], column]]) > width:
            parts.append(keys.copy())
        parts[-1].append(column)
    return [table.only(part) for part in parts]


def _print_part(console: Console, table: Table) -> None:
    """If the rows would wrap, the first column becomes headings above them."""
    if not _has_groups(table) or _total(_full_widths(table)) <= console.width:
        _print_grid(console, table, _widths(table, console.width), range(len(table.rows)), header=True)
        return
    rest = table.only(range(1, len(table.columns)))
    widths = _widths(rest, console.width - _GAP)
    _print_grid(console, rest, widths, [], header=True, indent=_GAP)
    for heading, rows in groupby(range(len(table.rows)), lambda at: text_of(table.rows[at][0])):
        _say(console, heading, "italic")
        _print_grid(console, rest, widths, list(rows), header=False, indent=_GAP)


def _print_grid(
    console: Console, table: Table, widths: Sequence[int], rows: Sequence[int], *, header: bool, indent: int = 0
) -> None:
    grid = rich.table.Table.grid(padding=(0, _GAP, 0, 0))
    for at, width in enumerate(widths):
        grid.add_column(width=width, justify="right" if table.is_numeric(at) else "left", overflow="fold")
    if header:
        grid.add_row(*(Text(printable(name), "bold") for name in table.columns))
        grid.add_row(*(Text(("-" if console.options.ascii_only else "─") * width, "dim") for width in widths))
    for row in rows:
        texts = (printable(text_of(entry)) for entry in table.rows[row])
        grid.add_row(*(Text(text, PHASE_COLOURS.get(text.rstrip("*"), "")) for text in texts))
    # On a screen too narrow for even one figure, overflowing is better than cutting it.
    options = console.options.update(width=_total(widths))
    for line in console.render_lines(grid, options, pad=False):
        text = Text.assemble(" " * indent, *((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _has_groups(table: Table) -> bool:
    return table.keys > 1 and not table.is_numeric(0)


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _full_widths(table: Table) -> list[int]:
    """What each column needs if only its heading wraps."""
    return [
        max(1, *(cell_len(printable(text)) for text in [*name.split(), "", *(text_of(row[at]) for row in table.rows)]))
        for at, name in enumerate(table.columns)
    ]


def _least_widths(table: Table) -> list[int]:
    return [
        width if table.is_numeric(at) else min(width, _NARROWEST_TEXT) for at, width in enumerate(_full_widths(table))
    ]


def _widths(table: Table, width: int) -> list[int]:
    """Every column gets its least width. What is left goes to wrapped text, then to wrapped headings."""
    widths, full = _least_widths(table), _full_widths(table)
    for wanted in (full, [cell_len(printable(name)) for name in table.columns]):
        while _total(widths) < width and (short := [at for at in range(len(widths)) if widths[at] < wanted[at]]):
            widths[min(short, key=widths.__getitem__)] += 1
    return widths
