"""Reads a column of numbers in any locale's spelling, and refuses where two readings are possible."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn
from harness.analysis.powerlog.model import Floats

_ABSENT = re.compile(r"|-+|[–—]|n/?a|#n/a|nan|null|none|err!?|\[.*\]|not supported", re.IGNORECASE)
_CELL = re.compile(r"([-+]?[0-9.,]{1,40})([eE][-+]?[0-9]{1,3})?([^\W\d_]*)")
_NOISE = str.maketrans({"−": "-"} | dict.fromkeys(" \t\u200b'’\"="))
_EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1,234 is a thousand to some and about one to others
_GROUPED = re.compile(r"[-+]?[0-9]{1,3}(,[0-9]{2,3})*,[0-9]{3}|[-+]?[0-9]{1,3}(\.[0-9]{3})+")
_SHAPE = str.maketrans("23456789", "11111111")  # how a number is written does not depend on these digits
_SCIENTIFIC = re.compile(r"(?<![\d.,])\d(?:[.,](\d{1,20}))?[eE]\+?(\d{1,2})\b")


@dataclass(frozen=True)
class NumberColumn:
    values: Floats  # NaN where a cell is absent or unreadable
    unreadable: NDArray[np.bool_]
    has_unit: bool  # the cells name their unit, and the values are converted


@dataclass(frozen=True)
class Notation:
    """What is known about the decimal mark of a file."""

    stated: str | None
    evident: str | None
    delimiter: str


def is_absent(cell: str) -> bool:
    return bool(_ABSENT.fullmatch(cell.strip()))


def evident_mark(columns: Iterable[TextColumn]) -> str | None:
    """The decimal mark, if the cells that can be read only one way agree on it."""
    cells = {cell for column in columns for cell in column.sample}
    marks = {_own_mark(found[1]) for cell in cells if (found := _parts(cell))} - {None}
    return marks.pop() if len(marks) == 1 else None


def read_numbers(column: TextColumn, notation: Notation, sizes: Mapping[str, float]) -> NumberColumn:
    """`sizes` are the units that a cell may carry, as in `36.02 W`."""
    shapes = {shape for block in column.blocks() for shape in "\n".join(block).translate(_SHAPE).split("\n")}
    if notation.delimiter != ";" and "," not in (notation.stated, notation.evident) and "_" not in "".join(shapes):
        try:
            values = np.fromiter(map(float, column.cells()), np.float64, len(column.line_numbers))
        except ValueError:
            pass
        else:
            return _without_unreadable(values, has_unit=False)
    parts = list(filter(None, map(_parts, shapes)))
    mark = notation.stated or _column_mark(column, {found[1] for found in parts}, notation)

    def read(cell: str) -> float:
        value = _value(found, mark, sizes) if (found := _parts(cell)) else np.nan
        return value if value == value or is_absent(cell) else np.inf

    has_unit = any(one[3] and np.isfinite(_value(one, mark, sizes)) for one in parts)
    return _without_unreadable(column.each(read, np.float64), has_unit=has_unit)


def _parts(cell: str) -> re.Match[str] | None:
    return _CELL.fullmatch(cell.translate(_NOISE))


def _without_unreadable(values: Floats, *, has_unit: bool) -> NumberColumn:
    unreadable = np.abs(values) > 1e30
    values[unreadable] = np.nan
    return NumberColumn(values, unreadable, has_unit)


def rounding_step(column: TextColumn) -> float:
    """The step of numbers that a spreadsheet has shortened, as in 1.79819E+09; 0 if it has not."""
    sample = "\n".join(column.sample)
    found = _SCIENTIFIC.findall(sample)
    if len(found) * 2 <= sample.count("\n"):
        return 0.0
    return min(10.0 ** (int(exponent) - len(decimals)) for decimals, exponent in found)


def _own_mark(digits: str) -> str | None:
    """The decimal mark that this number shows, whatever the other cells look like."""
    marks = [character for character in digits if character in ".,"]
    if not marks or _EITHER.fullmatch(digits):
        return None
    if marks.count(marks[-1]) == 1:
        return marks[-1]
    return {".": ",", ",": "."}[marks[-1]] if _GROUPED.fullmatch(digits) else None


def _column_mark(column: TextColumn, digits: set[str], notation: Notation) -> str:
    either = {text for text in digits if _EITHER.fullmatch(text)}
    marks = {mark for text in digits if (mark := _own_mark(text))}
    if len(marks) == 1 or not either:
        return min(marks, default=".")
    used = {text[-4] for text in either}
    # Beside 950, 1.050 is more likely a thousand and fifty than a fall to one.
    past_999 = any(len(text) == 3 and text.isdigit() for text in digits) and any(len(text) == 5 for text in either)
    usual = notation.evident or ("," if used == {","} and notation.delimiter == ";" else ".")
    if used == {usual} and not past_999:
        return usual
    if len(used) == 1 and used != {usual} and notation.evident:
        return usual
    row = next(
        row for row, cell in enumerate(column.cells()) if (found := _parts(cell)) and _EITHER.fullmatch(found[1])
    )
    raise HarnessError(
        f"{column.quote(row)} may have a decimal mark or a thousands separator.",
        "Say which is the decimal mark with --decimal-mark comma or --decimal-mark point.",
    )


def _value(found: re.Match[str], mark: str, sizes: Mapping[str, float]) -> float:
    digits, exponent, unit = found.groups()
    mark = _own_mark(digits) or mark
    whole, _, decimals = digits.partition(mark)
    if "." in whole or "," in whole:
        whole = re.sub("[.,]", "", whole) if _GROUPED.fullmatch(whole) else "?"
    try:
        value = float(f"{whole}.{decimals}{exponent or ''}") * (sizes[names.spelled(unit)] if unit else 1.0)
    except (ValueError, KeyError):
        return np.nan
    return value if abs(value) <= 1e30 else np.nan
