"""Prints a summary or tables to stdout. A table that is too wide is rearranged, so that no figure is ever cut."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from harness.analysis.base.text import printable
from harness.analysis.cells import caveats
from harness.analysis.report import sections
from harness.analysis.report.charts.model import PHASE_COLOURS
from harness.analysis.report.table import Table, text_of
from harness.analysis.schema.summary import Summary

_Line = list[tuple[str, str]]  # pieces of text with their styles

_GAP = 2
_NARROWEST_TEXT = 24  # a column of names or sentences wraps, down to this width
_PIPE_WIDTH = 140
_PROSE_WIDTH = 120


def print_summary(summary: Summary) -> None:
    console = _console()
    _say(console, summary["label"], "bold")
    if facts := caveats.in_short(summary):
        _say(console, " · ".join(facts))
    for mark in caveats.marks(summary):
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
    lines = _wrapped(console, text, max(1, min(console.width, _PROSE_WIDTH) - len(bullet)))
    _write(console, [[(" " * len(bullet) if at else bullet, ""), (line, style)] for at, line in enumerate(lines)])


def _wrapped(console: Console, text: str, width: int) -> list[str]:
    text = printable(text)
    if cell_len(text) <= width:
        return [text]
    return [line.plain.rstrip() for line in Text(text).wrap(console, width, overflow="fold")]


def _write(console: Console, lines: Iterable[_Line]) -> None:
    """As finished segments: rich's own table layout would take a third of a second on a large sweep."""
    segments = []
    for line in lines:
        while line and not line[-1][0].strip():
            line.pop()
        segments += [*(Segment(text, Style.parse(style) if style else None) for text, style in line), Segment.line()]
    console.print(Segments(segments), crop=False)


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
    grouped = _has_groups(table) and _total(_full_widths(table)) > console.width
    body, indent = (table.only(range(1, len(table.columns))), _GAP) if grouped else (table, 0)
    widths = _widths(body, console.width - indent)
    numeric = [body.is_numeric(at) for at in range(len(widths))]

    def lines_of(texts: Sequence[str], style: str = "") -> Iterator[_Line]:
        cells = [_wrapped(console, text, width) for text, width in zip(texts, widths, strict=True)]
        for pieces in zip_longest(*cells, fillvalue=""):
            line = [(" " * indent, "")]
            for piece, width, right in zip(pieces, widths, numeric, strict=True):
                space = " " * (width - cell_len(piece))
                shown = (piece, style or PHASE_COLOURS.get(piece.rstrip("*"), ""))
                line += [(space, ""), shown, (" " * _GAP, "")] if right else [shown, (space + " " * _GAP, "")]
            yield line

    rule = "-" if console.options.ascii_only else "─"
    lines = [*lines_of(body.columns, "bold"), *lines_of([rule * width for width in widths], "dim")]
    for heading, pairs in groupby(zip(table.rows, body.rows, strict=True), lambda pair: text_of(pair[0][0])):
        if grouped:
            lines += [[(text, "italic")] for text in _wrapped(console, heading, console.width)]
        lines += [line for _, row in pairs for line in lines_of([text_of(entry) for entry in row])]
    _write(console, lines)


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
