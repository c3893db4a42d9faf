"""A replay's times, lengths and block ids, as people write them. What could mean two things is refused."""

import functools
import json
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from harness.analysis.base import dates, decimals
from harness.analysis.base.errors import UsageError
from harness.analysis.base.text import shortened
from harness.analysis.traffic.lengths import LONGEST_S, MOST_TOKENS

_COARSEST_S = 60  # times that a spreadsheet has rounded to more than this would all leave in a few bursts
_WHOLE_YEAR = re.compile(r"(?<!\d)\d{4}")
_WRITE_A_DATE = "write a date as 2024-05-10 18:15:46.68"


class BadCell(UsageError):
    """Its cause is a clause, to follow the place of the cell."""


class CellReader:
    """Reads one file's cells. Its first times and lengths show what 1,234 and 1.234 mean in it."""

    def __init__(self, times: Sequence[object], lengths: Sequence[object], delimiter: str | None) -> None:
        self._rounding_step = _rounding_step(_texts(times))
        self._time_mark = decimals.evident_mark(_texts(times))
        self._length_mark = _mark_of_counts(_texts(lengths)) or self._time_mark or "."
        self._point_is_decimal = self._time_mark == "."
        if not self._time_mark:  # spreadsheets write semicolons in the countries where a point marks thousands
            self._point_is_decimal = delimiter != ";" and self._length_mark == "."

    def number(self, cell: object) -> float:
        """A time in the file's own unit; NaN for a date."""
        text = str(cell).strip()
        return math.nan if ":" in text else self._time_as_number(text)

    def seconds(self, cell: object, unit_s: float) -> float:
        number = self.number(cell)
        if not math.isfinite(number):
            return _date_s(str(cell).strip())
        if self._rounding_step * unit_s > _COARSEST_S:
            raise BadCell(f"the time {cell} is rounded", "Use the file as it was before a spreadsheet saved it.")
        return number * unit_s

    def tokens(self, cell: object, what: str) -> int:
        text = str(cell).strip()
        count = _plain_number(text) if text.isdecimal() else _written_count(text, self._length_mark)
        if count.is_integer() and 0 <= count <= MOST_TOKENS:
            return int(count)
        raise BadCell(f"the {what} length {shortened(text, 40)!r} is not a whole number from 0 to {MOST_TOKENS:,}")

    def optional_count(self, cell: object) -> int | None:
        if is_blank(cell):
            return None
        text = str(cell).strip()
        count = _plain_number(text) if text.isdecimal() else _written_count(text, self._length_mark)
        if count.is_integer() and count >= 0:
            return int(count)
        raise BadCell(f"{shortened(text, 40)!r} is not a whole number")

    def delay_s(self, cell: object, unit_s: float) -> float:
        if is_blank(cell):
            return 0.0
        delay_s = unit_s * (cell if isinstance(cell, float) else self.number(cell))
        if 0 <= delay_s <= LONGEST_S:
            return delay_s
        raise BadCell(f"the delay {shortened(str(cell), 40)!r} is not a number from 0 to {LONGEST_S / unit_s:,.0f}")

    def _time_as_number(self, text: str) -> float:
        """NaN for a cell that is none."""
        plain = _plain_number(text)
        if math.isfinite(plain) and (self._point_is_decimal or "." not in text):
            return plain
        number = decimals.written_number(text)
        if not number or number["unit"]:
            return plain
        if not _may_mark_thousands(number):
            return _evident_value(number)
        if not self._time_mark:
            mark_name = "comma" if "," in text else "point"
            raise BadCell(f"the {mark_name} in the time {text} may mark thousands or decimals")
        return decimals.value_of(number, self._time_mark)


@functools.lru_cache(maxsize=2**14)  # a large file has the same few thousand again and again
def _written_count(text: str, mark: str) -> float:
    number = decimals.written_number(text)
    if not number or number["unit"]:
        return _plain_number(text)
    if not _may_mark_thousands(number):
        return _evident_value(number)
    digits = number["digits"]
    if digits.endswith(f"{mark}000"):
        return decimals.value_of(number, mark)
    return float(re.sub("[.,]", "", digits))  # a count has no decimals


def is_blank(cell: object) -> bool:
    """pandas writes NaN for none."""
    return cell is None or str(cell).strip().lower() in ("", "nan")


def _may_mark_thousands(number: decimals.WrittenNumber) -> bool:
    return decimals.is_ambiguous(number["digits"]) and not number["exponent"]


def _evident_value(number: decimals.WrittenNumber) -> float:
    return decimals.value_of(number, "," if "," in number["digits"] else ".")


def _texts(cells: Sequence[object]) -> list[str]:
    """JSON's own numbers show nothing of a locale."""
    return [cell.strip() for cell in cells if isinstance(cell, str)]


def _rounding_step(times: list[str]) -> float:
    """A spreadsheet shortens every time. A program that writes 3e+05 beside 297000 has lost nothing."""
    if any(math.isfinite(_plain_number(time)) and "e" not in time.lower() for time in times):
        return 0.0
    return decimals.rounding_step(times)


def _mark_of_counts(counts: list[str]) -> str | None:
    """Their decimal mark. A count such as 1.440 shows it too, by using the other one."""
    for count in counts:
        if decimals.is_ambiguous(count) and not count.endswith("000"):
            return "." if "," in count else ","
    return decimals.evident_mark(counts)


def _plain_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _date_s(text: str) -> float:
    """Only differences count, so a time with no zone is taken for UTC."""
    try:
        moment = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        return _written_date_s(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _written_date_s(text: str) -> float:
    time = dates.written_time(text)
    if time and time["third"]:  # without their seconds, a minute's requests would leave at once
        midnights = _midnights(dates.date_text(time))
        if len(midnights) > 1:
            raise BadCell(f"the time {shortened(text, 40)!r} may have its day or its month first; {_WRITE_A_DATE}")
        time_of_day_s, offset_s = dates.time_of_day_s(time), dates.utc_offset_s(time)
        if midnights and math.isfinite(time_of_day_s):
            return midnights[0] + time_of_day_s - (offset_s if math.isfinite(offset_s) else 0)
    raise BadCell(f"the time {shortened(text, 40)!r} is neither a number nor a date; {_WRITE_A_DATE}")


@functools.lru_cache(maxsize=1024)
def _midnights(date: str) -> tuple[float, ...]:
    """Each one that the date may mean."""
    if not _WHOLE_YEAR.search(date):
        return ()
    orders = (False,) if _WHOLE_YEAR.match(date) else (False, True)
    readings = {dates.midnight_s(date, day_first=day_first) for day_first in orders}
    return tuple(filter(math.isfinite, readings))


def read_blocks(cell: Any) -> tuple[int, ...]:
    """A CSV file holds the list as JSON."""
    if not cell:
        return ()
    try:
        return tuple(map(int, json.loads(cell) if isinstance(cell, str) else cell))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise BadCell("hash_ids is not a list of whole numbers") from error
