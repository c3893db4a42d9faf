"""The page's one choice of a cell or a load: what can be chosen, and the number that the page's script knows each by.

Rows, points and charts carry their cells as data, so no wording changes what follows the choice.
"""

from collections.abc import Iterable, Sequence

from harness.analysis.report.table import Table
from harness.analysis.runfolder.cell import CellId


class Choices:
    """The cells of the tables' rows, then any others. A cell's number is its place in `labels`."""

    def __init__(self, tables: Sequence[Table], others: Iterable[CellId] = ()) -> None:
        of_rows = [cell for table in tables for cells in table.row_cells for cell in cells]
        cells = list(dict.fromkeys([*of_rows, *others]))
        self.labels = [cell.label for cell in cells]
        self._numbers = {cell: number for number, cell in enumerate(cells)}
        self._numbers_by_label = {label: number for number, label in enumerate(self.labels)}

    def number(self, cell: CellId | str) -> int | None:
        """None if it cannot be chosen."""
        return self.labelled(cell) if isinstance(cell, str) else self._numbers.get(cell)

    def numbers(self, cells: Iterable[CellId]) -> list[int]:
        return sorted(self._numbers[cell] for cell in cells if cell in self._numbers)

    def labelled(self, label: str) -> int | None:
        """Of the cell that has exactly this label, which is all that a timeline's stretch says of it."""
        return self._numbers_by_label.get(label)
