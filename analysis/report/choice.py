"""The page's one choice of a cell or a load: what can be chosen, and which rows and marks belong to each.

It goes by the names that tables and charts already use, so a new one follows the choice with no code of its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from harness.analysis.base.numbers import Number
from harness.analysis.report.charts.model import Series
from harness.analysis.report.table import Table, text_of
from harness.analysis.runfolder.cell import CellId

_NAME_COLUMNS = ("Load", "Scenario")


class Choices:
    """Each is known by its number, which is its place in `labels`."""

    def __init__(self, tables: Sequence[Table], labels: Iterable[str] = ()) -> None:
        named = dict.fromkeys(cell for table in tables for row in table.rows if (cell := _cell_of(table, row)))
        batched = {cell.scenario for cell in named if cell.batch_size is not None}
        cells = [cell for cell in named if cell.batch_size is not None or cell.scenario not in batched]
        self.labels = list(dict.fromkeys([*(cell.label for cell in cells), *labels]))
        self.noun = "load" if any("Load" in table.columns for table in tables) else "cell"
        self._numbers = {label: number for number, label in enumerate(self.labels)}
        self._of_scenario: dict[str | None, list[int]] = defaultdict(list)
        for cell in cells:
            self._of_scenario[cell.scenario].append(self._numbers[cell.label])

    def number(self, name: str) -> int | None:
        """Of the cell whose label the name is, or starts with, as in `chat bs=8: decode`."""
        ends = [len(name), *reversed([match.start() for match in re.finditer("[ :,]", name)])]
        return next((self._numbers[name[:end]] for end in ends if name[:end] in self._numbers), None)

    def of_row(self, table: Table, row: Sequence[str | Number]) -> list[int] | None:
        """A row about a whole scenario belongs to all its cells. None if the table is not about cells."""
        if not (cell := _cell_of(table, row)):
            return None
        return self._of_scenario[cell.scenario] if cell.batch_size is None else [self._numbers[cell.label]]

    def of_points(self, series: Series) -> list[int | None]:
        """Each point's cell, by its bar's name, else its label, else the name of the series."""

        def of(at: int, x: object) -> int | None:
            names = [x if isinstance(x, str) else "", *series.labels[at : at + 1]]
            found = (number for name in names if (number := self.number(name)) is not None)
            return next(found, self._numbers.get(series.name) if not series.phase else None)

        return [of(at, x) for at, x in enumerate(series.x)]


def _cell_of(table: Table, row: Sequence[str | Number]) -> CellId | None:
    entries = dict(zip(table.columns, row, strict=True))
    name = next((text_of(entries[column]) for column in _NAME_COLUMNS if column in entries), None)
    batch = entries.get("Batch")
    size = int(batch.value) if isinstance(batch, Number) and batch.value else None
    return None if name is None else CellId(name, size)
