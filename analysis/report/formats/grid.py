"""The one grid in which the terminal shows a table. `screen` and `terminal` choose its rows, columns and widths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from harness.analysis.base.numbers import Number
from harness.analysis.base.text import printable
from harness.analysis.report.charts.model import PHASE_COLOURS
from harness.analysis.report.table import Table, text_of

PROSE_WIDTH = 120
MARGIN = 1  # each column has this space on one side, the outermost too
_GAP = MARGIN + 1  # with rich's divider

_Row = Sequence[str | Number]


@dataclass(frozen=True)
class TerminalGrid:
    """For a rich console to print. Text that is wider than its column wraps, unless a subclass fits it otherwise."""

    table: Table
    widths: Sequence[int]
    headings: Sequence[str] = ()  # for each row, what it stands below
    indented: bool = False  # the margins are on the left
    name_style: str = "bold"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self.headings:
            yield self._block(self.table.rows, with_names=True)
            return
        yield self._block([], with_names=True)
        for heading, pairs in groupby(zip(self.headings, self.table.rows, strict=True), lambda pair: pair[0]):
            yield from self.fit_heading(heading, console)
            yield self._block([row for _, row in pairs], with_names=False)

    def fit_name(self, column: int) -> RenderableType:
        return Text(printable(self.table.columns[column]))

    def fit_entry(self, text: str, column: int) -> Text:
        return Text(printable(text), phase_colour(text))

    def fit_heading(self, heading: str, console: Console) -> list[Text]:
        return prose(console, heading, "italic")

    @cached_property
    def _numeric(self) -> list[bool]:
        return [self.table.is_numeric(column) for column in range(len(self.widths))]

    def _block(self, rows: Iterable[_Row], *, with_names: bool) -> RichTable:
        """Fixed widths keep the blocks in line, and stop rich from cutting a figure short."""
        block = RichTable(
            box=box.SIMPLE_HEAD,
            show_edge=False,
            show_header=with_names,
            header_style=self.name_style,
            padding=(0, 0, 0, MARGIN) if self.indented else (0, MARGIN, 0, 0),
            width=total_width(self.widths) + MARGIN,
        )
        for column, width in enumerate(self.widths):
            name = self.fit_name(column) if with_names else ""
            block.add_column(name, width=width, justify="right" if self._numeric[column] else "left", overflow="fold")
        for row in rows:
            block.add_row(*(self.fit_entry(text_of(entry), column) for column, entry in enumerate(row)))
        return block


def total_width(widths: Sequence[int]) -> int:
    """From the first column's text to the last one's."""
    return sum(widths) + _GAP * (len(widths) - 1)


def widest_entry(table: Table, column: int) -> int:
    return max((cell_len(printable(text_of(row[column]))) for row in table.rows), default=0)


def widest_word(name: str) -> int:
    """What a column's name needs if it wraps."""
    return max((cell_len(printable(word)) for word in name.split()), default=0)


def has_groups(table: Table) -> bool:
    """Whether its first column can stand above the rows instead, as headings."""
    return table.keys > 1 and not table.is_numeric(0)


def phase_colour(text: str) -> str:
    """Empty unless the text is a phase's name. An inferred phase has a star."""
    return PHASE_COLOURS.get(text.rstrip("*"), "")


def prose(console: Console, text: str, style: str = "", bullet: str = "") -> list[Text]:
    """All of the text, in lines that are short enough to read."""
    width = max(1, min(console.width, PROSE_WIDTH) - len(bullet))
    lines = []
    for at, line in enumerate(Text(printable(text), style).wrap(console, width, overflow="fold")):
        line.rstrip()
        lines.append(Text(" " * len(bullet) if at else bullet) + line)
    return lines
