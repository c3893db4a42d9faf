"""Reads dates and times of day as seconds."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np

from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.powerlog.foreign.grid import TextColumn
from harness.analysis.powerlog.model import Clock, Floats, LogOptions

DAY_S = 86400.0
_STAMP = re.compile(
    r"(?P<date>.{0,40}?)(?<![\d:])(?P<first>\d\d?):(?P<second>\d\d)(?::(?P<third>\d\d))?(?:[.,:](?P<fraction>\d{1,12}))?"
    r"\s*(?P<half>[AaPp])?(?:\.?[Mm]\.?)?\s*(?P<utc>Z|UTC|GMT)?(?P<offset>[-+]\d\d(?::?\d\d)?)?(?:\s*[A-Z]{3,5})?"
    r"(?P<year> \d{4})?",
    re.ASCII,
)
_YEAR_FIRST = re.compile(r"(\d{4})\D?(\d\d)\D?(\d\d)|(\d{4})\D(\d\d?)\D(\d\d?)\D?", re.ASCII)
_MAX_DAYS = 1000
_LONGEST_STAMP = 100  # more than any spelling needs, and little enough to match quickly


def parse_zone(name: str) -> tzinfo:
    if offset := re.fullmatch(r"(?:UTC|GMT)?([-+])([01]?\d):?([0-5]\d)?", name):
        return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
    try:
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        raise UsageError(
            f"{name!r} is not a time zone.",
            "Give --power-zone a name such as Europe/Berlin, or an offset such as +02:00.",
        ) from error


def read_dates(column: TextColumn, options: LogOptions, warnings: list[Notice]) -> tuple[Floats, Clock]:
    """Seconds, with NaN for a cell that is no time."""
    stamps = [_STAMP.fullmatch(" ".join(cell.split()).strip("'\"=")[:_LONGEST_STAMP]) for cell in column.cells()]
    seconds = np.array([_time_of_day(stamp) if stamp else np.nan for stamp in stamps])
    dates = [(stamp["date"].strip(" ,T_") + (stamp["year"] or "")) if stamp else "" for stamp in stamps]
    found = [stamp for stamp in stamps if stamp]
    if sum(map(bool, dates)) * 2 <= len(found):
        return _without_dates(seconds, found, column, options.time_unit), "relative"
    midnights = _midnights(set(dates) - {""}, options.date_order, warnings)
    seconds += np.array([midnights.get(date, np.nan) for date in dates])
    if sum(bool(stamp["utc"] or stamp["offset"]) for stamp in found) * 2 <= len(found):
        return seconds, "local"
    return seconds - np.array([_offset_s(stamp) if stamp else np.nan for stamp in stamps]), "unix"


def to_unix(local_s: Floats, zone: tzinfo) -> Floats:
    """The hour that repeats when summer time ends is told apart by the order of the rows."""
    known = np.isfinite(local_s)
    quarters, which = np.unique(local_s[known] // 900, return_inverse=True)  # zones change on a quarter hour
    moments = [datetime(1970, 1, 1) + timedelta(seconds=900 * quarter) for quarter in quarters]
    first, second = (
        np.array([(zone.utcoffset(moment.replace(fold=fold)) or timedelta()).total_seconds() for moment in moments])
        for fold in (0, 1)
    )
    went_back = local_s[known] < np.maximum.accumulate(local_s[known]) - 60
    unix_s = local_s.copy()
    unix_s[known] -= np.where(np.maximum.accumulate(went_back & (first != second)[which]), second[which], first[which])
    return unix_s


def _without_dates(seconds: Floats, stamps: list[re.Match[str]], column: TextColumn, unit: str | None) -> Floats:
    """Times of day, carried on past midnight."""
    two_parts = [stamp for stamp in stamps if not stamp["third"] and not stamp["half"]]
    # A spreadsheet shows a time with fractions of a second as 17:36.8, without its hour.
    hourless = sum(bool(stamp["fraction"]) for stamp in two_parts) * 2 > len(stamps)
    if len(two_parts) * 2 > len(stamps) and not hourless:
        if unit not in ("s", "min"):
            raise HarnessError(
                f"{column.quote(0)} may be hours and minutes, or minutes and seconds.",
                "Name the unit of its last part with --time-unit min or --time-unit s.",
            )
        hourless = unit == "s"
        seconds = seconds / 60 if hourless else seconds
    known = np.isfinite(seconds)
    seconds[known] = np.unwrap(seconds[known], period=3600 if hourless else DAY_S)
    return seconds


def _time_of_day(stamp: re.Match[str]) -> float:
    first, second, third, fraction, half = stamp.group("first", "second", "third", "fraction", "half")
    hours, minutes, seconds = (
        (0, int(first), int(second)) if fraction and not third else (int(first), int(second), int(third or 0))
    )
    if half:
        hours = hours % 12 + 12 * (half in "Pp")
    if (third and hours > 24) or minutes > 59 or seconds > 60:
        return np.nan
    return hours * 3600 + minutes * 60 + seconds + float(f"0.{fraction or 0}")


def _offset_s(stamp: re.Match[str]) -> float:
    if not stamp["offset"]:
        return 0.0 if stamp["utc"] else np.nan
    digits = stamp["offset"][1:].replace(":", "")
    return int(f"{stamp['offset'][0]}1") * (int(digits[:2]) * 3600 + int(digits[2:] or 0) * 60)


def _midnights(dates: set[str], order: str | None, warnings: list[Notice]) -> dict[str, float]:
    if len(dates) > _MAX_DAYS:
        raise HarnessError(f"it has over {_MAX_DAYS} different dates.", "Cut it to the time that you need.")
    day_first, month_first = ({date: _midnight(date, first) for date in dates} for first in (True, False))
    if order or all(day_first[date] == month_first[date] or np.isnan(day_first[date]) for date in dates):
        return day_first if order == "dmy" else month_first
    # A log that passes midnight goes on by a day, not by a month.
    day_span, month_span = (
        np.nanmax([*each.values()]) - np.nanmin([*each.values()]) for each in (day_first, month_first)
    )
    if day_span != month_span:
        return day_first if day_span < month_span else month_first
    example = min(date for date in dates if np.isfinite(day_first[date]))
    if "." in example:  # only day-first countries write dots
        return day_first
    message = (
        f"The power log's date {example!r} was read with the month first. That matters only for matching it with a "
        "trace; if the day is first, give --date-order dmy."
    )
    warnings.append(Notice(code="power_date_order", message=message))
    return month_first


def _midnight(date: str, day_first: bool) -> float:
    try:
        if found := _YEAR_FIRST.fullmatch(date):
            year, month, day = (int(part) for part in found.groups() if part)
            moment = datetime(year, month, day)
        else:
            from dateutil import parser  # only for rare spellings, as it is slow to import

            moment = parser.parse(date, dayfirst=day_first, ignoretz=True, default=datetime(1900, 1, 1))
    except (ValueError, ArithmeticError):
        return np.nan
    return moment.replace(tzinfo=UTC).timestamp() if 1970 <= moment.year < 2200 else np.nan
