"""Finds the header and the rows among a log's lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.model import LogOptions

_BLANKS = " "  # as a delimiter: any run of white space
_DELIMITERS = (",", ";", "\t", "|")
_BETWEEN = "\0"  # the cells of a row, once it is split
_HEADER_WITHIN_LINES = 200
_MAX_COLUMNS = 1_000
_CHUNK_ROWS = 2_000
_RARE = 0.02  # a smaller share of odd rows is damage, and a larger one is the file's format
_NUMBER = re.compile(r"""["'+\-]*[.,]?\d""")
_COMMENT = re.compile(r'[\s"]*(```|#(?![A-Z/0]+[!?]|N/A))')  # but #VALUE! is a spreadsheet's cell
# Cells that hold a blank: DCGM's "GPU 0", a number with its unit, a date with its time, and a bracketed unit.
_ONE_CELL = re.compile(
    r"(?<=\bGPU)\s+(?=\d)|(?<=\bGPU-I)\s+|(?<=\d)\s+(?=(?:[mk]?W|m?J|MHz|MiB|%|[AP]M)(?:\s|$))"
    r"|(?<=\d[-/.]\d\d) (?=\d\d?:\d\d)|(?<=\S)\s+(?=[\[(]\w{1,3}[\])])"
)


@dataclass(frozen=True)
class TextColumn:
    name: str
    text: str  # the cells, a line each: one string takes a tenth of the memory of a list
    line_numbers: Sequence[int]

    def cells(self) -> list[str]:
        return self.text.split("\n")

    def quote(self, row: int) -> str:
        return f"{self.cells()[row].strip()[:40]!r} in column {self.name!r} on line {self.line_numbers[row]}"


@dataclass(frozen=True)
class Grid:
    names: list[str]
    delimiter: str
    rows: list[str]  # each with one cell for every name
    line_numbers: list[int]
    skipped_lines: list[int]
    ends_inside_row: bool  # the last row has no line break, so its last cell may be cut short

    def middle_row(self) -> list[str]:
        return self.rows[len(self.rows) // 2].split(_BETWEEN)

    def columns(self, wanted: Iterable[int]) -> dict[int, TextColumn]:
        pieces: dict[int, list[str]] = {index: [] for index in wanted}
        for start in range(0, len(self.rows), _CHUNK_ROWS):
            cells = _BETWEEN.join(self.rows[start : start + _CHUNK_ROWS]).split(_BETWEEN)
            for index, texts in pieces.items():
                texts.append("\n".join(cells[index :: len(self.names)]))
        return {at: TextColumn(self.names[at], "\n".join(texts), self.line_numbers) for at, texts in pieces.items()}


def read_grid(lines: Sequence[str], options: LogOptions) -> Grid:
    at, delimiter, header = _find_header(lines, options)
    width = len(header)
    rows: dict[int, str] = {}
    odd: dict[int, list[str]] = {}
    strays = [number for number, line in enumerate(lines[:at], start=1) if _numbers_in(line, delimiter) > 1]
    labels = header
    for number, line in enumerate(lines[at + 1 :], start=at + 2):
        plain = delimiter != _BLANKS and '"' not in line
        if plain and line[:1].isdigit() and line.count(delimiter) == width - 1:
            rows[number] = line.replace(delimiter, _BETWEEN)
            continue
        cells = _split(line, delimiter, width)
        if not any(cells) or cells == header:
            continue
        if len(cells) > width and cells[-1] == header[-1]:  # a logger was killed in mid-line and started again
            strays.append(number)
        elif any(map(_NUMBER.match, cells)) and not _COMMENT.match(line):
            if len(cells) == width:
                rows[number] = _BETWEEN.join(cells)
            else:
                odd[number] = cells
        elif _is_units_row(cells):
            labels = _with_units(header, cells) if not rows and len(cells) == width else labels
        elif len(cells) > 1 and _header_score(cells, options) >= _header_score(header, options):
            raise HarnessError(f"its columns change on line {number}.", "Split it into one file for each header.")
        elif not _COMMENT.match(line):
            strays.append(number)
    strays += _settle_odd_rows(odd, rows, width, delimiter, lines)
    if not rows:
        raise HarnessError("it has a header but no rows of readings.", "Check that the logger ran.")
    numbers = sorted(rows)
    return Grid(labels, delimiter, [rows[n] for n in numbers], numbers, strays, numbers[-1] == len(lines))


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
        wanted = f"the column {options.power_column!r}" if options.power_column else "a column of GPU power draw"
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
    if not (options.power_column in cells if options.power_column else "power" in roles):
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


def _settle_odd_rows(
    odd: dict[int, list[str]], rows: dict[int, str], width: int, delimiter: str, lines: Sequence[str]
) -> list[int]:
    """Add to `rows` those that only lack empty cells at their end, and return the lines to skip."""
    rare = _RARE * (len(rows) + len(odd))
    long = [number for number, cells in odd.items() if len(cells) > width]
    if len(long) > rare:
        where = f"line {long[0]} has {len(odd[long[0]])} cells under a header of {width}: {lines[long[0] - 1][:80]!r}."
        if delimiter == ",":
            raise HarnessError(
                f"{where} An unquoted decimal comma would cause that.",
                "Save it with decimal points, with the numbers in quotes or with semicolons between the cells.",
            )
        raise HarnessError(where, "Give every column a name, and separate the cells with commas.")
    last = max(max(rows, default=0), max(odd, default=0))
    short = [number for number, cells in odd.items() if 1 < len(cells) < width and number != last]
    if len(short) > max(1, rare) and delimiter != _BLANKS:
        short += [last] if short and len(odd.get(last, ())) == len(odd[short[-1]]) else []
        rows |= {number: _BETWEEN.join(odd[number] + [""] * (width - len(odd[number]))) for number in short}
    return [number for number in odd if number not in rows]
