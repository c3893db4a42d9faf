"""The records in a file that people bring: JSON however it is laid out, or CSV under a header.

They come one at a time, each with its place in the file, so a reader holds only what it keeps and can stop early.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import UsageError

_JSON_GAP = r"(?:[\s,\ufeff]++|(?:#|//|```).*)*+"  # joined files have byte-order marks inside
_BETWEEN_VALUES = re.compile(_JSON_GAP)
_JSON_START = re.compile(_JSON_GAP + r"[\[{]")
_decode = json.JSONDecoder().raw_decode

_LINE = re.compile(r".*\n|.+")
_REMARK = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?])")  # a spreadsheet's #DIV/0! is a broken value, not a comment
_HEADER_WITHIN_LINES = 20


@dataclass(slots=True)
class FileRecord:
    value: Any  # a CSV row's is a dict
    line: int
    entry: int | None = None  # its number in a JSON array, which may be all on one line

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.entry is None else f"line {self.line}, entry {self.entry}"

    def entries(self, values: list[Any]) -> Iterator["FileRecord"]:
        """The records in an array that this one holds."""
        return (FileRecord(value, self.line, number) for number, value in enumerate(values, 1))


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


@dataclass(frozen=True)
class JsonRules:
    """How one kind of file is written as JSON."""

    # An array that begins with a part of a record, as a message is of a conversation, is one record as a whole.
    is_part: Callable[[Any], bool] = lambda _: False
    may_end_open: bool = False  # a program that logs into an array may never close it


def json_records(text: str, path: Path, remedy: str, rules: JsonRules) -> Iterator[FileRecord]:
    """The values one after another, and those of an array each on its own."""
    end = counted_to = 0
    line = 1
    entry: int | None = None  # None outside an array
    while (start := _skip_gap(text, end)) < len(text):
        line += text.count("\n", counted_to, start)
        counted_to = start
        if entry is None and text[start] == "[" and not _begins_with_part(text, start, rules):
            entry, end = 0, start + 1
            continue
        if text[start] == "]":
            entry, end = None, start + 1
            continue
        try:
            value, end = _decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, {_json_fault(error, text, start, line)}.", remedy) from error
        if entry is not None:
            entry += 1
        yield FileRecord(value, line, entry)
    if entry is not None and not rules.may_end_open:
        raise UsageError(f"{path}, line {line} is not JSON: the file ends before its array does.", remedy)


def _skip_gap(text: str, at: int) -> int:
    gap = _BETWEEN_VALUES.match(text, at)
    return gap.end() if gap else at


def _begins_with_part(text: str, bracket: int, rules: JsonRules) -> bool:
    try:
        first, _ = _decode(text, _skip_gap(text, bracket + 1))
    except (ValueError, RecursionError):  # it is empty, or will be reported in its turn
        return False
    return rules.is_part(first)


def _json_fault(error: Exception, text: str, start: int, line: int) -> str:
    """`start` and `line` are where the record begins."""
    if not isinstance(error, json.JSONDecodeError):  # a number or a nesting beyond Python's limits
        return f"line {line} is not JSON: {error}"
    # A line that is cut short is noticed only further on, which may be inside the records below it.
    next_record = text.find("\n" + text[start], start, error.pos)
    end = error.pos if next_record < 0 else next_record
    line += text[start:end].rstrip().count("\n")
    return f"line {line} is not JSON: {error.msg}"


@dataclass(frozen=True)
class CsvRules:
    """How one kind of file is written as CSV."""

    delimiters: str  # the likeliest first
    key: Callable[[str], str]  # of a column, from its name
    is_header: Callable[[list[str]], bool]  # whether a row with these keys is one
    # Cells hold people's own text. A row that begins with # is then no comment, and a stray quote is an error,
    # since it would swallow the rows below it.
    holds_prose: bool


@dataclass(frozen=True)
class CsvHeader:
    names: list[str]  # as written
    keys: list[str]
    delimiter: str
    last_line: int


def find_header(text: str, rules: CsvRules) -> CsvHeader | None:
    """A title or a comment may stand above it."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    top = list(islice(_lines(text), 2 * _HEADER_WITHIN_LINES))  # a name may hold line breaks
    for delimiter in rules.delimiters:
        for above in range(_HEADER_WITHIN_LINES):
            rows = csv.reader(top[above:], delimiter=delimiter, skipinitialspace=True, strict=rules.holds_prose)
            try:
                names = next(rows, [])
            except csv.Error:  # quotes that make sense only with another delimiter
                break
            keys = [rules.key(name) for name in names]
            if rules.is_header(keys):
                return CsvHeader(names, keys, delimiter, above + rows.line_num)
    return None


def csv_records(text: str, path: Path, remedy: str, header: CsvHeader, rules: CsvRules) -> Iterator[FileRecord]:
    """Each row's cells by their keys. Those that it lacks at its end are empty."""
    keys, width = header.keys, len(header.keys)
    first_named = next(at for at, key in enumerate(keys) if key)

    def is_no_record(cells: list[str]) -> bool:
        """A blank row, a comment, or the header again in files that were joined."""
        if not any(map(str.strip, cells)):
            return True
        if rules.holds_prose:
            return cells == header.names
        return bool(_REMARK.match(cells[0])) or rules.key(cells[first_named]) == keys[first_named]

    below = islice(_lines(text), header.last_line, None)
    rows = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=rules.holds_prose)
    try:
        for cells in rows:
            cells += [""] * (width - len(cells))
            if is_no_record(cells):
                continue
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise csv.Error(f"it has {len(cells)} cells under a header of {width}")
            yield FileRecord(dict(zip(keys, cells, strict=False)), header.last_line + rows.line_num)
    except csv.Error as error:
        raise UsageError(f"{path}, line {header.last_line + rows.line_num} is not CSV: {error}.", remedy) from error


def _lines(text: str) -> Iterator[str]:
    """A StringIO would copy the text, at four bytes a character."""
    return map(re.Match.group, _LINE.finditer(text))
