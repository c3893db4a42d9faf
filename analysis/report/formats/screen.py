"""Fits a `Screen` into 50 lines of at most 120 columns, whatever its names and however many its rows.

Findings get their room first, and the table what is left. Whole findings, rows and columns are left out, and the screen
says so; a name is cut in its middle, and a figure never.
"""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from harness.analysis.base.text import printable
from harness.analysis.report.charts.model import PHASE_COLOURS
from harness.analysis.report.screen import Excerpt, Screen
from harness.analysis.report.table import Table, text_of

LINES, COLUMNS, FINDINGS = 50, 120, 5
_FEWEST_COLUMNS = 20
_MOST_HEAD_LINES = 8
_MOST_FINDING_LINES = 16
_MOST_ENTRY_LINES = 4
_FEWEST_GROUPS = 2  # of the table's rows, which later findings give way to
_NAME_WIDTHS = (72, 40, 30, 22)  # tried in turn; a column is given up rather than cut names any shorter
_LONGEST_WORD = 72
_GAP = "  "
# A figure stays with its unit, and --set with its key. rich breaks at a no-break space too, so the glue is private.
_UNBROKEN, _GLUE = re.compile(r"(?<=\d) (?=(?:[mµn]?s|[JW]|[KMG]i?B)\b)|(?<=--set) "), "\ue000"
_MEASURE = Console()


def print_screen(screen: Screen) -> None:
    print_lines(fit(screen, width()))


def print_entry(label: str, text: str, *, whole: bool) -> None:
    """One line of a short checklist, wrapped beside its label or, where the terminal is narrow, after it."""
    columns = width()
    lines = wrapped(text, columns, sys.maxsize, indent=label, longest_word=sys.maxsize)
    if len(lines) > _MOST_ENTRY_LINES or columns < 2 * len(label):
        most = sys.maxsize if whole else _MOST_ENTRY_LINES
        lines = wrapped(f"{label.rstrip()}: {text}", columns, most, longest_word=sys.maxsize)
    print_lines(lines)


def width() -> int:
    """A pipe has no width, though COLUMNS may give it one."""
    console = Console()
    given = console.width if console.is_terminal or "COLUMNS" in os.environ else COLUMNS
    return max(_FEWEST_COLUMNS, min(COLUMNS, given))


def print_lines(lines: Sequence[Text]) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    for line in lines:
        line.rstrip()
        console.print(line)


def fit(screen: Screen, columns: int) -> list[Text]:
    head = [Text(cut(screen.title, columns), "bold")]
    caveats = [line for caveat in screen.caveats for line in wrapped(caveat, columns, 2, "yellow")]
    facts = [line for fact in screen.facts for line in wrapped(fact, columns, 2)]
    head += [*facts[: max(2, _MOST_HEAD_LINES - len(caveats))], *caveats][:_MOST_HEAD_LINES]
    foot = [Text(), *wrapped(screen.more, columns, 4)]
    room = LINES - len(head) - len(foot)
    least = len(_table(screen.excerpt, _FEWEST_GROUPS, columns)) if screen.excerpt else 0
    findings = _findings(screen.findings, columns, room - least)
    return [*head, *findings, *_longest_table(screen.excerpt, columns, room - len(findings)), *foot]


def wrapped(
    text: str, columns: int, most: int, style: str = "", indent: str = "", longest_word: int = _LONGEST_WORD
) -> list[Text]:
    """At most `most` lines. The first begins with `indent`, and the others line up with it."""
    words = " ".join(cut(word, longest_word) for word in printable(text).split(" "))
    room = max(2, columns - len(indent))
    parts = Text(_UNBROKEN.sub(_GLUE, words)).wrap(_MEASURE, room, overflow="fold")
    lines = [part.plain.replace(_GLUE, " ").rstrip() for part in parts]
    if len(lines) > most:
        lines[most - 1 :] = [_start(lines[most - 1], room - 1) + "…"]
    return [Text((" " * len(indent) if at else indent) + line, style) for at, line in enumerate(lines)]


