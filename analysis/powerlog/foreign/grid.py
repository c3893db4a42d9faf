"""Finds the header and the rows among a log's lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn, pack
from harness.analysis.powerlog.model import LogOptions

_BLANKS = " "  # as a delimiter: any run of white space
_DELIMITERS = (",", ";", "\t", "|")
_BETWEEN = "\0"  # the cells of a row, once it is split
_HEADER_WITHIN_LINES = 200
_MAX_COLUMNS = 1_000
_RARE = 0.02  # a smaller share of odd rows is damage, and a larger one is the file's format
_NUMBER = re.compile(r"""["'+\-]*[.,]?\d(?!\d*-?[A-Za-z]+ .*[A-Za-z]{4})""")  # but not the name 8-Pin Power
_COMMENT = re.compile(r'[\s"]*(```|#(?![A-Z/0]+[!?]|N/A))')  # but #VALUE! is a spreadsheet's cell
# Cells that hold a blank: DCGM's "GPU 0", a number with its unit, a date with its time, and a bracketed unit.
_ONE_CELL = re.compile(
    r"(?<=\bGPU)\s+(?=\d)|(?<=\bGPU-I)\s+|(?<=\d)\s+(?=(?:[mk]?W|m?J|MHz|MiB|%|[AP]M)(?:\s|$))"
    r"|(?<=\d[-/.]\d\d) (?=\d\d?:\d\d)|(?<=\S)\s+(?=[\[(]\w{1,3}[\])])"
)


@dataclass(frozen=True)
class Grid:
    columns: list[TextColumn]
    delimiter: str
    skipped_lines: list[int]
    ends_inside_row: bool  # the last row has no line break, so its last cell may be cut short


def read_grid(blocks: Iterator[list[str]], options: LogOptions) -> Grid:
    first = next(blocks)
    at, delimiter, header = _find_header(first, options)
    rows = _RowReader(header, delimiter, options)
    rows.skipped += [number for number, line in enumerate(first[:at], start=1) if _numbers_in(line, delimiter) > 1]
    number = at + 2
    for lines, following in pairwise(chain([first[at + 1 :]], blocks, [[]])):
        rows.read(lines, number, ends_file=not following)
        number += len(lines) - 1
    if not rows.line_numbers:
        raise HarnessError("it has a header but no rows of readings.", "Check that the logger ran.")
    numbers = np.concatenate(rows.line_numbers)
    columns = [TextColumn(name, packed, numbers) for name, packed in zip(rows.labels, rows.packed, strict=True)]
    return Grid(columns, delimiter, rows.skipped, ends_inside_row=bool(numbers[-1] == number))


class _RowReader:
    """Sorts the lines below a header into rows and the rest, a block at a time."""

    def __init__(self, header: list[str], delimiter: str, options: LogOptions) -> None:
        self._header, self._delimiter, self._options = header, delimiter, options
        self._rare = 0.0  # a number of rows in a block
        self._trimmed = False  # rows lack the empty cells at their end
        self.labels = header
        self.packed: list[list[bytes]] = [[] for _ in header]
        self.line_numbers: list[NDArray[np.int32]] = []
        self.skipped: list[int] = []

    def read(self, lines: Sequence[str], first_number: int, *, ends_file: bool) -> None:
        header, delimiter, width = self._header, self._delimiter, len(self._header)
        rows: dict[int, str] = {}
        odd: dict[int, list[str]] = {}
        for number, line in enumerate(lines, start=first_number):
            plain = delimiter != _BLANKS and '"' not in line
            if plain and line[:1].isdigit() and line.count(delimiter) == width - 1:
                rows[number] = line.replace(delimiter, _BETWEEN)
                continue
            cells = _split(line, delimiter, width)
            if not any(cells) or cells == header:
                continue
            if len(cells) > width and cells[-1] == header[-1]:  # a logger was killed in mid-line and started again
                self.skipped.append(number)
            elif any(map(_NUMBER.match, cells)) and not _COMMENT.match(line):
                if len(cells) == width:
                    rows[number] = _BETWEEN.join(cells)
                else:
                    odd[number] = cells
            elif _is_units_row(cells):
                if not rows and not self.line_numbers and len(cells) == width:
                    self.labels = _with_units(header, cells)
            elif len(cells) > 1 and _header_score(cells, self._options) >= _header_score(header, self._options):
                raise HarnessError(f"its columns change on line {number}.", "Split it into one file for each header.")
            elif not _COMMENT.match(line):
                self.skipped.append(number)
        self._rare = max(self._rare, _RARE * (len(rows) + len(odd)))
        long = [number for number, cells in odd.items() if len(cells) > width]
        if len(long) > self._rare:
            raise self._too_many_cells(long[0], len(odd[long[0]]), lines[long[0] - first_number])
        rows |= self._filled_up(odd, last=max([*rows, *odd], default=0) if ends_file else 0)
        self.skipped += [number for number in odd if number not in rows]
        if numbers := sorted(rows):
            cells = _BETWEEN.join(map(rows.__getitem__, numbers)).split(_BETWEEN)
            for index, packed in enumerate(self.packed):
                packed.append(pack(cells[index::width]))
            self.line_numbers.append(np.array(numbers, np.int32))

    def _filled_up(self, odd: dict[int, list[str]], last: int) -> dict[int, str]:
        """The rows that only lack empty cells at their end. The file's `last` may instead be cut short."""
        width = len(self._header)
        short = [number for number, cells in odd.items() if 1 < len(cells) < width and number != last]
        self._trimmed |= len(short) > max(1, self._rare) and self._delimiter != _BLANKS
        if not self._trimmed:
            return {}
        short += [last] if short and len(odd.get(last, ())) == len(odd[short[-1]]) else []
        return {number: _BETWEEN.join(odd[number] + [""] * (width - len(odd[number]))) for number in short}

    def _too_many_cells(self, number: int, cells: int, line: str) -> HarnessError:
        where = f"line {number} has {cells} cells under a header of {len(self._header)}: {line[:80]!r}."
        if self._delimiter == ",":
            return HarnessError(
                f"{where} An unquoted decimal comma would cause that.",
                "Save it with decimal points, with the numbers in quotes or with semicolons between the cells.",
            )
        return HarnessError(where, "Give every column a name, and separate the cells with commas.")


