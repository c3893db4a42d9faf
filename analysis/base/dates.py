"""Dates and times of day as loggers and spreadsheets write them. What is none is NaN.

01/02/2024 has its day first to some and its month to others. What to do about that is for each reader to decide.
"""

import math
import re
from datetime import UTC, datetime

WrittenTime = re.Match[str]  # `first`, `second` and `third` are the numbers between its colons

_TIME = re.compile(
    r"""(?P<date>.{0,40}?)
    (?<![\d:])(?P<first>\d\d?):(?P<second>\d\d)(?::(?P<third>\d\d))?(?:[.,:](?P<fraction>\d{1,12}))?
    \s*(?:(?P<half>[AaPp])(?:\.?[Mm]\.?)?(?![A-Za-z]))?
    \s*(?P<utc>[Zz]|UTC|GMT)?
    \s*(?:(?P<sign>[-+])(?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?)?
    (?:\s*[A-Z]{2,5}|\s*\([A-Za-z ]+\))?  # a zone's name, which does not settle its offset
    (?P<year>[ ]\d{4})?""",
    re.ASCII | re.VERBOSE,
)
_YEAR_FIRST = re.compile(r"(\d{4})\D?(\d\d)\D?(\d\d)|(\d{4})\D{1,2}(\d\d?)\D{1,2}(\d\d?)\D{0,2}", re.ASCII)
_LONGEST = 100  # more than any spelling needs, and little enough to match quickly


def written_time(cell: str) -> WrittenTime | None:
    return _TIME.fullmatch(" ".join(cell.split()).strip("'\"=")[:_LONGEST])


def date_text(time: WrittenTime) -> str:
    """Empty for a time of day alone."""
    return time["date"].rstrip(" ,T_").lstrip(" ,") + (time["year"] or "")


def time_of_day_s(time: WrittenTime) -> float:
    first, second, third, fraction, half = time.group("first", "second", "third", "fraction", "half")
    if fraction and not third:  # a spreadsheet shows 17:36.8, without its hour
        hours, minutes, seconds = 0, int(first), int(second)
    else:
        hours, minutes, seconds = int(first), int(second), int(third or 0)
    if half:
        hours = hours % 12 + 12 * (half in "Pp")
    if (third and hours > 24) or minutes > 59 or seconds > 60:
        return math.nan
    return hours * 3600 + minutes * 60 + seconds + float(f"0.{fraction or 0}")


def utc_offset_s(time: WrittenTime) -> float:
    if not time["sign"]:
        return 0.0 if time["utc"] else math.nan
    size_s = int(time["offset_hours"]) * 3600 + int(time["offset_minutes"] or 0) * 60
    return -size_s if time["sign"] == "-" else size_s


def midnight_s(date: str, *, day_first: bool) -> float:
    """The Unix time at which the date begins in UTC. One with no year is in 1900."""
    try:
        if found := _YEAR_FIRST.fullmatch(date):
            year, month, day = (int(part) for part in found.groups() if part)
            moment = datetime(year, month, day)
        else:
            from dateutil import parser  # only for rare spellings, as it is slow to import

            moment = parser.parse(date, dayfirst=day_first, ignoretz=True, default=datetime(1900, 1, 1))
    except (ValueError, ArithmeticError):
        return math.nan
    return moment.replace(tzinfo=UTC).timestamp()
