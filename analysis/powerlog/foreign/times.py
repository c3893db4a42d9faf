"""Reads a log's times as seconds, whether they are dates or numbers, and finds the unit where it names none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from harness.analysis.base.dates import WrittenTime, date_text, midnight_s, time_of_day_s, utc_offset_s, written_time
from harness.analysis.base.decimals import rounding_step
from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.column import TextColumn
from harness.analysis.powerlog.foreign.notation import Notation, read_numbers
from harness.analysis.powerlog.model import Clock, Floats, LogOptions

_UNIX_S = (9e8, 4.2e9)  # 1998 to 2103
_SPREADSHEET_DAYS = (36526, 73050)  # 2000 to 2100, counted from the end of 1899
_SPREADSHEET_DAY_OF_1970 = 25569
_SAMPLE_STEP_S = (2e-4, 3600.0)
_LONGEST_STEP_IN_BARE_SECONDS = 10  # 0, 20, 40 may as well be milliseconds
_GIVE_UNIT = "Give --time-unit s, ms, us, ns, min, h or d."
_DAY_S = 86400.0
_DATES_S = (0, 7_258_118_400)  # 1970 to 2200
_MAX_DAYS = 1000
_MOMENT = np.dtype([("time_of_day_s", "f8"), ("day", "i2"), ("offset_s", "f4")])


@dataclass(frozen=True)
class TimeColumn:
    seconds: Floats  # NaN for a row without a readable time
    clock: Clock
    column: TextColumn
    rounded: bool = False  # a spreadsheet kept too few digits to tell the samples apart


def read_times(
    columns: Sequence[TextColumn], notation: Notation, options: LogOptions, warnings: list[Notice]
) -> TimeColumn:
    """The times in the first of these columns, mended from a later one where a spreadsheet has rounded them."""
    times = _read_column(columns[0], notation, options, warnings)
    whole_seconds = not (times.seconds[np.isfinite(times.seconds)] % 1).any()
    if times.rounded or whole_seconds or _distinct(times.seconds) < 2:
        for column in columns[1:]:
            try:
                finer = _read_column(column, notation, replace(options, time_unit=None), [])
            except HarnessError:
                continue
            if not finer.rounded and _distinct(finer.seconds) >= max(2, _distinct(times.seconds)):
                times = _combine(times, finer, warnings)
                break
    seconds, clock = times.seconds, times.clock
    if clock == "local" and options.zone:
        seconds, clock = _to_unix(seconds, parse_zone(options.zone)), "unix"
    seconds = seconds + options.offset_s
    return replace(times, seconds=seconds, clock=clock_after(clock, seconds) if options.offset_s else clock)


def clock_after(clock: Clock, shifted_s: Floats) -> Clock:
    """An offset as large as a Unix time says when a relative clock started."""
    return "unix" if clock == "relative" and _typical(shifted_s) > _UNIX_S[0] else clock


def _read_column(column: TextColumn, notation: Notation, options: LogOptions, warnings: list[Notice]) -> TimeColumn:
    if "".join(column.sample).count(":") * 2 > len(column.sample):
        return TimeColumn(*_read_dates(column, options, warnings), column)
    numbers = read_numbers(column, notation, names.TIME_UNITS)
    values = numbers.values
    stated = names.TIME_UNITS[names.spelled(options.time_unit)] if options.time_unit else None
    unit_s = 1.0 if numbers.has_unit else stated or names.unit(column.name, names.TIME_UNITS)
    rounded = rounding_step(column.sample) * 1e8 > _typical(values) > _UNIX_S[0]  # to worse than about 20 s
    if unit_s is None:
        unit_s = _infer_unit(column, values, rounded, warnings)
    elif not stated and _typical(values) * unit_s > 100 * _UNIX_S[1]:
        first = int(np.isfinite(values).argmax())
        raise HarnessError(f"{column.quote(first)} is too large for the unit that it names.", _GIVE_UNIT)
    if unit_s == _DAY_S and _SPREADSHEET_DAYS[0] < _typical(values) < _SPREADSHEET_DAYS[1]:
        in_range = (values > _SPREADSHEET_DAYS[0]) & (values < _SPREADSHEET_DAYS[1])
        return TimeColumn(np.where(in_range, values - _SPREADSHEET_DAY_OF_1970, np.nan) * unit_s, "local", column)
    clock: Clock = "unix" if _UNIX_S[0] < _typical(values) * unit_s < _UNIX_S[1] else "relative"
    return TimeColumn(values * unit_s, clock, column, rounded)


def _infer_unit(column: TextColumn, values: Floats, rounded: bool, warnings: list[Notice]) -> float:
    typical = _typical(values)
    steps = np.diff(np.unique(values[np.isfinite(values)]))
    if not len(steps) or rounded:
        return next((unit_s for unit_s in (1e-3, 1e-6, 1e-9) if _UNIX_S[0] < typical * unit_s < _UNIX_S[1]), 1.0)
    step = float(np.quantile(steps, 0.9, method="lower"))  # the rows of several GPUs come in bursts
    for unit_s in (1.0, 1e-3, 1e-6, 1e-9):
        if _UNIX_S[0] < typical * unit_s < _UNIX_S[1] and _SAMPLE_STEP_S[0] < step * unit_s <= _SAMPLE_STEP_S[1]:
            return unit_s
    if _SPREADSHEET_DAYS[0] < typical < _SPREADSHEET_DAYS[1] and step < 1e-3:
        return _DAY_S
    if 1e-3 <= step <= _LONGEST_STEP_IN_BARE_SECONDS and typical < _UNIX_S[0]:
        if step > 1 or names.words(column.name) not in (("timestamp",), ("time", "offset")):  # ours, which are seconds
            message = f"The power log's column {column.name!r} names no unit, and was read as seconds. If that is "
            warnings.append(Notice(code="power_unit_assumed", message=message + "wrong, give --time-unit."))
        return 1.0
    raise HarnessError(
        f"the time unit is unclear: column {column.name!r} names none, and its values are {step:g} apart.", _GIVE_UNIT
    )


def _combine(coarse: TimeColumn, fine: TimeColumn, warnings: list[Notice]) -> TimeColumn:
    """Put the fine column's times on the coarse column's clock, if the two agree to within a second."""
    differences = (coarse.seconds - fine.seconds)[np.isfinite(coarse.seconds + fine.seconds)]
    if not coarse.rounded and len(differences) and np.ptp(differences) <= 1.01:
        return replace(coarse, seconds=fine.seconds + (differences.min() + differences.max()) / 2)
    if not coarse.rounded and len(differences) and _distinct(fine.seconds) < 2 * _distinct(coarse.seconds):
        return coarse
    if fine.clock == "relative":
        message = (
            f"The power log's column {coarse.column.name!r} is rounded or unreadable, so times come from "
            f"{fine.column.name!r}. To match it with a trace, use the file as it was before a spreadsheet saved it."
        )
        warnings.append(Notice(code="power_times_rounded", message=message))
    return fine


def _distinct(values: Floats) -> int:
    return len(np.unique(values[np.isfinite(values)]))


def _typical(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else 0.0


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


def _read_dates(column: TextColumn, options: LogOptions, warnings: list[Notice]) -> tuple[Floats, Clock]:
    """Seconds, with NaN for a cell that is no time."""
    days: dict[str, int] = {"": 0}

    @lru_cache(maxsize=1024)
    def read(cell: str) -> tuple[float, int, float]:
        if not (stamp := written_time(cell)):
            return np.nan, 0, np.nan
        day = days.setdefault(date_text(stamp), len(days))
        if len(days) > _MAX_DAYS + 1:
            raise HarnessError(f"it has over {_MAX_DAYS} different dates.", "Cut it to the time that you need.")
        return time_of_day_s(stamp), day, utc_offset_s(stamp)

    def read_by_second(cell: str) -> tuple[float, int, float]:
        """Many rows share all but the fraction of a second."""
        whole, _, fraction = cell.rpartition(".")
        if whole[-3:-2] != ":" or not (fraction.isascii() and fraction.isdigit() and len(fraction) <= 12):
            return read(cell)
        seconds, day, offset_s = read(f"{whole}.0")
        return seconds + float(f".{fraction}"), day, offset_s

    moments = np.fromiter(map(read_by_second, column.cells()), _MOMENT, len(column.line_numbers))
    seconds = moments["time_of_day_s"].copy()
    found = np.isfinite(seconds).sum()
    if np.count_nonzero(moments["day"]) * 2 <= found:
        stamps = [stamp for cell in column.sample if (stamp := written_time(cell))]
        return _without_dates(seconds, stamps, column, options.time_unit), "relative"
    midnights = _midnights(set(days) - {""}, options.date_order, warnings)
    seconds += np.array([midnights.get(date, np.nan) for date in days])[moments["day"]]
    if np.isfinite(moments["offset_s"]).sum() * 2 <= found:
        return seconds, "local"
    return seconds - moments["offset_s"], "unix"


def _to_unix(local_s: Floats, zone: tzinfo) -> Floats:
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


def _without_dates(seconds: Floats, stamps: list[WrittenTime], column: TextColumn, unit: str | None) -> Floats:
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
    seconds[known] = np.unwrap(seconds[known], period=3600 if hourless else _DAY_S)
    return seconds


def _midnights(dates: set[str], order: str | None, warnings: list[Notice]) -> dict[str, float]:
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
    seconds = midnight_s(date, day_first=day_first)
    return seconds if _DATES_S[0] <= seconds < _DATES_S[1] else np.nan
