"""Reads a log's times, and finds their unit where the log names none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.base.errors import HarnessError, Notice
from harness.analysis.powerlog.foreign import dates, names
from harness.analysis.powerlog.foreign.grid import TextColumn
from harness.analysis.powerlog.foreign.notation import Notation, read_numbers, rounding_step
from harness.analysis.powerlog.model import Clock, Floats, LogOptions

_UNIX_S = (9e8, 4.2e9)  # 1998 to 2103
_SPREADSHEET_DAYS = (36526, 73050)  # 2000 to 2100, counted from the end of 1899
_SPREADSHEET_DAY_OF_1970 = 25569
_SAMPLE_STEP_S = (2e-4, 3600.0)
_LONGEST_STEP_IN_BARE_SECONDS = 10  # 0, 20, 40 may as well be milliseconds
_GIVE_UNIT = "Give --time-unit s, ms, us, ns, min, h or d."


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
    if times.rounded or _is_whole_seconds(times.seconds) or _distinct(times.seconds) < 2:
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
        seconds, clock = dates.to_unix(seconds, dates.parse_zone(options.zone)), "unix"
    seconds = seconds + options.offset_s
    return replace(times, seconds=seconds, clock=clock_after(clock, seconds) if options.offset_s else clock)


def clock_after(clock: Clock, shifted_s: Floats) -> Clock:
    """An offset as large as a Unix time says when a relative clock started."""
    return "unix" if clock == "relative" and _typical(shifted_s) > _UNIX_S[0] else clock


def _read_column(column: TextColumn, notation: Notation, options: LogOptions, warnings: list[Notice]) -> TimeColumn:
    if column.text.count(":") * 2 > len(column.line_numbers):
        return TimeColumn(*dates.read_dates(column, options, warnings), column)
    numbers = read_numbers(column, notation, names.TIME_UNITS)
    values = numbers.values
    stated = names.TIME_UNITS[names.spelled(options.time_unit)] if options.time_unit else None
    unit_s = 1.0 if numbers.has_unit else stated or names.unit(column.name, names.TIME_UNITS)
    rounded = rounding_step(column) * 1e8 > _typical(values) > _UNIX_S[0]  # to worse than about 20 s
    if unit_s is None:
        unit_s = _infer_unit(column, values, rounded, warnings)
    elif not stated and _typical(values) * unit_s > 100 * _UNIX_S[1]:
        raise HarnessError(f"{column.quote(_first(values))} is too large for the unit that it names.", _GIVE_UNIT)
    if unit_s == dates.DAY_S and _SPREADSHEET_DAYS[0] < _typical(values) < _SPREADSHEET_DAYS[1]:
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
        return dates.DAY_S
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


def _is_whole_seconds(seconds: Floats) -> bool:
    known = seconds[np.isfinite(seconds)]
    return bool((known == np.round(known)).all())


def _distinct(values: Floats) -> int:
    return len(np.unique(values[np.isfinite(values)]))


def _typical(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else 0.0


def _first(values: Floats) -> int:
    return int(np.isfinite(values).argmax())
