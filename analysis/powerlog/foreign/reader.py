"""From a file to a PowerLog."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from harness.analysis.base.decimals import rounding_step
from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.powerlog.foreign import doubts, names
from harness.analysis.powerlog.foreign.column import TextColumn
from harness.analysis.powerlog.foreign.gpus import GpuRows, OrderedRows, find_gpus, in_order
from harness.analysis.powerlog.foreign.grid import read_grid
from harness.analysis.powerlog.foreign.longform import power_rows
from harness.analysis.powerlog.foreign.sheet import PowerColumn, Sheet
from harness.analysis.powerlog.foreign.textlines import read_lines
from harness.analysis.powerlog.foreign.times import clock_after, parse_zone
from harness.analysis.powerlog.joules import as_counter, draw_notices, gap_notices, with_row_energy
from harness.analysis.powerlog.model import (
    Clock,
    Floats,
    GpuLog,
    LogOptions,
    PowerLog,
    RowNumbers,
    Source,
    skipped_notice,
)

_SOURCES: tuple[Source, ...] = get_args(Source)
_USE_ORIGINAL = "Use the file as it was before a spreadsheet rounded its times, or give --power-interval."


def read_foreign_log(path: Path, options: LogOptions) -> PowerLog:
    _check(options)
    try:
        return _SheetReader(Sheet(*power_rows(read_grid(read_lines(path), options), options))).read(path)
    except HarnessError as error:
        raise HarnessError(f"Cannot read the power log {path}: {error.cause}", error.remedy) from error


def _check(options: LogOptions) -> None:
    if options.zone:
        parse_zone(options.zone)
    for unit, sizes in ((options.power_unit, names.POWER_UNITS), (options.time_unit, names.TIME_UNITS)):
        if unit and names.spelled(unit) not in sizes:
            raise UsageError(f"{unit!r} is not a known unit.", f"Use one of {', '.join(sizes)}.")
    if not abs(options.offset_s) < 1e11 or not (options.interval_s is None or 0 < options.interval_s < 1e6):
        raise UsageError("The power log's offset or interval is out of range.", "Give both in seconds.")


@dataclass
class _Track:
    gpu: GpuLog  # as far as it is read
    rows: RowNumbers  # of its samples


class _SheetReader:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._times = None if sheet.options.interval_s else sheet.times()
        doubts.refuse_summaries(sheet, self._times)
        self._sources = next((column.each(_source_number, np.int8) for column in sheet.columns("source")), None)
        self._coarsest_tick_s = 0.0

    def read(self, path: Path) -> PowerLog:
        found = find_gpus(self._sheet, self._times)
        silent = [gpu_rows.gpu for gpu_rows in found if not gpu_rows.power]
        for power in {id(one.power): one.power for one in found if one.power}.values():
            self._sheet.drop_over_limit(power)
        self._add(doubts.turn_notices(self._sheet, found))
        tracks = [self._track(gpu_rows, gpu_rows.power) for gpu_rows in found if gpu_rows.power]
        shares_rows = any(gpu_rows.shares_rows for gpu_rows in found)
        del found  # a long log's whole columns are large, so they are dealt out and dropped in turn
        if not shares_rows:
            self._add_energy(tracks)
            self._add_status(tracks)
        gpus = [track.gpu for track in tracks]
        for gpu in gpus:
            self._add(gap_notices(gpu) + draw_notices(gpu))
            if not shares_rows and not self._coarsest_tick_s:  # times that we spread out have their own warning
                self._add(doubts.sampling_notices(gpu))
        if not gpus:
            raise HarnessError("it has no power reading.", "Check with nvidia-smi that the card reports its power.")
        if any(gpu.time_s is None for gpu in gpus):
            gpus = self._without_times(gpus)
        if silent:
            self._sheet.warn(
                "no_power_reading", f"GPU {', '.join(silent)} has no power reading, and is left out of the total."
            )
        if skipped := sorted(self._sheet.skipped_lines):
            self._sheet.warnings.append(skipped_notice(skipped))
        return PowerLog(path, gpus, self._clock(gpus), self._sheet.warnings, silent)

    def _clock(self, gpus: list[GpuLog]) -> Clock:
        if gpus[0].time_s is None:
            return "none"
        if self._times is None:
            return clock_after("relative", gpus[0].time_s)
        return "relative" if self._coarsest_tick_s > 1.5 else self._times.clock

    def _add(self, notices: list[Notice]) -> None:
        for notice in notices:
            self._sheet.warn(**notice)

    def _track(self, gpu_rows: GpuRows, power: PowerColumn) -> _Track:
        ordered = self._order(gpu_rows.rows, power.watts)
        rows = ordered.rows
        if np.isnan(power.watts[rows]).all():
            raise HarnessError(f"GPU {gpu_rows.gpu} has no power reading with a usable time.", "Check the time column.")
        self._add(doubts.choice_notices(self._sheet, gpu_rows, power))
        named = len(_SOURCES) if self._sources is None else int(np.bincount(self._sources[rows]).argmax())
        source = "average" if ordered.tick_s else (*_SOURCES, names.source(power.name))[named]
        gpu = GpuLog(gpu_rows.gpu, gpu_rows.uuid, source, ordered.time_s, power.watts[rows], power_column=power.name)
        time_column = self._times.column.name if self._times and ordered.time_s is not None else None
        return _Track(replace(gpu, time_column=time_column), rows)

    def _add_energy(self, tracks: list[_Track]) -> None:
        sheet = self._sheet
        own = next((one for one in sheet.columns("energy") if names.words(one.name) == ("energy", "j")), None)
        if own and (interval_s := sheet.reading("interval", names.TIME_UNITS)) is not None:
            energy_j, _ = sheet.numbers(own, names.ENERGY_UNITS)
            for track in tracks:
                track.gpu = with_row_energy(track.gpu, energy_j[track.rows], interval_s[track.rows], own.name)
            del energy_j, interval_s
        for column in sheet.columns("energy"):
            values, unit_j = sheet.numbers(column, names.ENERGY_UNITS)
            for track in tracks:
                if track.gpu.counter_j is None:
                    track.gpu = self._with_counter(track.gpu, column, values[track.rows], unit_j)
                if unit_j and not names.is_counter(column.name) and not sheet.columns("interval"):
                    self._add(doubts.row_energy_notices(track.gpu, column.name, values[track.rows] * unit_j))

    def _add_status(self, tracks: list[_Track]) -> None:
        sheet = self._sheet
        readers: dict[str, Callable[[], Any]] = {  # by GpuLog's names
            "gpu_clock_mhz": lambda: sheet.reading("gpu_clock", names.CLOCK_UNITS),
            "mem_clock_mhz": lambda: sheet.reading("mem_clock", names.CLOCK_UNITS),
            "memory_used_bytes": lambda: sheet.reading("memory", names.MEMORY_UNITS, names.MEMORY_UNITS["mib"]),
        }
        for name, read in readers.items():
            if (values := read()) is not None:
                for track in tracks:
                    track.gpu = replace(track.gpu, **{name: values[track.rows]})
        if (reasons := sheet.throttle_reasons()) is not None:
            for track in tracks:
                track.gpu = replace(track.gpu, throttled=reasons[track.rows] > 0, throttle_reasons=reasons[track.rows])

    def _order(self, rows: RowNumbers, power_w: Floats) -> OrderedRows:
        if interval_s := self._sheet.options.interval_s:
            return OrderedRows(rows, self._sheet.options.offset_s + interval_s * np.arange(len(rows), dtype=float))
        if self._times is None:
            return OrderedRows(rows, None)
        ordered = in_order(rows, self._times, power_w)
        self._sheet.skip(np.array(ordered.strays, np.intp))
        if ordered.tick_s:
            self._coarsest_tick_s = max(self._coarsest_tick_s, ordered.tick_s)
            self._sheet.warn(
                "power_times_rounded",
                f"The power log's times go in steps of {ordered.tick_s:.2g} s, with several rows to each. They were "
                "taken for one GPU's and spread evenly, so times are estimates. If they are several GPUs', the total "
                "is too low. Use a log with finer times, or add a column named gpu.",
            )
        return ordered

    def _without_times(self, gpus: list[GpuLog]) -> list[GpuLog]:
        counted = all(gpu.counter_j is not None for gpu in gpus)
        if self._times and not counted:
            raise HarnessError(
                f"its times are rounded too far to tell the samples apart, as in {self._times.column.quote(0)}.",
                _USE_ORIGINAL,
            )
        self._sheet.warn(
            "power_no_times",
            f"The power log has no usable times, so its duration {'is' if counted else 'and energy are'} unknown and "
            "it cannot be matched with a trace. Give the seconds between samples with --power-interval.",
        )
        return [replace(gpu, time_s=None, time_column=None) for gpu in gpus]

    def _with_counter(self, gpu: GpuLog, column: TextColumn, values: Floats, unit_j: float | None) -> GpuLog:
        label, certain = f"GPU {gpu.gpu}'s energy counter {column.name!r}", names.is_counter(column.name)
        if gpu.energy_j is not None and not certain:
            return gpu
        if np.isfinite(values).any() and rounding_step(column.sample) > 0.005 * (np.nanmax(values) - np.nanmin(values)):
            if certain:
                self._sheet.warn("power_counter", f"{label} was rounded by a spreadsheet, so it was not used.")
            return gpu
        unit_j = unit_j or (names.ENERGY_UNITS["mj"] if certain else None)  # NVML counts millijoules
        counter_j, warnings = as_counter(
            values, unit_j, certain=certain, time_s=gpu.time_s, power_w=gpu.power_w, label=label
        )
        self._add(warnings)
        if counter_j is None:
            return gpu
        return replace(gpu, counter_j=counter_j, energy_column=gpu.energy_column or column.name)


def _source_number(cell: str) -> int:
    name = cell.strip().lower()
    return _SOURCES.index(name) if name in _SOURCES else len(_SOURCES)
