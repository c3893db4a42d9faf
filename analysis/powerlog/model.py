"""A power log once it is read, whatever wrote it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from harness.analysis.base.errors import Notice
from harness.analysis.base.text import listed

MAX_LOG_BYTES = 2 * 2**30
MOST_GPU_W = 2_000.0
DRAW_W = (1.0, 20_000.0)  # of anything from a small board to a whole server

POWER_CAP = 0x04  # among NVML's bits for why a GPU is throttled

Floats = NDArray[np.float64]
RowNumbers = NDArray[np.intp]
Source = Literal["buffered", "instant", "average"]
Clock = Literal["unix", "local", "relative", "none"]


@dataclass(frozen=True)
class LogOptions:
    """What the user says about a log that does not say it itself."""

    power_unit: str | None = None
    time_unit: str | None = None
    zone: str | None = None  # of dates that carry none: an IANA name or an offset such as +02:00
    offset_s: float = 0.0  # added to every time
    interval_s: float | None = None  # between the samples of a log that has no times
    power_column: str | tuple[str, ...] | None = None  # several: one for each GPU
    time_column: str | None = None
    decimal_mark: str | None = None  # "." or ",", where 1,234 could be either
    date_order: str | None = None  # "dmy" or "mdy", where 01/02/2025 could be either

    @property
    def power_columns(self) -> tuple[str, ...]:
        given = self.power_column or ()
        return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))


@dataclass(frozen=True)
class GpuLog:
    """One GPU's samples in order of time. A reading that is absent is NaN, and a column that is absent is None."""

    gpu: str
    uuid: str | None
    source: Source  # a source of unknown kind counts as averaged
    time_s: Floats | None  # see PowerLog.clock
    power_w: Floats
    counter_j: Floats | None = None  # the energy counter, carried forward between its updates; it never falls
    gpu_clock_mhz: Floats | None = None
    mem_clock_mhz: Floats | None = None
    memory_used_bytes: Floats | None = None
    throttled: NDArray[np.bool_] | None = None  # held back by power or heat; idling does not count
    energy_j: Floats | None = None  # each row's own, in a log that we wrote
    paused_s: float = 0.0  # between the sessions of a resumed run, when nothing was logged
    # The log's names for what was read. The last is that of `energy_j`, or else of `counter_j`.
    time_column: str | None = None
    power_column: str | None = None
    energy_column: str | None = None
    throttle_reasons: NDArray[np.uint8] | None = None  # NVML's bits for why it is `throttled`

    def timed_readings(self) -> tuple[Floats, Floats]:
        """The times and watts of the samples that have both."""
        known = np.isfinite(self.power_w)
        return (np.empty(0), np.empty(0)) if self.time_s is None else (self.time_s[known], self.power_w[known])


@dataclass(frozen=True)
class PowerLog:
    path: Path
    gpus: list[GpuLog]
    # unix: Unix seconds. local: zoneless dates, read as UTC, so subtract the zone's offset.
    # relative: seconds from an unknown start. none: there are no times.
    clock: Clock
    warnings: list[Notice] = field(default_factory=list)
    silent_gpus: list[str] = field(default_factory=list)  # in the file, but with no power reading

    def columns(self) -> list[str]:
        """The names of the columns that the totals come from."""
        used = [(gpu.time_column, gpu.power_column, gpu.energy_column) for gpu in self.gpus]
        return list(dict.fromkeys(name for kind in zip(*used, strict=True) for name in kind if name))


def skipped_notice(line_numbers: list[int]) -> Notice:
    message = f"The power log is cut off or unreadable on line {listed(line_numbers, 5)}: skipped."
    return Notice(code="power_lines_skipped", message=message)
