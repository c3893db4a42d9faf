"""From a file to a PowerLog."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import HarnessError, Notice, UsageError
from harness.analysis.powerlog.foreign import names, units
from harness.analysis.powerlog.foreign.counter import as_counter, trapezoids_j
from harness.analysis.powerlog.foreign.dates import parse_zone
from harness.analysis.powerlog.foreign.gpus import Track, find_tracks
from harness.analysis.powerlog.foreign.grid import read_grid
from harness.analysis.powerlog.foreign.notation import rounding_step
from harness.analysis.powerlog.foreign.order import Ordered, Rows, in_order
from harness.analysis.powerlog.foreign.sheet import Power, Sheet
from harness.analysis.powerlog.foreign.textlines import read_lines
from harness.analysis.powerlog.foreign.times import clock_after
from harness.analysis.powerlog.model import Clock, Floats, GpuLog, LogOptions, PowerLog, Source

_Scalar = TypeVar("_Scalar", bound=np.generic)
_USE_ORIGINAL = "Use the file as it was before a spreadsheet rounded its times, or give --power-interval."


def read_power_log(path: Path | str, options: LogOptions = LogOptions()) -> PowerLog:  # noqa: B008 (it is frozen)
    """Read a log of any known kind. What cannot be read with confidence raises HarnessError."""
    _check(options)
    try:
        return _Reader(Sheet(read_grid(read_lines(Path(path)), options), options), options).read(Path(path))
    except HarnessError as error:
        raise HarnessError(f"Cannot read the power log {path}: {error.cause}", error.remedy) from error


def _check(options: LogOptions) -> None:
    if options.zone:
        parse_zone(options.zone)
    for unit, sizes in ((options.power_unit, units.POWER), (options.time_unit, units.TIME)):
        if unit and units.spelled(unit) not in sizes:
            raise UsageError(f"{unit!r} is not a known unit.", f"Use one of {', '.join(sizes)}.")
    if not abs(options.offset_s) < 1e11 or not (options.interval_s is None or 0 < options.interval_s < 1e6):
        raise UsageError("The power log's offset or interval is out of range.", "Give both in seconds.")


class _Reader:
    def __init__(self, sheet: Sheet, options: LogOptions) -> None:
        self._sheet = sheet
        self._options = options
        self._times = None if options.interval_s else sheet.times()
        self._energies = [(column, *sheet.numbers(column, units.ENERGY)) for column in sheet.columns("energy")]
        self._sources = [column.cells() for column in sheet.columns("source")]
        self._interval_s = sheet.reading("interval", units.TIME)
        self._gpu_clock_mhz = sheet.reading("gpu_clock", units.CLOCK)
        self._mem_clock_mhz = sheet.reading("mem_clock", units.CLOCK)
        self._memory_used_bytes = sheet.reading("memory", units.MEMORY, units.MEMORY["mib"])
        self._throttled = sheet.throttled()
        self._coarsest_tick_s = 0.0

    def read(self, path: Path) -> PowerLog:
        tracks = find_tracks(self._sheet, self._times)
        gpus = [self._gpu(track, track.power) for track in tracks if track.power]
        if not gpus:
            raise HarnessError("it has no power reading.", "Check with nvidia-smi that the card reports its power.")
        if any(gpu.time_s is None for gpu in gpus):
            gpus = self._without_times(gpus)
        silent = [track.gpu for track in tracks if not track.power]
        if silent:
            self._warn(
                "no_power_reading", f"GPU {', '.join(silent)} has no power reading, and is left out of the total."
            )
        if skipped := sorted(self._sheet.skipped_lines):
            listed = ", ".join(map(str, skipped[:5])) + (f" and {len(skipped) - 5} more" if len(skipped) > 5 else "")
            self._warn("power_lines_skipped", f"The power log is cut off or unreadable on line {listed}: skipped.")
        return PowerLog(path, gpus, self._clock(gpus), self._sheet.warnings, silent)

    def _clock(self, gpus: list[GpuLog]) -> Clock:
        if gpus[0].time_s is None:
            return "none"
        if self._times is None:
            return clock_after("relative", gpus[0].time_s)
        return "relative" if self._coarsest_tick_s > 1.5 else self._times.clock

    def _gpu(self, track: Track, power: Power) -> GpuLog:
        ordered = self._order(track.rows, power.watts)
        rows = ordered.rows
        if np.isnan(power.watts[rows]).all():
            raise HarnessError(f"GPU {track.gpu} has no power reading with a usable time.", "Check the time column.")
        source = "average" if ordered.tick_s else self._source(rows) or names.source(power.name)
        gpu = GpuLog(track.gpu, track.uuid, source, ordered.time_s, power.watts[rows])
        if not track.shares_rows:
            gpu = self._with_own_energy(gpu, rows)
            gpu = replace(
                gpu,
                counter_j=self._counter(gpu, rows),
                gpu_clock_mhz=_pick(self._gpu_clock_mhz, rows),
                mem_clock_mhz=_pick(self._mem_clock_mhz, rows),
                memory_used_bytes=_pick(self._memory_used_bytes, rows),
                throttled=_pick(self._throttled, rows),
            )
        self._warn_of_gaps(gpu)
        return gpu

    def _order(self, rows: Rows, power_w: Floats) -> Ordered:
        if self._options.interval_s:
            return Ordered(rows, self._options.offset_s + self._options.interval_s * np.arange(len(rows), dtype=float))
        if self._times is None:
            return Ordered(rows, None)
        ordered = in_order(rows, self._times, power_w)
        self._sheet.skipped_lines.update(self._sheet.line_numbers[row] for row in ordered.strays)
        if ordered.tick_s:
            self._coarsest_tick_s = max(self._coarsest_tick_s, ordered.tick_s)
            self._warn(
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
        self._warn(
            "power_no_times",
            f"The power log has no usable times, so its duration {'is' if counted else 'and energy are'} unknown and "
            "it cannot be matched with a trace. Give the seconds between samples with --power-interval.",
        )
        return [replace(gpu, time_s=None) for gpu in gpus]

    def _source(self, rows: Rows) -> Source | None:
        if not self._sources:
            return None
        named = Counter(map(self._sources[0].__getitem__, rows.tolist())).most_common(1)[0][0].strip().lower()
        return cast(Source, named) if named in get_args(Source) else None

    def _with_own_energy(self, gpu: GpuLog, rows: Rows) -> GpuLog:
        """In a log of ours, `energy_j` sums to the total, unless someone has removed or changed rows."""
        own = [values for column, values, _ in self._energies if names.words(column.name) == ("energy", "j")]
        if not own or self._interval_s is None or gpu.time_s is None:
            return gpu
        energy_j, interval_s, steps_s = own[0][rows], self._interval_s[rows], np.diff(gpu.time_s)
        paused_s = float(steps_s[(interval_s[1:] == 0) & (steps_s > 0.01)].sum())
        logged_s, drawn_j = float(steps_s.sum()) - paused_s, float(np.nansum(gpu.power_w * interval_s))
        if not (logged_s > 0 and abs(interval_s[1:].sum() - logged_s) <= 0.02 * logged_s and (energy_j >= 0).all()):
            return gpu
        cumulative = len(rows) > 2 and (np.diff(energy_j) > 0).all()
        if cumulative or not drawn_j / 2 < energy_j.sum() < drawn_j * 2:
            return gpu
        return replace(gpu, energy_j=energy_j, paused_s=paused_s)

    def _counter(self, gpu: GpuLog, rows: Rows) -> Floats | None:
        for column, values, unit_j in self._energies:
            label, certain = f"GPU {gpu.gpu}'s energy counter {column.name!r}", names.is_counter(column.name)
            own = values[rows]
            if gpu.energy_j is not None and not certain:
                continue
            if np.isfinite(own).any() and rounding_step(column) > 0.005 * (np.nanmax(own) - np.nanmin(own)):
                if certain:
                    self._warn("power_counter", f"{label} was rounded by a spreadsheet, so it was not used.")
                continue
            unit_j = unit_j or (units.ENERGY["mj"] if certain else None)  # NVML counts millijoules
            counter_j, warnings = as_counter(
                own, unit_j, certain=certain, time_s=gpu.time_s, power_w=gpu.power_w, label=label
            )
            self._sheet.warnings += warnings
            if counter_j is not None:
                return counter_j
        return None

    def _warn_of_gaps(self, gpu: GpuLog) -> None:
        known = np.isfinite(gpu.power_w)
        if gpu.time_s is None or gpu.energy_j is not None or gpu.counter_j is not None:
            return
        if known.sum() < 2:
            self._warn("power_too_short", f"GPU {gpu.gpu} has only one power reading, so its energy is unknown.")
            return
        steps_s = np.diff(gpu.time_s[known])
        gaps = steps_s > max(2.0, 10 * float(np.quantile(steps_s, 0.5, method="lower")))
        if gaps.any():
            bridged_j = trapezoids_j(gpu.time_s[known], gpu.power_w[known])[gaps].sum()
            self._warn(
                "power_gap",
                f"GPU {gpu.gpu} has no readings for {steps_s[gaps].sum():,.1f} s of the power log, so "
                f"{bridged_j:,.0f} J of its total is interpolated. If the file holds separate runs, split it.",
            )

    def _warn(self, code: str, message: str) -> None:
        if (notice := Notice(code=code, message=message)) not in self._sheet.warnings:
            self._sheet.warnings.append(notice)


def _pick(values: NDArray[_Scalar] | None, rows: Rows) -> NDArray[_Scalar] | None:
    return None if values is None else values[rows]
