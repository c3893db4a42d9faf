"""From a file to a PowerLog."""

from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any, cast, get_args

import numpy as np

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.powerlog.foreign import names
from harness.analysis.powerlog.foreign.gpus import GpuRows, OrderedRows, find_gpus, in_order
from harness.analysis.powerlog.foreign.grid import read_grid
from harness.analysis.powerlog.foreign.notation import rounding_step
from harness.analysis.powerlog.foreign.sheet import PowerColumn, Sheet
from harness.analysis.powerlog.foreign.textlines import read_lines
from harness.analysis.powerlog.foreign.times import clock_after, parse_zone
from harness.analysis.powerlog.joules import as_counter, gap_notices, with_row_energy
from harness.analysis.powerlog.model import Clock, Floats, GpuLog, LogOptions, PowerLog, Rows, Source, skipped_notice

_USE_ORIGINAL = "Use the file as it was before a spreadsheet rounded its times, or give --power-interval."


def read_foreign_log(path: Path, options: LogOptions) -> PowerLog:
    _check(options)
    try:
        return _SheetReader(Sheet(read_grid(read_lines(path), options), options)).read(path)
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


class _SheetReader:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._times = None if sheet.options.interval_s else sheet.times()
        self._energies = [(column, *sheet.numbers(column, names.ENERGY_UNITS)) for column in sheet.columns("energy")]
        self._sources = next((column.cells() for column in sheet.columns("source")), None)
        self._interval_s = sheet.reading("interval", names.TIME_UNITS)
        self._status: dict[str, Any] = {  # by GpuLog's names
            "gpu_clock_mhz": sheet.reading("gpu_clock", names.CLOCK_UNITS),
            "mem_clock_mhz": sheet.reading("mem_clock", names.CLOCK_UNITS),
            "memory_used_bytes": sheet.reading("memory", names.MEMORY_UNITS, names.MEMORY_UNITS["mib"]),
            "throttled": sheet.throttled(),
        }
        self._coarsest_tick_s = 0.0

    def read(self, path: Path) -> PowerLog:
        found = find_gpus(self._sheet, self._times)
        gpus = [self._gpu(gpu_rows, gpu_rows.power) for gpu_rows in found if gpu_rows.power]
        if not gpus:
            raise HarnessError("it has no power reading.", "Check with nvidia-smi that the card reports its power.")
        if any(gpu.time_s is None for gpu in gpus):
            gpus = self._without_times(gpus)
        silent = [gpu_rows.gpu for gpu_rows in found if not gpu_rows.power]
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

    def _gpu(self, gpu_rows: GpuRows, power: PowerColumn) -> GpuLog:
        ordered = self._order(gpu_rows.rows, power.watts)
        rows = ordered.rows
        if np.isnan(power.watts[rows]).all():
            raise HarnessError(f"GPU {gpu_rows.gpu} has no power reading with a usable time.", "Check the time column.")
        named = mode(self._sources[row] for row in rows.tolist()).strip().lower() if self._sources else None
        stated = cast(Source, named) if named in get_args(Source) else names.source(power.name)
        source = "average" if ordered.tick_s else stated
        gpu = GpuLog(gpu_rows.gpu, gpu_rows.uuid, source, ordered.time_s, power.watts[rows])
        if not gpu_rows.shares_rows:
            own = [values for column, values, _ in self._energies if names.words(column.name) == ("energy", "j")]
            if own and self._interval_s is not None:
                gpu = with_row_energy(gpu, own[0][rows], self._interval_s[rows])
            status = {name: values[rows] for name, values in self._status.items() if values is not None}
            gpu = replace(gpu, counter_j=self._counter(gpu, rows), **status)
        self._sheet.warnings += gap_notices(gpu)
        return gpu

    def _order(self, rows: Rows, power_w: Floats) -> OrderedRows:
        if interval_s := self._sheet.options.interval_s:
            return OrderedRows(rows, self._sheet.options.offset_s + interval_s * np.arange(len(rows), dtype=float))
        if self._times is None:
            return OrderedRows(rows, None)
        ordered = in_order(rows, self._times, power_w)
        self._sheet.skipped_lines.update(self._sheet.line_numbers[row] for row in ordered.strays)
        if ordered.tick_s:
            self._coarsest_tick_s = max(self._coarsest_tick_s, ordered.tick_s)
            self._sheet.warn(
                "power_times_rounded",
                f"The power log's times go in steps of {ordered.tick_s:.2g} s, with several rows to each. They were "
                "taken for one GPU's and spread evenly, so times are estimates. Use a log with finer times.",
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
        return [replace(gpu, time_s=None) for gpu in gpus]

    def _counter(self, gpu: GpuLog, rows: Rows) -> Floats | None:
        for column, values, unit_j in self._energies:
            label, certain = f"GPU {gpu.gpu}'s energy counter {column.name!r}", names.is_counter(column.name)
            own = values[rows]
            if gpu.energy_j is not None and not certain:
                continue
            if np.isfinite(own).any() and rounding_step(column) > 0.005 * (np.nanmax(own) - np.nanmin(own)):
                if certain:
                    self._sheet.warn("power_counter", f"{label} was rounded by a spreadsheet, so it was not used.")
                continue
            unit_j = unit_j or (names.ENERGY_UNITS["mj"] if certain else None)  # NVML counts millijoules
            counter_j, warnings = as_counter(
                own, unit_j, certain=certain, time_s=gpu.time_s, power_w=gpu.power_w, label=label
            )
            self._sheet.warnings += warnings
            if counter_j is not None:
                return counter_j
        return None
