"""Appends rows to a power log, so that the file is whole at every moment."""

import os
from collections.abc import Iterable
from pathlib import Path

from harness.analysis.base.files import append_whole
from harness.analysis.powerlog.format import COLUMNS
from harness.power.readings import GpuReader, PowerRow

_HEADER = ",".join(COLUMNS) + "\n"
_TAIL_BYTES = 2**16


class LogFile:
    """The file is made with its first row, so a run without readings leaves none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._origin_us: int | None = None  # where time_offset is 0
        self._unwritten: list[tuple[GpuReader, PowerRow]] = []

    def append(self, rows: Iterable[tuple[GpuReader, PowerRow]]) -> None:
        """Rows that cannot be written are kept, and go out with the next ones."""
        self._unwritten += sorted(rows, key=lambda pair: pair[1].time_us)
        if not self._unwritten:
            return
        if self._origin_us is None:
            self._origin_us = self._continue_earlier_log() or self._unwritten[0][1].time_us
        append_whole(self._path, self.unwritten())
        self._unwritten.clear()

    def unwritten(self) -> str:
        """The text that the file still lacks."""
        if not self._unwritten:
            return ""
        header = "" if self._path.exists() and self._path.stat().st_size else _HEADER
        origin_us = self._origin_us or self._unwritten[0][1].time_us
        return header + "".join(_line(*pair, origin_us) for pair in self._unwritten)

    def _continue_earlier_log(self) -> int | None:
        """Drop the half line that a killed run may have left, and return the log's first time."""
        if not self._path.is_file():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            return None
        with self._path.open("r+b") as file:
            tail_at = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            file.truncate(tail_at + file.read().rfind(b"\n") + 1)
            file.seek(0)
            file.readline()
            first = file.readline().partition(b",")[0]
        return round(float(first) * 1e6) if first.replace(b".", b"", 1).isdigit() else None


def _line(reader: GpuReader, row: PowerRow, origin_us: int) -> str:
    status = row.status
    cells = {
        "timestamp": f"{row.time_us / 1e6:.6f}",
        "time_offset": f"{(row.time_us - origin_us) / 1e6:.6f}",
        "power_w": row.power_w,
        "gpu_clock_mhz": status.gpu_clock_mhz,
        "mem_clock_mhz": status.mem_clock_mhz,
        "util_gpu_pct": status.util_gpu_pct,
        "util_mem_pct": status.util_mem_pct,
        "util_pct": status.util_gpu_pct,
        "time_interval": f"{row.interval_s:.6f}",
        "energy_j": f"{row.energy_j:.6f}",
        "gpu": reader.device.index,
        "uuid": reader.device.uuid,
        "source": reader.source,
        "counter_j": status.counter_j,
        "temperature_c": status.temperature_c,
        "memory_used_mib": None if status.memory_used_bytes is None else status.memory_used_bytes >> 20,
        "throttle_reasons": None if status.throttle_reasons is None else hex(status.throttle_reasons),
    }
    return ",".join("" if cells[name] is None else str(cells[name]) for name in COLUMNS) + "\n"