def _find_header(lines: Sequence[str], options: LogOptions) -> tuple[int, str, list[str]]:
    """Titles above the header may mention power too, so the best line before the readings is taken."""
    best: tuple[int, str, list[str]] = (0, _BLANKS, [])
    best_score = 0
    for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        if best_score > 2 and _numbers_in(line, best[1]) > 1:
            break
        splits = [(delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS]
        delimiter, cells = max(splits, key=lambda split: (_header_score(split[1], options), len(split[1])))
        if len(cells) < 2:
            words = _split(line, _BLANKS)
            delimiter, cells = (_BLANKS, words) if len(words) > 1 else ("\t", cells)
        score = _header_score(cells, options)
        units_of_best = best_score > 1 and _is_units_row(cells) and score <= best_score
        if score and score >= best_score and cells != best[2] and not units_of_best:
            best, best_score = (at, delimiter, cells), score
    if not best_score:
        first = next((line.strip()[:200] for line in lines if line.strip()), "")
        chosen = options.power_columns
        wanted = f"the column {chosen[0]!r}" if chosen else "a column of GPU power draw"
        raise HarnessError(
            f"no header names {wanted}. It begins {first!r}.",
            "Add a header such as timestamp,power_w, or name the column with --power-column. A limit is not a draw.",
        )
    return best


def _numbers_in(line: str, delimiter: str) -> int:
    return 0 if _COMMENT.match(line) else sum(bool(_NUMBER.match(cell)) for cell in _split(line, delimiter))


def _header_score(cells: Sequence[str], options: LogOptions) -> int:
    """0 for a line that is no header, and more the more it looks like one."""
    if len(cells) > _MAX_COLUMNS or any(map(_NUMBER.match, cells)):
        return 0
    roles = {found[0] for cell in cells if (found := names.role(cell))}
    has_draw = any(name in cells for name in options.power_columns) if options.power_columns else "power" in roles
    if not has_draw and not (any(map(names.is_field, cells)) and any(map(names.is_value, cells))):
        return 0
    return 1 + bool(roles & {"gpu", "uuid"}) + 2 * bool(roles & {"time", "date"} or options.time_column in cells)


def _split(line: str, delimiter: str, width: int = 0) -> list[str]:
    """A line's cells. Empty ones at its end are dropped, down to `width`."""
    if delimiter == _BLANKS:
        line = line.strip().rstrip(",;").lstrip("#")
        cells = line.split()
        if len(cells) == width:
            return cells
        return [cell.replace("\0", " ") for cell in _ONE_CELL.sub("\0", " ".join(cells)).split()]
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    if cells and cells[0].startswith("#"):
        cells[0] = cells[0].lstrip("# ")
    while len(cells) > width and not cells[-1]:
        cells.pop()
    if len(cells) == width + 1 > 2 and cells[0] == "GPU":  # a spreadsheet split DCGM's "GPU 0" in two
        return cells[1:]
    if len(cells) > width > 1 and delimiter == "," and line.count(", ") == width - 1:
        return [cell.strip() for cell in line.split(", ")]  # nvidia-smi's blanks set its commas apart from decimal ones
    return cells


def _is_units_row(cells: Sequence[str]) -> bool:
    known = {*names.ALL_UNITS, "id", "idx"}
    return any(names.spelled(cell.strip("[]()")) in known for cell in cells) and not any(
        (found := names.role(cell)) and found[0] == "power" and names.words(cell)[0] not in known for cell in cells
    )


def _with_units(header: Sequence[str], cells: Sequence[str]) -> list[str]:
    bare = [cell.strip("[]()") for cell in cells]
    return [
        f"{name} [{unit}]" if names.spelled(unit) in names.ALL_UNITS else name
        for name, unit in zip(header, bare, strict=True)
    ]
