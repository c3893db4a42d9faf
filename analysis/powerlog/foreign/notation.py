"""Reads a column of numbers in any locale's spelling, and refuses where two readings are possible."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.decimals import WrittenNumber, is_ambiguous, own_mark, value_of, written_number
from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn
from harness.analysis.powerlog.model import Floats

_ABSENT = re.compile(r"|-+|[–—]|n/?a|#n/a|nan|null|none|err!?|\[.*\]|not supported", re.IGNORECASE)
_SHAPE = str.maketrans("23456789", "11111111")  # how a number is written does not depend on these digits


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
    parts = list(filter(None, map(written_number, shapes)))
    mark = notation.stated or _column_mark(column, {found["digits"] for found in parts}, notation)

    def read(cell: str) -> float:
        value = _value(found, mark, sizes) if (found := written_number(cell)) else np.nan
        return value if value == value or is_absent(cell) else np.inf

    has_unit = any(one["unit"] and np.isfinite(_value(one, mark, sizes)) for one in parts)
    return _without_unreadable(column.each(read, np.float64), has_unit=has_unit)


def _without_unreadable(values: Floats, *, has_unit: bool) -> NumberColumn:
    unreadable = np.abs(values) > 1e30
    values[unreadable] = np.nan
    return NumberColumn(values, unreadable, has_unit)


def _column_mark(column: TextColumn, digits: set[str], notation: Notation) -> str:
    either = {text for text in digits if is_ambiguous(text)}
    marks = {mark for text in digits if (mark := own_mark(text))}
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
        row
        for row, cell in enumerate(column.cells())
        if (found := written_number(cell)) and is_ambiguous(found["digits"])
    )
    raise HarnessError(
        f"{column.quote(row)} may have a decimal mark or a thousands separator.",
        "Say which is the decimal mark with --decimal-mark comma or --decimal-mark point.",
    )


def _value(number: WrittenNumber, mark: str, sizes: Mapping[str, float]) -> float:
    value = value_of(number, mark)
    if unit := number["unit"]:
        value *= sizes.get(names.spelled(unit), np.nan)
    return value if abs(value) <= 1e30 else np.nan