def cut(name: str, columns: int) -> str:
    """In the middle, since names often differ at their ends. Some scripts take two columns a character."""
    name = printable(name)
    if cell_len(name) <= columns:
        return name
    end = _start(name[::-1], (columns - 1) // 2)[::-1]
    return f"{_start(name, columns - 1 - cell_len(end))}…{end}"


def _start(text: str, columns: int) -> str:
    text = text[:columns]
    while cell_len(text) > columns:
        text = text[:-1]
    return text


def _findings(findings: Sequence[str], columns: int, room: int) -> list[Text]:
    """The first is shown even at the table's cost."""
    lines = [Text(), Text("Findings", "bold")] if findings else []
    shown = 0
    for finding in findings[:FINDINGS]:
        own = wrapped(finding, columns, _MOST_FINDING_LINES, indent="- ")
        if shown and len(lines) + len(own) >= room:
            break
        lines, shown = lines + own, shown + 1
    if rest := len(findings) - shown:
        lines += wrapped(f"and {rest:,} more with --details", columns, 1, "dim", "  ")
    return lines


def _longest_table(excerpt: Excerpt | None, columns: int, room: int) -> list[Text]:
    if not excerpt:
        return []
    counts = range(min(room, len(excerpt.groups or excerpt.table.rows)), 0, -1)
    sizes = [len(group) for group in excerpt.groups] or [1] * len(counts)
    tables = (_table(excerpt, count, columns) for count in counts if sum(sizes[:count]) < room)
    return next((lines for lines in tables if len(lines) <= room), [])


def _table(excerpt: Excerpt, count: int, columns: int) -> list[Text]:
    """With the first `count` groups of rows, in the table's own order."""
    whole = excerpt.table
    groups = excerpt.groups or [[at] for at in range(len(whole.rows))]
    table = replace(whole, rows=[whole.rows[at] for at in sorted(at for group in groups[:count] for at in group)])
    headings: list[str] = []
    if table.keys > 1 and not table.is_numeric(0):
        names = [text_of(row[0]) for row in table.rows]
        if len(set(names)) == 1:
            table = replace(_without(table, table.columns[:1]), title=f"{table.title}: {names[0]}")
        elif _total(_widths(table, _NAME_WIDTHS[0])) > columns:
            table, headings = _without(table, table.columns[:1]), names
    blank = [name for at, name in enumerate(table.columns) if not any(row[at] for row in table.rows)]
    table = _without(table, blank)
    narrow, widths = _narrowed(table, excerpt.spare, columns)
    left_out = [name for name in table.columns if name not in narrow.columns]
    shortfalls = [f"Shows {count:,} of {len(groups):,} {excerpt.unit}." if count < len(groups) else ""]
    shortfalls.append(f"No room for: {', '.join(left_out)}." if left_out else "")
    notes = [" ".join(filter(None, shortfalls)), *_notes_in_use(narrow)]
    return [
        Text(),
        Text(cut(table.title, columns), "bold"),
        *_grid(narrow, widths, headings, columns),
        *(line for note in notes if note for line in wrapped(note, columns, 4, "dim")),
    ]


def _notes_in_use(table: Table) -> list[str]:
    """A note that begins with a sign, or with a word and a colon, explains entries that may have been left out."""
    shown = " ".join(text_of(entry) for row in table.rows for entry in row)
    terms = [(note.partition(" ")[0], note) for note in table.notes]
    return [
        note
        for term, note in terms
        if not (term in ("~", "*") or (term.endswith(":") and term.islower())) or term.removesuffix(":") in shown
    ]


def _without(table: Table, names: Sequence[str]) -> Table:
    return table.only([at for at, name in enumerate(table.columns) if name not in names])


def _narrowed(table: Table, spare: Sequence[Sequence[str]], columns: int) -> tuple[Table, list[int]]:
    def fits(own: Table, name_width: int = _NAME_WIDTHS[-1]) -> bool:
        return _total(_widths(own, name_width)) <= columns

    left_out = [name for names in spare for name in names]
    for name in reversed(table.columns[1:]):
        left_out += [] if fits(_without(table, left_out)) else [name]
    for names in reversed(spare):
        if fits(_without(table, others := [name for name in left_out if name not in names])):
            left_out = others
    table = _without(table, left_out)
    widths = _widths(table, next((name_width for name_width in _NAME_WIDTHS if fits(table, name_width)), columns))
    return table, _with_whole_headings(table, [min(width, columns) for width in widths], columns)


def _widths(table: Table, name_width: int) -> list[int]:
    """If the headings wrap."""
    widths = []
    for at, name in enumerate(table.columns):
        longest = max(cell_len(printable(text_of(row[at]))) for row in table.rows)
        longest = longest if table.is_numeric(at) else min(longest, name_width)
        widths.append(max(2, longest, *map(cell_len, name.split())))
    return widths


def _with_whole_headings(table: Table, widths: list[int], columns: int) -> list[int]:
    whole = [max(width, cell_len(name)) for width, name in zip(widths, table.columns, strict=True)]
    return whole if _total(whole) <= columns else widths


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _grid(table: Table, widths: Sequence[int], headings: Sequence[str], columns: int) -> list[Text]:
    numeric = [table.is_numeric(at) for at in range(len(widths))]

    def line(texts: Sequence[str], style: str = "") -> Text:
        cells = []
        for text, width, right in zip(texts, widths, numeric, strict=True):
            shown = cut(text, width)
            padding = " " * (width - cell_len(shown))
            cells.append(
                Text(padding + shown if right else shown + padding, PHASE_COLOURS.get(text.rstrip("*"), style))
            )
        return Text(_GAP).join(cells)

    names = [
        [part.plain for part in wrapped(name, width, 3)] for name, width in zip(table.columns, widths, strict=True)
    ]
    height = max(map(len, names))
    lines = [line(texts, "bold") for texts in zip(*([""] * (height - len(own)) + own for own in names), strict=True)]
    lines.append(Text("─" * _total(widths)))
    for heading, rows in groupby(enumerate(table.rows), lambda pair: headings[pair[0]] if headings else ""):
        lines += [Text(cut(heading, columns), "italic")] if heading else []
        lines += [line([text_of(entry) for entry in row]) for _, row in rows]
    return lines
